"""Defaults that give the right answer: a flat input stays flat, and a colour picture is never read as planes."""

import numpy as np
import pytest

import opserve_kernels as ops
from opserve_kernels import ArgumentError
from opserve_kernels.testing import assert_correct

FLAT = np.float32([6, 6, 6])


@pytest.mark.parametrize(
    ("arguments", "means"),
    [
        ({"padding": "same"}, [6, 6, 6]),
        ({"padding": "SAME"}, [6, 6, 6]),
        ({"padding": 1, "nodata": -1}, [6, 6, 6]),
        ({"padding": 1}, [4, 6, 4]),
        ({"padding": "same", "count_include_pad": True}, [4, 6, 4]),
        ({"padding": 1, "nodata": -1, "count_include_pad": True}, [4, 6, 4]),
        ({"padding": "same", "padding_mode": "zeros"}, [4, 6, 4]),
    ],
)
def test_padding_counts_by_default_only_as_in_pytorch(arguments, means):
    assert ops.avg_pool1d(FLAT, 3, 1, **arguments).tolist() == means


@pytest.mark.parametrize(("padding", "gradient"), [("same", [5, 8, 5]), (1, [4, 6, 4])])
def test_a_gradient_has_the_default_of_its_forward(padding, gradient):
    np.testing.assert_allclose(ops.avg_pool1d_backward(FLAT, [3], 3, 1, padding), gradient, rtol=1e-6)


@pytest.mark.parametrize(
    ("shape", "dtype", "formats"),
    [
        ((48, 64, 3), "uint8", ("HWC", "CHW")),
        ((16, 16, 4), "float32", ("HWC", "CHW")),
        ((2, 16, 20, 3), "uint16", ("NHWC", "NCHW")),
    ],
)
def test_a_shape_that_may_be_a_colour_picture_is_refused_with_both_readings(shape, dtype, formats):
    x = np.zeros(shape, dtype)
    for call in (
        lambda: ops.median_pool2d(x, 5, 1, "same"),
        lambda: ops.max_pool2d(x, 5),
        lambda: ops.adaptive_avg_pool2d(x, 1),
        lambda: ops.max_unpool2d(x, x.astype(np.int64), 2),
        lambda: ops.depthwise_conv2d(x, np.ones((shape[-1], 1, 1, 1), np.float32)),
    ):
        with pytest.raises(ArgumentError, match='"{}".*"{}"'.format(*formats)) as refusal:
            call()
        assert refusal.value.field == "data_format"
    for said in ({"data_format": formats[0]}, {"data_format": formats[1]}, {"axes": (-2, -1)}):
        assert ops.max_pool2d(x, 1, **said).shape == shape


@pytest.mark.parametrize(
    ("shape", "dtype"),
    [
        ((15, 64, 3), "uint8"),
        ((64, 15, 3), "uint8"),
        ((16, 16, 2), "uint8"),
        ((16, 16, 5), "uint8"),
        ((64, 3), "uint8"),
        ((1, 16, 16, 4), "float32"),
    ],
)
def test_other_shapes_are_planes(shape, dtype):
    assert ops.max_pool2d(np.zeros(shape, dtype), (1, 2)).shape == (*shape[:-1], shape[-1] // 2)


def test_a_gradient_is_refused_where_its_forward_is():
    gradient = np.ones((16, 16, 4), np.float32)
    assert ops.avg_pool2d_backward(gradient, (16, 32, 8), 2).shape == (16, 32, 8)
    with pytest.raises(ArgumentError, match="HWC"):
        ops.avg_pool2d_backward(gradient, gradient.shape, 1)


def test_the_indices_of_a_feature_map_are_no_picture():
    x = np.zeros((1, 16, 16, 4), np.float32)
    _, indices = ops.max_pool2d(x, 1, return_indices=True)
    assert ops.max_unpool2d_backward(x, indices).shape == x.shape
    with pytest.raises(AssertionError, match="elements are wrong"):
        assert_correct("maxpool2d", {"indices": indices + 1}, input=x, kernel_size=1)
