"""These tests check what the log holds, and the ids that lead to its lines."""

import re

from harness.calls import (
    SMALL,
    post,
    to_wire,
)
from harness.server import wait_until


def test_logs_are_json_with_no_key_and_no_data(keyed):
    url, key = f"{keyed.url}/maxpool2d", {"authorization": "Bearer first-secret"}
    assert "secret" not in post(f"{url}?key=first-secret", SMALL, "base64", **key).text
    post(url, SMALL, "base64", authorization="Bearer wrong-secret")
    post(url, SMALL | {"padding": 9}, "base64", **key)
    entry = entry_for(keyed, post(url, SMALL, "base64", **key))
    assert (entry["route"], entry["status"], entry["level"]) == ("/maxpool2d", 200, "debug")
    assert len(keyed.log_entries()) == len(keyed.log.splitlines())
    assert "secret" not in keyed.log and to_wire(SMALL["input"], "base64")["data"][:20] not in keyed.log


def entry_for(server, response):
    request_id = response.headers["x-request-id"]
    return wait_until(lambda: next((e for e in server.log_entries() if e.get("request_id") == request_id), None))


def test_a_refusal_is_logged_with_its_peer_route_and_field(keyed):
    url, key = f"{keyed.url}/maxpool2d", {"authorization": "Bearer first-secret"}
    entry = entry_for(keyed, post(url, SMALL | {"padding": 9}, x_forwarded_for="made-up, 192.0.2.7:4711", **key))
    wanted = {"peer": "127.0.0.1", "forwarded_for": "192.0.2.7", "route": "/maxpool2d", "field": "padding"}
    assert wanted.items() <= entry.items()
    for path, route in [
        ("/maxpool2d", "/maxpool2d"),
        ("/v2/models/x/infer", "/v2/models/{model}/infer"),
        ("/x", "other"),
    ]:
        entry = entry_for(keyed, post(keyed.url + path, SMALL))
        assert (entry["status"], entry["route"], entry["peer"]) == (401, route, "127.0.0.1")


def test_a_field_or_an_address_that_the_caller_made_up_is_not_logged(keyed):
    url, headers = f"{keyed.url}/maxpool2d", {"authorization": "Bearer first-secret", "x_forwarded_for": "::1%secret"}
    for response in (post(url, SMALL | {"secret": 1}, **headers), post(f"{url}?secret", SMALL, **headers)):
        assert entry_for(keyed, response)["field"] == "other"
    assert "secret" not in keyed.log


def test_an_unknown_variable_is_logged_without_its_value(keyed):
    (warning,) = [entry["message"] for entry in keyed.log_entries() if "variable" in entry["message"]]
    assert "OPSERVE_API_KEY_FILE" in warning and "secret" not in keyed.log


def test_request_ids(server_url):
    def id_for(path, **headers):
        return post(server_url + path, SMALL, **headers).headers["x-request-id"]

    assert len({id_for("/maxpool2d"), id_for("/maxpool2d"), id_for("/nothing")}) == 3
    assert id_for("/maxpool2d", x_request_id="mine-1") == "mine-1"
    assert re.fullmatch("[0-9a-f-]+", id_for("/maxpool2d", x_request_id='a "b"'))
