"""These tests check that the OpenAPI document and /operators describe the routes truly."""

import re

import jsonschema
import pytest

from harness.calls import JPEG, JSON, MSGPACK, NPY, PNG, http_client, message_of, post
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
    tensors = [name for name, value in asked[JSON]["example"].items() if isinstance(value, dict) and "data" in value]
    files = {NPY, PNG} if tensors == ["input"] else set()
    assert set(asked) - {JPEG} == set(answered) == {JSON, MSGPACK, *files}
    check(asked[JSON]["example"], asked[JSON]["schema"], document)
    check(message_of(post(server_url + path, asked[JSON]["example"], "lists")), answered[JSON]["schema"], document)


def test_every_reference_resolves(server_url, document):
    references = set(re.findall(r'"#/components/(\w+)/([^"]+)"', http_client.get(f"{server_url}/openapi.json").text))
    assert ("schemas", "MsgpackTensor") in references
    assert all(name in document["components"][kind] for kind, name in references)


@pytest.mark.parametrize("path", ["/health", "/devices", "/limits", "/operators"])
def test_each_status_route_answers_as_described(server_url, document, path):
    schema = document["paths"][path]["get"]["responses"]["200"]["content"][JSON]["schema"]
    assert document["components"]["schemas"][schema["$ref"].rpartition("/")[2]]["required"]
    check(http_client.get(server_url + path).json(), schema, document)


def test_every_reply_has_a_name(document):
    for operations in document["paths"].values():
        for operation in operations.values():
            for media_type, content in operation["responses"]["200"]["content"].items():
                assert media_type not in (JSON, MSGPACK) or content["schema"]["$ref"].endswith("Reply")


def test_operators_lists_all_with_schemas(server_url):
    operators = http_client.get(f"{server_url}/operators").json()["operators"]
    assert {operator["name"] for operator in operators} == set(CASES)
    for operator in operators:
        jsonschema.validate(operator["example"], operator["schema"])
        assert operator["results"] == list(CASES[operator["name"]][1])
