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
    request_id = post(url, SMALL, "base64", **key).headers["x-request-id"]
    entry = wait_until(lambda: next((e for e in keyed.log_entries() if e.get("request_id") == request_id), None))
    assert (entry["route"], entry["status"], entry["level"]) == ("/maxpool2d", 200, "debug")
    assert len(keyed.log_entries()) == len(keyed.log.splitlines())
    assert "secret" not in keyed.log and to_wire(SMALL["input"], "base64")["data"][:20] not in keyed.log


def test_an_unknown_variable_is_logged_without_its_value(keyed):
    (warning,) = [entry["message"] for entry in keyed.log_entries() if "variable" in entry["message"]]
    assert "OPSERVE_API_KEY_FILE" in warning and "secret" not in keyed.log


def test_request_ids(server_url):
    def id_for(path, **headers):
        return post(server_url + path, SMALL, **headers).headers["x-request-id"]

    assert len({id_for("/maxpool2d"), id_for("/maxpool2d"), id_for("/nothing")}) == 3
    assert id_for("/maxpool2d", x_request_id="mine-1") == "mine-1"
    assert re.fullmatch("[0-9a-f-]+", id_for("/maxpool2d", x_request_id='a "b"'))
