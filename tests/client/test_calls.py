"""Both clients against a real service."""

import asyncio
import inspect
import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import opserve_kernels
from harness import oracle
from harness.server import running_server
from opserve_client import (
    AsyncClient,
    Client,
    InvalidArgumentError,
    TensorInfo,
    TooLargeError,
    TransportError,
    UnauthorizedError,
    _executor,
)
from opserve_core.arrays.dtypes import ALL_DTYPES
from tests.compare import assert_identical
from tests.deploy.tools import self_signed
from tests.kernels.strategies import LAYOUTS, awkward_values, laid_out

OPERATORS = [name for name in opserve_kernels.__all__ if hasattr(getattr(opserve_kernels, name), "plan")]
X = np.random.default_rng(0).standard_normal((2, 3, 6, 8), "float32")
POOLED, INDICES = oracle.max_pool(X, [(2, 2, 1, 0, 0)] * 2)


def arguments_for(name):
    """Positional arguments with no default among them, in whole numbers so that sums are exact."""
    rank, rng = int(name.removesuffix("_backward")[-2]), np.random.default_rng(0)
    x, weight, bias, y = (
        rng.integers(-9, 9, shape).astype("float32")
        for shape in [(2, 2, *[8] * rank), (2, 1, *[2] * rank), 2, (2, 2, *[4] * rank)]
    )
    indices = oracle.max_pool(x, [(2, 2, 2, 1, 1)] * rank)[1]
    return {
        "max_pool": (x, 2, 2, 1, 2, True, True),
        "max_pool_backward": (y, indices, x.shape, 2, 2, 1, 2, False),
        "median_pool": (x, 2, 2, 1, 2, True),
        "quantile_pool": (x, 2, 2, 1, 2, True),
        "std_pool": (x, 2, 2, 1, 2, True),
        "gaussian": (x.astype("int8"), [0.5, 0, 1.5][:rank]),
        "mode_pool": (x.astype("int8"), 2, 2, 1, 2, True),
        "min_pool": (x, 2, 2, 1, 2, True, True),
        "min_pool_backward": (y, indices, x.shape, 2, 2, 1, 2, False),
        "avg_pool": (x, 3, 2, 1, True, False, 4),
        "avg_pool_backward": (y, x.shape, 3, 2, 1, False, False, 4),
        "adaptive_max_pool": (x, [None, 3, 5][-rank:], True),
        "adaptive_max_pool_backward": (y, oracle.max_pool(x, [(2, 2, 1, 0, 0)] * rank)[1], x.shape),
        "adaptive_avg_pool": (x, [None, 7, 4][:rank]),
        "adaptive_avg_pool_backward": (y, x.shape),
        "max_unpool": (y, indices, 3, 2, 1, [8] * rank),
        "max_unpool_backward": (x, indices),
        "depthwise_conv": (x, weight, bias, 2, 1, 3),
        "depthwise_conv_backward": (y, x, weight, 2, 1, 3),
    }[name.replace(f"{rank}d", "")]


def as_tuple(results):
    return results if type(results) is tuple else (results,)


@pytest.mark.parametrize("name", OPERATORS)
def test_signatures_are_those_of_the_in_process_functions(name):
    with Client() as ops:
        assert inspect.signature(getattr(ops, name)) == inspect.signature(getattr(opserve_kernels, name))


@pytest.mark.parametrize("name", OPERATORS)
def test_calls_shape_queries_and_steps_answer_as_in_process(connect, server_url, name):
    keywords = {"q": 0.7} if name.startswith("quantile") else {}

    def called_on(ops):
        return as_tuple(getattr(ops, name)(*arguments_for(name), **keywords))

    want = called_on(opserve_kernels)
    for encoding in ("msgpack", "json"):
        ops = connect(server_url, encoding=encoding)
        steps = ops.pipeline()
        for results in (called_on(ops), steps.run(*called_on(steps))):
            for got, array in zip(as_tuple(results), want, strict=True):
                np.testing.assert_array_equal(got, array, strict=True)
        assert called_on(ops.shape) == tuple((a.shape, a.dtype.name) for a in want)


@pytest.mark.parametrize("encoding", ["msgpack", "json"])
@pytest.mark.parametrize("dtype", ALL_DTYPES, ids=str)
def test_any_array_goes_in_and_writable_aligned_ones_come_out(server_url, encoding, dtype):
    with Client(server_url, encoding=encoding) as ops:
        width = 157 // min(dtype.itemsize, 3)  # enough for the large tensors' way, and seldom for a kernel of its own
        for shape in [(1, 3, 3, 5), (1, 3, 151, width), (0, 3, 3, 5)]:
            x = awkward_values(np.random.default_rng(1), shape, dtype)
            views = [laid_out(x, layout) for layout in LAYOUTS] + [np.broadcast_to(x[:, :1], shape)]
            cases = [(view, view.copy()) for view in views]
            if dtype.name != "bfloat16":
                cases.append((x.astype(dtype.newbyteorder(">"), order="F"), x))
            for view, want in cases:
                y, indices = ops.max_pool2d(view, 1, return_indices=True)
                assert_identical(y, oracle.as_result(want))
                assert y.flags.carray
                assert indices.flags.carray


def test_channels_last_comes_back_on_request(ops):
    y = ops.max_pool2d(X, 2, output_layout="channels_last")
    assert_identical(y, POOLED)
    assert y.transpose(0, 2, 3, 1).flags.carray


@pytest.mark.parametrize("layout", ["row_major", "channels_last", "fortran"])
def test_a_large_call_holds_no_copy_of_its_input_and_one_of_its_reply(ops, layout):
    x = laid_out(np.ones((4, 16, 256, 256), "float32"), layout)
    ops.health()
    tracemalloc.start()
    try:
        results = ops.max_pool2d(x, 2, return_indices=True)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < 1.2 * sum(array.nbytes for array in results)


@pytest.mark.parametrize("kernel", [np.int8(2), np.array(2), np.array([2, 2]), (np.int64(2), 2), 2.0], ids=repr)
def test_numpy_values_serve_as_fields(ops, kernel):
    y, indices = ops.max_pool2d(X, kernel, return_indices=np.True_, indices_dtype=np.int32, device=np.int64(-1))
    assert_identical(y, POOLED)
    assert_identical(indices, INDICES.astype("int32"))


def test_shape_queries_need_no_data(ops):
    answer = ops.shape.max_pool2d(TensorInfo((8, 64, 112, 112), np.float16), 3, 2, "same", return_indices=True)
    assert answer == (TensorInfo((8, 64, 56, 56), "float16"), TensorInfo((8, 64, 56, 56), "int64"))


@pytest.mark.parametrize(
    ("options", "code", "field", "says"),
    [
        ({"padding": 2}, "invalid_argument", "padding", "maxpool2d: padding 2 on the height axis"),
        ({"stride": True}, "invalid_argument", "stride", "maxpool2d"),
        ({"indices_dtype": "uint8", "return_indices": True}, "invalid_argument", "indices_dtype", "uint8"),
        ({"device": 63}, "no_such_device", "device", "cpu"),
    ],
)
def test_a_refusal_carries_the_services_words(ops, options, code, field, says):
    with pytest.raises(InvalidArgumentError, match=says) as refusal:
        ops.max_pool2d(X, 3, **options)
    assert (refusal.value.code, refusal.value.field, refusal.value.status) == (code, field, 422)
    assert refusal.value.request_id


@pytest.mark.parametrize(
    "mistake",
    [
        {"input": None},
        {"input": "x.npy"},
        {"input": [[1], [2, 3]]},
        {"input": X.astype("complex64")},
        {"stride": float("nan")},
        {"stride": 2**70},
        {"padding": {1, 2}},
        {"dilation": X},
    ],
    ids=lambda mistake: next(iter(mistake)),
)
def test_what_cannot_be_sent_is_refused_before_sending(connect, fake, mistake):
    with pytest.raises(InvalidArgumentError, match="maxpool2d") as refusal:
        connect(fake.url, encoding="json").max_pool2d(**{"input": X, "kernel_size": 2} | mistake)
    assert ([refusal.value.field], fake.seen) == (list(mistake), [])


def test_devices_and_health(ops):
    assert "cpu" in str(ops.devices()["devices"])
    assert ops.health()["status"]


@pytest.fixture(scope="module")
def guarded_url():
    with running_server("--api-key", "sesame", "--max-body-bytes", "100000", "--cpu-backend", "numpy") as server:
        yield server.url


def test_a_refusal_sent_during_the_upload_is_read(connect, guarded_url, monkeypatch):
    monkeypatch.setattr(_executor, "SMALL_BYTES", 2**40)  # so that it uploads without asking first
    large, ops = np.zeros((32, 512, 512), "float32"), connect(guarded_url, api_key="sesame", retries=0)
    with pytest.raises(UnauthorizedError):
        connect(guarded_url, retries=0).max_pool2d(large, 2)
    with pytest.raises(TooLargeError):
        ops.adaptive_max_pool2d(large, 1)
    assert_identical(ops.max_pool2d(X, 2), POOLED)


def test_a_certificate_must_be_trusted(connect, tmp_path, monkeypatch):
    files = self_signed(tmp_path)
    with running_server("--cpu-backend", "numpy", env=files) as server:
        with pytest.raises(TransportError, match="CERTIFICATE_VERIFY_FAILED"):
            connect(server.url).health()
        monkeypatch.setenv("SSL_CERT_FILE", files["OPSERVE_TLS_CERT"])
        assert_identical(connect(server.url).max_pool2d(X, 2), POOLED)


def test_threads_and_tasks_share_a_client(server_url):
    async def in_tasks():
        async with AsyncClient(server_url) as ops:
            return await asyncio.gather(*(ops.max_pool2d(X + n, 2) for n in range(24)))

    with Client(server_url) as ops, ThreadPoolExecutor(8) as threads:
        in_threads = list(threads.map(lambda n: ops.max_pool2d(X + n, 2), range(24)))
    for results in (in_threads, asyncio.run(in_tasks())):
        np.testing.assert_array_equal(results, [POOLED + n for n in range(24)])
