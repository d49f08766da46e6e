"""The SDK cuts a call that is past a service's limits."""

import asyncio
import copy
import json
import pickle
import re
import threading

import httpx
import numpy as np
import psutil
import pytest
import zarr
from hypothesis import given, settings
from hypothesis import strategies as st

import opserve_kernels
from harness.server import running_server
from opserve_client import AsyncClient, Client, InvalidArgumentError, TooLargeError, UnauthorizedError
from opserve_core.arrays.specs import TensorSpec, live_strides
from opserve_core.operators import OPERATORS
from opserve_core.pieces.threads import PIECES_AT_ONCE
from tests.client.conftest import connect, no_ambient_settings  # noqa: F401
from tests.compare import assert_identical
from tests.drawn_calls import FAMILIES, Call, assert_same_results, calls

LIMITS = {"max_body_bytes": 40_000, "max_output_bytes": 60_000, "max_work": 1_000_000}
rng = np.random.default_rng(0)
IMAGE = rng.integers(0, 9, (700, 900)).astype("uint16")  # past what is sent without asking
BATCH = rng.standard_normal((12, 4, 20, 24), "float32")
WEIGHT = rng.standard_normal((4, 1, 3, 3), "float32")


@pytest.fixture(scope="module")
def tight_url():
    flags = [text for limit, most in LIMITS.items() for text in ("--" + limit.replace("_", "-"), most)]
    with running_server("--cpu-backend", "numpy", "--api-key", "sesame", *flags) as server:
        yield server.url


class Watched(httpx.HTTPTransport):
    """Notes each request's path and status. `answer` may reply in the service's place."""

    def __init__(self, answer=lambda request: None):
        super().__init__()
        self.seen, self.most_at_once, self._at_once = [], 0, 0
        self._answer, self._lock = answer, threading.Lock()

    def handle_request(self, request):
        with self._lock:
            self._at_once += 1
            self.most_at_once = max(self.most_at_once, self._at_once)
            response = self._answer(request)
        response = response or super().handle_request(request)
        with self._lock:
            self._at_once -= 1
            self.seen.append((request.url.path, response.status_code))
        return response


def watched(url, answer=lambda request: None, **options):
    transport = Watched(answer)
    return Client(url, api_key="sesame", transport=transport, **options), transport


def test_adaptive_windows_that_never_repeat_take_few_requests(tight_url):
    signal = np.random.default_rng(0).integers(0, 9, 70_001).astype("uint8")
    call = Call(OPERATORS["adaptive_maxpool1d"], {"input": signal}, {"output_size": 999, "return_indices": True})
    ops, transport = watched(tight_url)
    with ops:
        assert_same_results(call, call.on(ops))
    assert 2 < len(transport.seen) <= 10


def test_limits_need_the_key(tight_url):
    assert httpx.get(f"{tight_url}/limits").status_code == 401
    assert httpx.get(f"{tight_url}/limits", headers={"Authorization": "Bearer sesame"}).json() == LIMITS
    with Client(tight_url) as ops, pytest.raises(UnauthorizedError):
        ops.max_pool2d(IMAGE, 2)


@pytest.mark.parametrize("family", FAMILIES)
@settings(max_examples=6)
@given(data=st.data())
def test_every_operator_goes_in_pieces(server_url, family, data):
    call = data.draw(calls(family))
    limits = dict.fromkeys(LIMITS, 10**9) | {"max_output_bytes": 400}

    def answer(request):
        if request.url.path == "/limits":
            return httpx.Response(200, json=limits)
        if not transport.seen:
            return httpx.Response(413, json={"error": "too much", "code": "too_large", "limit": "max_output_bytes"})

    ops, transport = watched(server_url, answer, encoding=data.draw(st.sampled_from(["msgpack", "json"])))
    with ops:
        try:
            assert_same_results(call, call.on(ops))
        except TooLargeError as error:
            assert re.search("a gradient is cut only between planes|a single (window|cell)", str(error))
            # A Gaussian's piece, or one with holes kept, has a result as large as its input: at least one window.
            keeps_grid = family.startswith("gaussian") or call.options.get("holes") == "keep"
            assert family.endswith("backward") or keeps_grid or run_is_one_window(call)


def test_a_second_unpooling_in_pieces_follows_its_own_indices(server_url):
    limits = dict.fromkeys(LIMITS, 10**9) | {"max_output_bytes": 1 << 19}
    ops, _ = watched(server_url, lambda request: httpx.Response(200, json=limits) if request.method == "GET" else None)
    x = np.arange(1 << 18, dtype=np.float32)
    for indices in (np.arange(x.size), np.arange(x.size)[::-1]):
        np.testing.assert_array_equal(ops.max_unpool1d(x, indices, 1), x[indices])


def run_is_one_window(call):
    return call.on(opserve_kernels)["output"].size <= 2  # one for each of a channel's filters


@pytest.mark.parametrize("encoding", ["msgpack", "json"])
def test_a_large_plane_equals_the_whole(connect, tight_url, encoding):  # noqa: F811
    ops = connect(tight_url, api_key="sesame", encoding=encoding)
    pooled, indices = ops.max_pool2d(IMAGE[:300], 3, 2, 1, return_indices=True)
    want = opserve_kernels.max_pool2d(IMAGE[:300], 3, 2, 1, return_indices=True)
    assert_identical(pooled, want[0])
    assert_identical(indices, want[1])
    back = ops.max_unpool2d(pooled, indices, output_size=(300, 900))
    assert_identical(back, opserve_kernels.max_unpool2d(*want, output_size=(300, 900)))


def test_limits_are_asked_for_only_when_they_may_matter(server_url):
    ops, transport = watched(server_url)
    ops.max_pool2d(BATCH, 2)
    assert transport.seen == [("/maxpool2d", 200)]
    ops.max_pool2d(IMAGE, 2)
    ops.max_pool2d(IMAGE, 3)
    assert [path for path, _ in transport.seen[1:]] == ["/limits", "/maxpool2d", "/maxpool2d"]


def test_nothing_is_uploaded_only_to_be_refused(tight_url):
    ops, transport = watched(tight_url)
    assert_identical(ops.avg_pool2d(IMAGE, 2), opserve_kernels.avg_pool2d(IMAGE, 2))
    ops.max_pool2d(BATCH, 2)
    assert {status for _, status in transport.seen} == {200}
    assert 1 < transport.most_at_once <= PIECES_AT_ONCE
    transport.seen.clear()
    with pytest.raises(InvalidArgumentError, match="more than half") as refusal:
        ops.max_pool2d(IMAGE, 2, padding=2)
    assert (refusal.value.status, transport.seen) == (422, [("/maxpool2d/shape", 422)])


def test_work_that_only_the_service_can_count_makes_smaller_pieces(tight_url):
    ops, transport = watched(tight_url)
    corner = IMAGE[:90, :90]
    assert_identical(ops.max_pool2d(corner, 21, 1), opserve_kernels.max_pool2d(corner, 21, 1))
    assert [status for _, status in transport.seen].count(413) > 1


@pytest.mark.parametrize(
    ("call", "why"),
    [
        (lambda ops: ops.adaptive_avg_pool2d(IMAGE, 1), "--max-body-bytes is 40000; a single window cannot be cut"),
        (lambda ops: ops.avg_pool2d_backward(np.ones((700, 900)), (1400, 1800), 2), "only between planes"),
        (lambda ops: (steps := ops.pipeline()).run(steps.adaptive_max_pool2d(IMAGE, 1)), "step_0.*a single window"),
    ],
)
def test_what_cannot_be_cut_is_refused_with_the_reason(tight_url, call, why):
    ops, transport = watched(tight_url)
    with pytest.raises(TooLargeError, match=why) as refusal:
        call(ops)
    assert refusal.value.limit in ("max_body_bytes", "max_output_bytes")
    assert transport.seen == [("/limits", 200)]


def test_a_pipeline_is_cut_along_its_batch(connect, tight_url, server_url):  # noqa: F811
    def run(ops):
        steps = ops.pipeline(output_layout="channels_last")
        smooth = steps.depthwise_conv2d(BATCH, WEIGHT, padding=1)
        peaks, where = steps.max_pool2d(smooth, 2, return_indices=True)
        sparse = steps.max_unpool2d(peaks, where, 2, output_size=BATCH.shape)
        spread = steps.max_pool2d_backward(peaks, where, BATCH.shape, 2)
        _, grad_weight, _ = steps.depthwise_conv2d_backward(spread, BATCH, WEIGHT, padding=1)
        return steps.run(grad_weight, sparse, where)

    for got, want in zip(run(connect(tight_url, api_key="sesame")), run(connect(server_url)), strict=True):
        np.testing.assert_allclose(got, want, rtol=1e-4, atol=1e-4, strict=True)
        assert live_strides(TensorSpec.of(got)) == live_strides(TensorSpec.of(want))


def test_a_piece_is_retried_alone_under_one_progress_count(tight_url):
    events, posts = [], []

    def lose_the_fifth(request):
        posts.append(request.url.path)
        if len(posts) == 5:
            request.read()
            return httpx.Response(503, json={"error": "going down", "code": "unavailable"})

    ops, _ = watched(tight_url, lose_the_fifth, progress=lambda *event: events.append(event))
    plain, untroubled = watched(tight_url)
    assert_identical(ops.max_pool2d(IMAGE, 2), plain.max_pool2d(IMAGE, 2))
    assert len(posts) == len(untroubled.seen) + 1
    for direction, total in (("sent", IMAGE.nbytes), ("received", IMAGE.nbytes // 4)):
        counts = [event[1:] for event in events if event[0] == direction]
        assert counts == sorted(counts)
        assert {whole for _, whole in counts} == {total}
        assert counts[-1] == (total, total)


def test_a_bad_index_says_where_its_piece_starts(tight_url):
    values, indices = opserve_kernels.max_pool2d(BATCH, 2, return_indices=True)
    indices[11, 0, 0, 0] = -1
    with Client(tight_url, api_key="sesame") as ops, pytest.raises(InvalidArgumentError) as refusal:
        ops.max_unpool2d(values, indices, 2)
    within, corner = map(json.loads, re.findall(r"\[.*?\]", str(refusal.value)))
    assert np.add(within, corner).tolist() == [11, 0, 0, 0]


def test_a_service_without_the_route_is_sent_the_whole_call(server_url):
    missing = httpx.Response(404, json={"error": "no such route", "code": "not_found"})
    ops, transport = watched(server_url, lambda request: missing if request.url.path == "/limits" else None)
    for _ in range(2):
        assert_identical(ops.max_pool2d(IMAGE, 2), opserve_kernels.max_pool2d(IMAGE, 2))
    assert [path for path, _ in transport.seen] == ["/limits", "/maxpool2d", "/maxpool2d"]


@pytest.mark.parametrize("kind", ["map", "zarr", "strided"])
def test_results_go_into_the_callers_arrays(connect, tight_url, tmp_path, kind):  # noqa: F811
    def new(name, shape, dtype):
        if kind == "zarr":
            return zarr.create_array(tmp_path / name, shape=shape, dtype=dtype, chunks=(64, 100))
        return np.memmap(tmp_path / name, dtype, "w+", shape=shape) if kind == "map" else np.ones(shape[::-1], dtype).T

    source, out, indices = new("x", (200, 900), ">u2"), new("y", (100, 450), "uint16"), new("i", (100, 450), "int32")
    source[...] = IMAGE[:200]
    got = connect(tight_url, api_key="sesame").max_pool2d(source, 2, return_indices=True, out=out, indices=indices)
    assert got[0] is out and got[1] is indices
    want = opserve_kernels.max_pool2d(IMAGE[:200], 2, return_indices=True, indices_dtype="int32")
    np.testing.assert_array_equal([out[...], indices[...]], want)


@pytest.mark.parametrize(
    ("targets", "cause"),
    [
        ({"out": np.empty((3, 3), "float32")}, "has shape"),
        ({"out": np.empty(BATCH.shape)}, "has dtype float64"),
        ({"out": BATCH}, "overlaps input"),
        ({"out": np.broadcast_to(BATCH.copy(), BATCH.shape)}, "read-only"),
        ({"out": []}, "must be an array"),
        ({"indices": np.empty(BATCH.shape, "int64")}, "return_indices=True"),
    ],
)
def test_a_wrong_target_is_refused_before_anything_is_sent(server_url, targets, cause):
    ops, transport = watched(server_url)
    with pytest.raises(InvalidArgumentError, match=cause):
        ops.max_pool2d(BATCH, 3, 1, 1, **targets)
    assert transport.seen == []


def test_a_maps_pages_are_let_go_unless_they_hold_changes(server_url, tmp_path):
    shared = np.memmap(tmp_path / "x", "uint8", "w+", shape=(8000, 8000))
    shared[::7] = 3
    private = np.memmap(tmp_path / "x", "uint8", "c", shape=shared.shape)
    private[1, 1] = 9
    out = np.memmap(tmp_path / "y", "uint8", "w+", shape=(4000, 4000))
    with Client(server_url) as ops:
        assert ops.max_pool2d(private, 2, out=out)[0, 0] == private[1, 1] == 9
        del private
        ops.max_pool2d(shared[:, ::-1], 2, out=out)
    assert [part.rss for part in psutil.Process().memory_maps() if part.path.startswith(str(tmp_path))] == [0, 0]
    assert out[0, 0] == 3


def test_a_cancelled_call_leaves_no_task(tight_url):
    async def cancel_in_mid_call():
        started = asyncio.Event()
        async with AsyncClient(tight_url, api_key="sesame", progress=lambda *_: started.set()) as ops:
            call = asyncio.create_task(ops.max_pool2d(IMAGE, 2))
            await started.wait()
            call.cancel()
            with pytest.raises(asyncio.CancelledError):
                await call
            return asyncio.all_tasks() - {asyncio.current_task()}

    assert asyncio.run(cancel_in_mid_call()) == set()


def test_a_client_pickles_without_its_key(tight_url, monkeypatch):
    ops = Client(tight_url, api_key="sesame", encoding="json", progress=lambda *_: None)
    pickled = pickle.dumps(ops)
    assert b"sesame" not in pickled
    with pytest.raises(UnauthorizedError):
        pickle.loads(pickled).devices()
    assert copy.deepcopy(ops).devices()
    monkeypatch.setenv("OPSERVE_API_KEY", "sesame")
    assert pickle.loads(pickled).devices()
    assert type(pickle.loads(pickle.dumps(AsyncClient(tight_url)))) is AsyncClient
    with pytest.raises(pickle.PicklingError, match="transport"):
        pickle.dumps(watched(tight_url)[0])
