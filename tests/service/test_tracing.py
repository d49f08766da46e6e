"""These tests check the spans that a real server exports, with OTLP over HTTP, to a collector on loopback."""

import http.server
import signal
import subprocess
import sys
import threading

import pytest
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest
from opentelemetry.proto.trace.v1.trace_pb2 import Span

from harness.calls import SMALL, assert_small_answer, http_client, pack, post, sample, to_wire
from harness.server import REPOSITORY, environment, running_server, wait_until

KEY = {"authorization": "Bearer private-key"}
PARENT = "00f067aa0ba902b7"


class Collector(http.server.ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), Export)
        self.exports = []  # Each is a path and a body.
        self.env = {
            "OTEL_EXPORTER_OTLP_ENDPOINT": f"http://127.0.0.1:{self.server_port}",
            "OTEL_SERVICE_NAME": "pooling",
            "no_proxy": "127.0.0.1",
        }

    def resource_spans(self):
        traces = [body for path, body in self.exports if path == "/v1/traces"]
        return [part for body in traces for part in ExportTraceServiceRequest.FromString(body).resource_spans]

    def span_of(self, trace):
        def find():
            spans = [span for part in self.resource_spans() for scope in part.scope_spans for span in scope.spans]
            return [span for span in spans if span.trace_id.hex() == f"{trace:032x}"]

        (span,) = wait_until(find)
        return span


class Export(http.server.BaseHTTPRequestHandler):
    def do_POST(self):
        self.server.exports.append((self.path, self.rfile.read(int(self.headers["Content-Length"]))))
        self.send_response(200)
        self.send_header("Content-Length", "0")
        self.end_headers()

    def log_message(self, *_):
        pass


def attributes(owner):
    return {pair.key: getattr(pair.value, pair.value.WhichOneof("value")) for pair in owner.attributes}


def within(trace):
    return {"traceparent": f"00-{trace:032x}-{PARENT}-01"}


@pytest.fixture(scope="module")
def collector():
    with Collector() as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield server
        server.shutdown()


@pytest.fixture(scope="module")
def traced(collector, faults):
    env = collector.env | {"OTEL_BSP_SCHEDULE_DELAY": "20"}
    with faults.server("--api-key", "private-key", "--default-device", "cpu", env=env) as server:
        yield server


@pytest.mark.parametrize(("trace", "shape"), [(1, (1, 4, 4)), (2, (1, 512, 512))])
def test_a_request_continues_its_trace(traced, collector, trace, shape):
    request = {"input": sample(shape), "kernel_size": 2}
    timing = post(f"{traced.url}/maxpool2d", request, **KEY, **within(trace)).headers["server-timing"]
    span = collector.span_of(trace)
    assert (span.name, span.kind, span.parent_span_id.hex()) == ("POST /maxpool2d", Span.SPAN_KIND_SERVER, PARENT)
    facts = attributes(span)
    wanted = {"opserve.operator": "maxpool2d", "opserve.device": "cpu", "http.response.status_code": 200}
    assert wanted.items() <= facts.items()
    stages = ("receive", "decode", "queue", "compute", "encode")
    assert timing == ", ".join(f"{stage};dur={facts[f'opserve.{stage}_ms']:.3f}" for stage in stages)
    assert attributes(collector.resource_spans()[0].resource)["service.name"] == "pooling"


def test_a_refusal_has_its_code_and_field_and_its_log_line_has_the_trace(traced, collector):
    post(f"{traced.url}/maxpool2d", SMALL | {"padding": 9}, **KEY, **within(3))
    facts = attributes(collector.span_of(3))
    assert (facts["opserve.code"], facts["opserve.field"]) == ("invalid_argument", "padding")
    assert [entry["status"] for entry in traced.log_entries() if entry.get("trace_id") == f"{3:032x}"] == [422]
    post(f"{traced.url}/maxpool2d", SMALL, **within(4))
    span = collector.span_of(4)
    assert (span.name, attributes(span)["opserve.code"]) == ("POST /maxpool2d", "unauthorized")


def test_nothing_exported_holds_a_key_data_or_a_callers_text(traced, collector, faults):
    headers = KEY | {"host": "private", "x-request-id": "private", "user-agent": "private", "baggage": "a=private"}
    calls = [
        ("/maxpool2d", SMALL),
        ("/maxpool2d?key=private", SMALL),
        ("/maxpool2d", SMALL | {"private": 1}),
        ("/maxpool2d", SMALL | {"device": "private"}),
        ("/private", SMALL),
        ("/v2/models/private/infer", SMALL),
    ]
    for trace, (path, request) in enumerate(calls, 10):
        http_client.post(traced.url + path, content=pack(request, "base64"), headers=headers | within(trace))
        collector.span_of(trace)
    with faults.on("bug"):
        assert post(f"{traced.url}/maxpool2d", SMALL, **KEY, **within(20)).status_code == 500
    assert attributes(collector.span_of(20))["error.type"] == "500"
    assert {path for path, _ in collector.exports} == {"/v1/traces"}
    exported = b"".join(body for _, body in collector.exports)
    for text in ("private", "injected bug", to_wire(SMALL["input"], "base64")["data"][:20]):
        assert text.encode() not in exported


MOUNTED = """
import opserve
from fastapi import FastAPI
from fastapi.testclient import TestClient
from harness.calls import SMALL, to_wire

outer = FastAPI()
outer.mount("/ops", opserve.create_app())
with TestClient(outer, headers={headers}) as client:
    client.post("/ops/maxpool2d", json=to_wire(SMALL, "lists")).raise_for_status()
"""


def test_a_mounted_app_adds_to_the_outer_apps_span(collector):
    env = environment(collector.env | {"FASTAPI_OTEL_AUTO_CONFIGURE": "true", "OPSERVE_CPU_BACKEND": "numpy"})
    env |= {"OTEL_METRICS_EXPORTER": "none", "OTEL_LOGS_EXPORTER": "none"}  # The outer app would send these too.
    subprocess.run([sys.executable, "-c", MOUNTED.format(headers=within(40))], env=env, cwd=REPOSITORY, check=True)
    span = collector.span_of(40)
    assert (span.name, attributes(span)["opserve.operator"]) == ("POST /ops/maxpool2d", "maxpool2d")


def test_the_last_spans_are_sent_at_shutdown(collector):
    env = collector.env | {"OTEL_BSP_SCHEDULE_DELAY": "600000"}
    with running_server("--cpu-backend", "numpy", env=env) as server:
        assert_small_answer(post(f"{server.url}/maxpool2d", SMALL, **within(30)))
        server.process.send_signal(signal.SIGTERM)
        assert server.process.wait(60) == 0
    assert collector.span_of(30).name == "POST /maxpool2d"
