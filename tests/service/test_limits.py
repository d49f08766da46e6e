import contextlib
import gzip

import numpy as np
import psutil
import pytest

from harness.calls import (
    MSGPACK,
    SMALL,
    assert_invalid,
    assert_refused,
    assert_serves,
    assert_small_answer,
    call,
    connection,
    head,
    header,
    http_client,
    message_of,
    metric,
    pack,
    post,
    read_response,
    sample,
    send,
)
from harness.server import running_server

MIB = 1 << 20
ONE = sample((1, 1, 1, 1))


@pytest.fixture(scope="module")
def tight():
    flags = "--max-output-bytes 2MiB --max-work 3000000 --max-rank 4 --max-nesting 5 --max-list-items 1000"
    env = {"OPSERVE_MAX_BODY_BYTES": "1MiB", "OPSERVE_MAX_LIST_BYTES": "20000", "OPSERVE_MAX_KERNELS": "3"}
    with running_server(*flags.split(), env=env) as server:
        yield server


def assert_past(response, limit):
    assert_refused(response, 413, "too_large", limit)


def test_the_body_limit_is_exact(tight):
    body = pack(SMALL | {"input": header((1, 1, 4, 4), strides=[0] * 4, data=bytes(MIB))})
    body = pack(SMALL | {"input": header((1, 1, 4, 4), strides=[0] * 4, data=bytes(2 * MIB - len(body)))})
    assert len(body) == MIB
    for wrap in (bytes, lambda whole: iter([whole])):
        assert send(f"{tight.url}/maxpool2d", wrap(body), MSGPACK).status_code == 200
        assert_past(send(f"{tight.url}/maxpool2d", wrap(body + b"\0"), MSGPACK), "--max-body-bytes is 1048576")


def test_a_declared_length_is_refused_before_the_body_comes(server_url):
    with connection(server_url, head("/maxpool2d", 10**12, extra="Expect: 100-continue\r\n")) as peer:
        assert_past(read_response(peer), "--max-body-bytes is 268435456")


def test_a_client_that_uploads_before_it_reads_gets_the_refusal(tight):
    with connection(tight.url, head("/maxpool2d", 64 * MIB, extra="Connection: close\r\n") + bytes(64 * MIB)) as peer:
        assert_past(read_response(peer), "--max-body-bytes")


@pytest.mark.parametrize("route", ["maxpool2d", "v2/models/maxpool2d/infer"])
def test_the_limit_is_on_the_inflated_body(tight, route):
    assert_past(send(f"{tight.url}/{route}", gzip.compress(bytes(50 * MIB)), content_encoding="gzip"), "once inflated")


def test_each_limit_is_named_with_its_value(tight):
    url = f"{tight.url}/maxpool2d"
    assert_past(post(url, {"input": sample((1, 1, 500, 500)), "kernel_size": 1}), "--max-output-bytes is 2097152")
    large_window = {"input": sample((1, 250, 250)), "kernel_size": 101, "stride": 1, "device": "cpu"}
    large_filter = large_window | {"weight": sample((1, 1, 101, 101))}
    assert_past(post(f"{tight.url}/depthwise_conv2d", large_filter), "--max-work is 3000000")
    assert call(url, large_window)["output"].shape == (1, 150, 150)
    assert_invalid(post(f"{tight.url}/maxpool3d", {"input": ONE[None], "kernel_size": 1}), "input", "--max-rank is 4")
    for form in ("base64", "msgpack"):
        assert_past(post(url, SMALL | {"padding": [[[[[0]]]]]}, form), "--max-nesting is 5")
        assert_past(post(url, SMALL | {"stride": [1] * 2000}, form), "--max-list-items is 1000")
        assert_past(post(url, SMALL | dict.fromkeys(map(str, range(1100))), form), "--max-list-items is 1000")
        assert_past(post(url, SMALL | {"device": "x" * 30_000}, form), "--max-list-bytes is 20000")
    grown = {"input": ONE, "weight": ONE, "padding": 20}
    assert_past(post(f"{tight.url}/depthwise_conv2d", grown, "lists"), "--max-list-items is 1000")
    assert call(f"{tight.url}/depthwise_conv2d", grown)["output"].shape == (1, 1, 41, 41)


def test_small_requests_compile_nothing_for_their_windows(tight):
    x = sample((1, 1, 40, 40))
    before = metric(tight.url, "opserve_kernel_compiles_total", device="cpu")
    for stride in range(1, 40):
        reply = call(
            f"{tight.url}/maxpool2d", {"input": x, "kernel_size": [1, 2], "stride": [stride, 2], "device": "cpu"}
        )
        assert (reply["output"] == x.reshape(1, 1, 40, 20, 2).max(-1)[:, :, ::stride]).all()
    assert metric(tight.url, "opserve_kernel_compiles_total", device="cpu") <= before + 2  # general ones


def test_kernels_make_way_for_new_ones_and_a_sums_bits_never_change(tight):
    def kept():
        return http_client.get(f"{tight.url}/devices").json()["devices"][0]["compiled_kernels"]

    rng = np.random.default_rng(0)
    x, weight = rng.standard_normal((1, 4, 50, 50), np.float32), rng.standard_normal((4, 1, 3, 3), np.float32)
    request = {"grad_output": x, "input": x, "weight": weight, "padding": 1, "device": "cpu"}
    replies = [post(f"{tight.url}/depthwise_conv2d_backward", request).content for _ in range(2)]
    kept_before = kept()
    for width in (2, 4, 8):
        wide = {"input": sample((1, 64, 1024)), "kernel_size": [1, width], "return_indices": False, "device": "cpu"}
        assert (call(f"{tight.url}/maxpool2d", wide)["output"] == wide["input"].reshape(1, 64, -1, width).max(-1)).all()
    compiled = metric(tight.url, "opserve_kernel_compiles_total", device="cpu")
    replies.append(post(f"{tight.url}/depthwise_conv2d_backward", request).content)
    assert kept() == kept_before and metric(tight.url, "opserve_kernel_compiles_total", device="cpu") == compiled + 2
    assert b"grad_weight" in replies[0] and len(set(replies)) == 1


def test_work_counts_the_bytes_that_are_touched_and_the_passes(tight):
    repeated = header((1, 1, MIB * 2), "uint8", strides=[0, 0, 0], data=b"\7")
    tensors = {"gradient": repeated, "index": np.zeros((1, 1, 1), np.int64), "x": sample((1, 1, 4, 4))}
    gather = {"op": "maxunpool1d_backward", "grad_output": "gradient", "indices": "index"}
    phases = {"op": "depthwise_conv2d_backward", "grad_output": "one", "input": "x", "weight": "x", "stride": 4}
    for step in (gather, phases):
        steps = [step | {"name": f"s{at}"} for at in range(16)]
        request = {"tensors": tensors | {"one": ONE}, "steps": steps, "outputs": ["s0.grad_input"], "device": "cpu"}
        assert_past(post(f"{tight.url}/pipeline", request), "--max-work")
        assert call(f"{tight.url}/pipeline", request | {"steps": steps[:1]})


def test_a_stride_past_any_memory_is_refused(tight):
    request = {"input": header((1, 1, 2, 2), strides=[0, 0, 2**61, 1], data=bytes(16)), "kernel_size": 1}
    assert_invalid(post(f"{tight.url}/maxpool2d", request), "input", "has 16 bytes")


HUGE = 2**31 - 1
TINY_BUT_HUGE = {
    "padding": ("depthwise_conv2d", {"input": ONE, "weight": ONE, "padding": 10**6}),
    "window": ("maxpool2d", {"input": ONE, "kernel_size": HUGE, "padding": HUGE // 2}),
    "output_size": ("maxunpool2d", {"input": ONE, "indices": ONE.astype("int64"), "output_size": [HUGE, HUGE]}),
    "past 64 bits": (
        "maxunpool2d/shape",
        {"input": header([1, 2**31, 2**20]), "indices": header([1, 2**31, 2**20], "int32"), "kernel_size": HUGE},
    ),
    "strides": (
        "maxpool2d",
        {"input": header([1, 2**20, 2**20], strides=[0] * 3, data=[1]), "kernel_size": 1, "stride": HUGE},
    ),
    "shape": ("maxpool2d", {"input": header([1, 2**20, 2**20], data=b""), "kernel_size": 2}),
    "empty batch": ("maxpool2d", {"input": header([0, 2**30, 2**30, 2**30], data=b""), "kernel_size": 2}),
}
AMPLIFYING = {
    "JSON nesting": (b"[" * 100_000, "application/json"),
    "msgpack nesting": (b"\x91" * 100_000 + b"\0", MSGPACK),
    "JSON list": (b'{"input":{"data":[' + b"[]," * (8 * MIB) + b"0]}}", "application/json"),
    "JSON data strings": (b"{" + b'"data":"",' * (2 * MIB) + b'"a":0}', "application/json"),
    "msgpack list": (b"\x81\xa1a\xdd" + (24 * MIB).to_bytes(4) + b"\x80" * (24 * MIB), MSGPACK),
}


@pytest.fixture(scope="module")
def default():
    with running_server("--cpu-backend", "numpy") as server:
        yield server


@contextlib.contextmanager
def allocating_under(server, nbytes):
    process = psutil.Process(server.process.pid)
    before = process.memory_info().rss
    yield
    assert process.memory_info().rss - before < nbytes
    assert_serves(server.url)


@pytest.mark.parametrize("case", TINY_BUT_HUGE)
def test_a_tiny_request_for_something_huge(default, case):
    route, request = TINY_BUT_HUGE[case]
    with allocating_under(default, 16 * MIB):
        assert_refused(post(f"{default.url}/{route}", request), 413, "too_large")


@pytest.mark.parametrize(("route", "more"), [("medianpool3d", {}), ("stdpool3d", {}), ("minpool3d", {"nodata": 0})])
def test_a_window_of_more_taps_than_64_bits_count_is_refused(default_server, route, more):
    window = {"kernel_size": HUGE, "padding": HUGE // 2, "padding_mode": "reflect"}
    reply = post(f"{default_server.url}/{route}", {"input": ONE[None], **window, **more})
    assert_refused(reply, 413, "too_large")


@pytest.mark.parametrize("case", AMPLIFYING)
def test_a_body_that_would_parse_into_far_more(default, case):
    with allocating_under(default, 100 * MIB):
        assert_refused(send(f"{default.url}/maxpool2d", *AMPLIFYING[case]), 413, "too_large", "--max-")


def test_idle_buffers_make_way_for_a_chunked_body():
    with running_server("--cpu-backend", "numpy", "--max-inflight-bytes", "64MiB") as server:
        call(f"{server.url}/maxunpool2d", {"input": ONE, "indices": ONE.astype("int64") * 0, "output_size": [3800] * 2})
        assert metric(server.url, "opserve_device_memory_bytes", device="cpu") > 50 * MIB
        assert send(f"{server.url}/maxpool2d", iter([bytes(MIB)] * 30), MSGPACK).status_code == 400
        assert metric(server.url, "opserve_device_memory_bytes", device="cpu") == 0


def test_a_length_with_thousands_of_leading_zeros(server_url):
    body = pack(SMALL)
    with connection(server_url, head("/maxpool2d", "0" * 5000 + str(len(body))) + body) as peer:
        assert_small_answer(read_response(peer))


@pytest.mark.parametrize("extra", ["", "Connection: Upgrade\r\nUpgrade: h2c\r\n"], ids=["plain", "upgrade"])
def test_every_one_of_many_pipelined_requests_is_answered(server_url, background, extra):
    body, last = pack(SMALL), b"GET /health HTTP/1.1\r\nConnection: close\r\n\r\n"
    with connection(server_url) as peer, peer.makefile("rb") as replies:
        background(peer.sendall, (head("/maxpool2d", len(body), extra=extra) + body) * 1200 + last)
        assert replies.read().count(b"HTTP/1.1 200 OK") == 1201


def test_shape_answers_for_sizes_that_could_never_run(server_url):
    shapes = message_of(post(f"{server_url}/maxpool2d/shape", {"input": header([9, 2**24, 2**24]), "kernel_size": 2}))
    assert shapes["output"] == header([9, 2**23, 2**23])


def test_endless_headers_end_the_connection(server_url):
    with connection(server_url, b"GET /health HTTP/1.1\r\nX: ") as peer, pytest.raises(ConnectionError):
        for _ in range(200):
            peer.sendall(b"x" * MIB)


def test_a_footprint_with_too_many_cells_gets_advice_that_applies(server_url):
    request = {"input": ONE, "kernel_size": 725, "footprint": [[1] * 725] * 725}
    assert_refused(post(f"{server_url}/maxpool2d", request), 413, "too_large", "--max-list-items", '"disc"')
