"""These tests put the SDK behind a gateway, which wants headers, joins traces, and has limits of its own."""

import asyncio
import gc
import json
import pickle
import sys
import traceback

import httpx
import numpy as np
import psutil
import pytest
from opentelemetry import trace

import opserve_kernels as ok
from opserve_client import AsyncClient, Client, InvalidArgumentError, TooLargeError, UnauthorizedError
from opserve_core.version import VERSION
from tests.client.scripted import OUTPUT, reply
from tests.compare import assert_identical
from tests.proxy import STOCK, behind_nginx

X = np.ones((1, 4, 6), "float32")
IMAGE = np.random.default_rng(0).integers(0, 9, (700, 900)).astype("uint16")
SECRET = "s3cret-token"
SPAN = trace.NonRecordingSpan(trace.SpanContext(0xABC, 0xDEF, is_remote=False, trace_flags=trace.TraceFlags(1)))


class Gateway(httpx.BaseTransport, httpx.AsyncBaseTransport):
    """This passes requests on to a service, and answers those with a body of over `most` bytes with a 413."""

    def __init__(self, most, **refusal):
        self.most, self.requests, self.refused = most, [], 0
        self._refusal = refusal or {"html": "<html><h1>413 Request Entity Too Large</h1></html>"}
        self._service = httpx.HTTPTransport()

    def handle_request(self, request):
        self.requests.append(request)
        if int(request.headers.get("Content-Length", 0)) > self.most:
            self.refused += 1
            return httpx.Response(413, **self._refusal)
        answer = self._service.handle_request(request)
        return httpx.Response(answer.status_code, content=answer.read())

    async def handle_async_request(self, request):
        return self.handle_request(request)

    def close(self):
        self._service.close()

    async def aclose(self):
        self.close()


def test_every_request_has_the_headers_and_the_current_trace(server_url):
    async def call_async(**options):
        async with AsyncClient(server_url, **options) as ops:
            await ops.max_pool2d(IMAGE, 2)
            await ops.health()

    def call(**options):
        with Client(server_url, **options) as ops:
            ops.max_pool2d(IMAGE, 2)
            ops.health()

    for run in (call, lambda **options: asyncio.run(call_async(**options))):
        gateway = Gateway(400_000)
        with trace.use_span(SPAN):
            run(transport=gateway, headers={"X-Token": f" {SECRET}\n"})
        assert {request.url.path for request in gateway.requests} == {"/limits", "/maxpool2d", "/health"}
        assert len(gateway.requests) > 6  # The pieces were sent from other threads.
        for request in gateway.requests:
            assert request.headers["X-Token"] == SECRET
            assert request.headers["User-Agent"] == f"opserve-client/{VERSION}"
            assert request.headers["traceparent"] == f"00-{0xABC:032x}-{0xDEF:016x}-01"


def test_outside_a_span_there_is_no_trace(connect, fake):
    connect(fake.url).max_pool2d(X, 2)
    assert set(fake.seen[0].headers) == {"Host", "User-Agent", "Content-Type", "Content-Length"}


def test_the_callers_headers_replace_the_sdks(fake, monkeypatch):
    monkeypatch.setenv("OPSERVE_API_KEY", "ambient")
    headers = {"user-agent": "mine/1", "host": "ops.test", "authorization": "Basic abc", "Traceparent": "given"}
    with Client(fake.url, headers=headers) as ops, trace.use_span(SPAN):
        ops.max_pool2d(X, 2)
    assert {name: value for name, value in fake.seen[0].headers.items() if "Content" not in name} == headers
    with pytest.raises(InvalidArgumentError, match="only one"):
        Client(api_key="key", headers=headers)


@pytest.mark.parametrize(
    ("headers", "cause"),
    [
        ({"X-Token": f"{SECRET}\r\nHost: other"}, "X-Token must be one line"),
        ({"X-Token": f"{SECRET}\0"}, "X-Token must be one line"),
        ({"X-Token": f"{SECRET}é"}, "printable ASCII"),
        ({"X-Token": None}, "must be a str, not NoneType"),
        ({f"X-Token: {SECRET}": ""}, "no space or colon"),
        ({"": SECRET}, "a name must be"),
        ({"X-Token": SECRET, "x-token": SECRET}, "given twice"),
        ({"content-length": "5"}, "content-length cannot be given"),
        (f"X-Token: {SECRET}", "give a dict"),
    ],
)
def test_a_bad_header_is_refused_and_not_quoted(headers, cause):
    with pytest.raises(InvalidArgumentError, match=cause) as refusal:
        Client(headers=headers)
    assert refusal.value.field == "headers"
    assert SECRET not in str(refusal.value)


def test_headers_stay_out_of_pickles_reprs_and_errors(fake):
    fake.script = [reply(401, f"<p>The token {SECRET} has expired</p>".encode())]
    with Client(fake.url, headers={"Authorization": f"Bearer {SECRET}"}) as ops:
        with pytest.raises(UnauthorizedError, match=r"'The token \*\*\* has expired'") as refusal:
            ops.max_pool2d(X, 2)
        assert SECRET not in repr(ops) + "".join(traceback.format_exception(refusal.value))
        assert SECRET.encode() not in pickle.dumps([ops, refusal.value])


@pytest.mark.parametrize("refusal", [{}, {"json": {"error": "Too large", "code": "PAYLOAD"}}], ids=["html", "json"])
@pytest.mark.parametrize("encoding", ["msgpack", "json"])
def test_a_proxys_limit_is_found_once(connect, server_url, refusal, encoding):
    gateway = Gateway(200_000, **refusal)
    ops = connect(server_url, transport=gateway, encoding=encoding)
    assert_identical(ops.max_pool2d(IMAGE, 3, 2, 1), ok.max_pool2d(IMAGE, 3, 2, 1))
    assert gateway.refused
    gateway.refused = 0
    for image in (IMAGE, IMAGE[:350]):
        assert_identical(ops.max_pool2d(image, 3, 2, 1), ok.max_pool2d(image, 3, 2, 1))
    assert gateway.refused == 0


def test_what_cannot_be_cut_names_the_proxy_and_works_once_its_limit_is_raised(connect, server_url):
    gateway = Gateway(200_000)
    ops = connect(server_url, transport=gateway)
    for _ in range(2):
        with pytest.raises(
            TooLargeError, match=r"a proxy in front of .* body of 126\d+ bytes.*a single window"
        ) as caught:
            ops.adaptive_max_pool2d(IMAGE, 1)
        assert "<" not in str(caught.value)
        assert (caught.value.status, caught.value.code, caught.value.limit) == (413, "unexpected_reply", None)
    gateway.most = 2_000_000
    assert ops.adaptive_max_pool2d(IMAGE, 1).item() == 8


def test_the_readmes_example_works_behind_a_stock_nginx(connect, server_url, tmp_path):
    def example(ops):
        y, indices = ops.max_pool2d(x, 3, stride=2, padding=1, return_indices=True)
        back = ops.max_unpool2d(y, indices, 3, stride=2, padding=1, output_size=x.shape)
        return y, indices, back, ops.depthwise_conv2d(x, np.full((64, 1, 3, 3), 1 / 9, np.float32), padding="same")

    x = np.random.default_rng(0).standard_normal((8, 64, 112, 112), np.float32)
    with behind_nginx(server_url, tmp_path, STOCK) as url:
        assert httpx.post(f"{url}/maxpool2d", content=bytes(2 << 20)).status_code == 413
        *exact, blurred = example(connect(url))
    *wanted, wanted_blur = example(connect(server_url))
    for got, want in zip(exact, wanted, strict=True):
        assert_identical(got, want)
    np.testing.assert_allclose(blurred, wanted_blur, atol=1e-6)


def test_the_services_413_is_told_by_its_limit_and_never_its_message(connect, server_url, fake):
    gateway = Gateway(400_000, json={"error": "no", "code": "too_large", "limit": "max_work"})
    assert_identical(connect(server_url, transport=gateway).max_pool2d(IMAGE, 2), ok.max_pool2d(IMAGE, 2))
    envelope = {"error": "--max-body-bytes", "code": "too_large", "limit": "max_list_items"}
    fake.script = [reply(413, json.dumps(envelope).encode())]
    with pytest.raises(TooLargeError) as refusal:
        connect(fake.url).max_pool2d(X, 2)
    assert (pickle.loads(pickle.dumps(refusal.value)).limit, len(fake.seen)) == ("max_list_items", 1)


@pytest.mark.skipif(sys.platform != "linux", reason="shared memory needs Linux")
@pytest.mark.parametrize(("limit", "tries"), [("max_shared_bytes", 2), ("max_shared_regions", 2), (None, 1)])
def test_a_lack_of_room_for_regions_is_told_by_its_limit_too(fake, limit, tries):
    envelope = {"error": "no" if limit else "--max-shared-bytes", "code": "too_large", "limit": limit}
    fake.script = [reply(413, json.dumps(envelope).encode())]
    with Client(fake.url, shared_memory=True) as ops, pytest.raises(TooLargeError):
        ops.max_pool2d(X, 2)
    assert [seen.path.endswith("/register") for seen in fake.seen] == [True] * tries


@pytest.mark.parametrize("has_transport", [False, True])
def test_an_async_client_works_in_one_event_loop_after_another(fake, has_transport):
    async def calls():
        return await asyncio.gather(*(ops.max_pool2d(X, 2) for _ in range(10)))  # Some must wait for their turn.

    fake.socket.listen(16)
    ops = AsyncClient(fake.url, retries=0, transport=httpx.AsyncHTTPTransport() if has_transport else None)
    for _ in range(3):
        np.testing.assert_array_equal(asyncio.run(calls()), [OUTPUT] * 10)
        connections = psutil.Process().net_connections()
        assert [each for each in connections if each.raddr and each.raddr.port == fake.server_port] == []
    asyncio.run(ops.aclose())


def test_a_forgotten_async_client_leaves_the_callers_transport_open():
    class Shared(httpx.MockTransport):
        closings = 0

        async def aclose(self):
            self.closings += 1

    async def forget_one_and_close_another():
        await AsyncClient(transport=transport).health()
        gc.collect()
        async with AsyncClient(transport=transport) as ops:
            await ops.health()

    transport = Shared(lambda request: httpx.Response(200, json={}))
    asyncio.run(forget_one_and_close_another())
    assert transport.closings == 1
