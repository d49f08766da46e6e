"""The routes and headers that describe the server."""

import re

import jsonschema
import pytest

from harness.calls import JSON, MSGPACK, SMALL, http_client, message_of, metric, pack, post, send
from harness.cases import CASES


@pytest.fixture(scope="module")
def document(server_url):
    return http_client.get(f"{server_url}/openapi.json").json()


def check(instance, schema, document):
    jsonschema.validate(instance, schema | {"components": document["components"]})


@pytest.mark.parametrize("path", ["/pipeline", *(f"/{name}{shape}" for name in CASES for shape in ("", "/shape"))])
def test_each_example_fits_its_schema_and_runs(server_url, document, path):
    operation = document["paths"][path]["post"]
    asked, answered = operation["requestBody"]["content"], operation["responses"]["200"]["content"]
    assert set(asked) == set(answered) == {JSON, MSGPACK}
    check(asked[JSON]["example"], asked[JSON]["schema"], document)
    check(message_of(post(server_url + path, asked[JSON]["example"], "lists")), answered[JSON]["schema"], document)


def test_every_reference_resolves(server_url, document):
    references = set(re.findall(r'"#/components/(\w+)/([^"]+)"', http_client.get(f"{server_url}/openapi.json").text))
    assert ("schemas", "MsgpackTensor") in references
    assert all(name in document["components"][kind] for kind, name in references)


def test_operators_lists_all_with_schemas(server_url):
    operators = http_client.get(f"{server_url}/operators").json()["operators"]
    assert {operator["name"] for operator in operators} == set(CASES)
    for operator in operators:
        jsonschema.validate(operator["example"], operator["schema"])
        assert operator["results"] == list(CASES[operator["name"]][1])


@pytest.mark.parametrize("path", ["/health", "/health/live", "/health/ready"])
def test_health(server_url, path):
    assert http_client.get(server_url + path).json() == {"status": "ok"}
    assert http_client.head(server_url + path).status_code == 200


def test_server_timing_has_each_stage(server_url):
    timing = post(f"{server_url}/maxpool2d", SMALL).headers["server-timing"]
    stages = dict(re.findall(r"(\w+);dur=([0-9.]+)", timing))
    assert list(stages) == ["receive", "decode", "queue", "compute", "encode"] and float(stages["compute"]) > 0


def test_request_ids(server_url):
    def id_for(path, **headers):
        return post(server_url + path, SMALL, **headers).headers["x-request-id"]

    assert len({id_for("/maxpool2d"), id_for("/maxpool2d"), id_for("/nothing")}) == 3
    assert id_for("/maxpool2d", x_request_id="mine-1") == "mine-1"
    assert re.fullmatch("[0-9a-f-]+", id_for("/maxpool2d", x_request_id='a "b"'))


def test_metrics_count_requests_and_bytes(server_url):
    def read():
        return [
            metric(server_url, "opserve_requests_total", route="/maxpool2d", status="200"),
            metric(server_url, "opserve_stage_seconds_count", stage="compute"),
            metric(server_url, "opserve_received_bytes_total"),
        ]

    before = read()
    send(f"{server_url}/maxpool2d", pack(SMALL), MSGPACK)
    assert [after - start for after, start in zip(read(), before, strict=True)] == [1, 1, len(pack(SMALL))]


def test_no_label_holds_what_a_caller_sent(server_url):
    for path in ("/unheard-of", "/v2/models/unheard-of", "/v2/models/unheard-of/infer", "/assets/unheard-of"):
        post(server_url + path, SMALL)
    assert "unheard-of" not in http_client.get(f"{server_url}/metrics").text
    assert metric(server_url, "opserve_requests_total", route="/v2/models/{model}/infer", status="404") >= 1
