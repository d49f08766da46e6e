"""What must work on every platform. It is short enough for an emulator, and uses only what is public."""

import ml_dtypes
import numpy as np
import pytest

import opserve_kernels
from harness.server import running_server
from opserve_client import Client
from opserve_kernels.testing import assert_correct

IMAGES = (1, 7, 70, 90)  # large enough to get kernels of their own


def tensor(shape, dtype="float32", channels_last=False):
    rng, dtype = np.random.default_rng(0), np.dtype(dtype)
    if dtype.kind in "iu":
        values = rng.integers(np.iinfo(dtype).min, np.iinfo(dtype).max, shape, dtype, endpoint=True)
    else:
        values = rng.standard_normal(shape).astype(dtype)
    return np.moveaxis(np.moveaxis(values, 1, -1).copy(), -1, 1) if channels_last else values


def checked(function, *result_names, **arguments):
    """Call it in process, and hold its results to the reference."""
    results = getattr(opserve_kernels, function)(**arguments)
    results = results if isinstance(results, tuple) else (results,)
    assert_correct(function, dict(zip(result_names or ["output"], results, strict=True)), **arguments)
    return results


@pytest.mark.parametrize(
    ("function", "kernel_size", "stride", "dtype"),
    [
        ("max_pool2d", 3, 2, "float32"),
        ("max_pool2d", 3, 1, "int16"),
        ("min_pool2d", 2, 2, "float16"),
        ("avg_pool2d", 2, 2, "uint8"),
        ("avg_pool2d", 3, 2, ml_dtypes.bfloat16),
        ("min_pool2d", 21, 1, "uint8"),
        ("max_pool2d", 21, 1, "float32"),
        ("avg_pool2d", 21, 1, "uint32"),
        ("avg_pool2d", 21, 1, "float64"),
    ],
)
def test_small_and_large_windows(function, kernel_size, stride, dtype):
    checked(function, input=tensor(IMAGES, dtype), kernel_size=kernel_size, stride=stride, padding=1)


@pytest.mark.parametrize(
    ("function", "x", "arguments"),
    [
        ("max_pool1d", tensor((1, 2, 9), "int64"), {"kernel_size": 2}),
        ("avg_pool1d", tensor((1, 1, 40_000), "int32"), {"kernel_size": 100}),
        ("max_pool2d", tensor((1, 3, 120, 120), "uint8", channels_last=True), {"kernel_size": 2}),
        ("max_pool2d", tensor(IMAGES)[..., ::-2], {"kernel_size": 2, "stride": 1, "dilation": 2}),
        ("max_pool2d", tensor((2, 4, 512, 512)), {"kernel_size": 2}),  # for several threads
        ("avg_pool3d", tensor((1, 2, 20, 30, 40)), {"kernel_size": 2}),
        ("adaptive_avg_pool2d", tensor(IMAGES), {"output_size": 1}),
        ("median_pool2d", tensor((70, 90)), {"kernel_size": 3, "stride": 1, "padding": 1}),
        ("median_pool2d", tensor((30, 40), "uint16"), {"kernel_size": 13, "stride": 1}),
        ("median_pool2d", tensor((40, 50), "uint8"), {"kernel_size": 21, "stride": 1}),
        ("mode_pool3d", tensor((32, 32, 40), "uint8") // 64, {"kernel_size": 2, "nodata": 0}),
        ("avg_pool2d", tensor((70, 90)), {"kernel_size": 5, "stride": 1, "footprint": "disc", "nodata": np.nan}),
    ],
)
def test_other_ranks_layouts_and_windows(function, x, arguments):
    checked(function, input=x, **arguments)


def test_indices_unpooling_and_pooling_gradients():
    x, window = tensor((1, 20, 48, 48)), {"kernel_size": 3, "stride": 2, "padding": 1}
    x[0, 0, 5, 5] = np.nan
    y, indices = checked("max_pool2d", "output", "indices", input=x, return_indices=True, **window)
    checked("max_unpool2d", input=y, indices=indices, output_size=x.shape, **window)
    gradient = {"grad_output": tensor(y.shape), "input_shape": x.shape}
    checked("max_pool2d_backward", "grad_input", indices=indices, **gradient, **window)
    checked("avg_pool2d_backward", "grad_input", **gradient, **window)


@pytest.mark.parametrize(("dtype", "channels_last"), [("float32", False), ("float16", True)])
def test_convolution_and_its_gradients(dtype, channels_last):
    x, weight = tensor((1, 20, 32, 32), dtype, channels_last), tensor((20, 1, 3, 3), dtype)
    arguments = {"input": x, "weight": weight, "padding": 1}
    (y,) = checked("depthwise_conv2d", bias=tensor(20, dtype), **arguments)
    checked("depthwise_conv2d_backward", "grad_input", "grad_weight", "grad_bias", grad_output=y, **arguments)


def test_the_service_answers_the_sdk(tmp_path):
    np.save(tmp_path / "x.npy", tensor((4, 4, 256, 256)))
    with running_server("--max-body-bytes", "2MiB", "--max-kernels", 0) as server, Client(server.url) as client:
        for x in (tensor((1, 2, 8, 8)), np.load(tmp_path / "x.npy", mmap_mode="r")):  # the second is sent in pieces
            y, indices = client.max_pool2d(x, 2, return_indices=True)
            assert_correct("maxpool2d", {"output": y, "indices": indices}, input=x, kernel_size=2)
        assert "error" not in {entry["level"] for entry in server.log_entries()}, server.log
