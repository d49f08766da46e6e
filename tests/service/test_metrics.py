"""These tests check the metrics and the Server-Timing header."""

import re

from harness.calls import MSGPACK, SMALL, http_client, metric, pack, post, send


def test_server_timing_has_each_stage(server_url):
    timing = post(f"{server_url}/maxpool2d", SMALL).headers["server-timing"]
    stages = dict(re.findall(r"(\w+);dur=([0-9.]+)", timing))
    assert list(stages) == ["receive", "decode", "queue", "compute", "encode"] and float(stages["compute"]) > 0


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
