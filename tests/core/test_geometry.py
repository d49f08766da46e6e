"""Which calls are refused, and in what words."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from harness import oracle
from opserve_kernels import ArgumentError, TensorSpec
from tests import problems

X, INDICES = TensorSpec((1, 2, 5, 6)), TensorSpec((1, 2, 5, 6), "int64")
WEIGHT = TensorSpec((2, 1, 3, 3))


def refusal(rule, *args, **kwargs):
    with pytest.raises(ArgumentError) as caught:
        rule(2, *args, **kwargs)
    return caught.value


@settings(max_examples=1500)
@given(*[st.integers(1, 7)] * 4, st.integers(0, 14), st.integers(0, 14), st.booleans())
def test_pooling_accepts_exactly_the_windows_that_the_oracle_does(size, kernel, stride, dilation, before, after, ceil):
    try:
        if max(before, after) > dilation * (kernel - 1):
            raise oracle.Refused
        want = oracle.max_pool(np.zeros((1, 1, size)), [(kernel, stride, dilation, before, after)], ceil)[0].shape
    except oracle.Refused:
        want = None
    try:
        problem = problems.max_pool(1, TensorSpec((1, 1, size)), kernel, stride, [[before, after]], dilation, ceil)
        got = problem.outputs["output"].shape
    except ArgumentError:
        got = None
    assert got == want


@given(*[st.integers(1, 9)] * 4)
def test_same_padding_keeps_the_size_and_puts_the_odd_cell_last(size, kernel, stride, dilation):
    specs = TensorSpec((1, 1, size)), TensorSpec((1, 1, kernel))
    axis = problems.depthwise_conv(1, *specs, None, stride, "same", dilation).axes[-1]
    assert axis.out == -(-size // stride)
    assert axis.after - axis.before in (0, 1)
    assert axis.after == axis.overhang


def test_a_billion_windows_in_the_padding_are_checked_without_visiting_them():
    size, dilation = 2**30, 2**30 + 1
    fine = problems.max_pool(1, TensorSpec((1, 1, size)), 2, 1, [[dilation, 0]], dilation)
    assert fine.outputs["output"].shape == (1, 1, size)
    with pytest.raises(ArgumentError, match="only padding"):
        problems.max_pool(1, TensorSpec((1, 1, size)), 2, 1, [[dilation, 1]], dilation)


@pytest.mark.parametrize("kernel", [2, 2.0, [2], (2, 2), [2.0, 2], np.int32(2), np.array([2, 2])])
@pytest.mark.parametrize("stride", [None, [], 2])
@pytest.mark.parametrize("padding", [0, None, "valid", "VALID", [[0, 0], [0, 0]]])
def test_spellings_of_one_window(kernel, stride, padding):
    assert problems.max_pool(2, X, kernel, stride, padding).axes == problems.max_pool(2, X, 2).axes


def test_a_refusal_names_operator_value_and_rule():
    assert str(refusal(problems.max_pool, X, 3, padding=2)) == (
        "maxpool2d: padding 2 on the height axis is more than half of kernel_size 3; use at most 1"
    )


@pytest.mark.parametrize(
    ("field", "value"),
    [
        *(("kernel_size", bad) for bad in (0, True, 2.5, "2", None, [], [2, 2, 2], [[2]], 2**31, 7, float("nan"))),
        *(("stride", bad) for bad in (0, -1, [1, False])),
        *(("padding", bad) for bad in (-1, 2, "full", [], [[0, 0]], [0, [0, 0]], [[0, 2], [0, 0]], [[0], [0]])),
        ("dilation", 0),
        ("dilation", 2**31 - 1),
        ("ceil_mode", "yes"),
        ("indices_dtype", "int16"),
        ("output_layout", "nhwc"),
        *(("input", TensorSpec(bad)) for bad in ((4,), (1, 1, 1, 4, 4), (1, 0, 4, 4), (0, 4, 4), (1, 1, 4, 0))),
        *(("input", TensorSpec((1, 4, 4), bad)) for bad in ("datetime64[s]", "complex64")),
    ],
    ids=str,
)
def test_pooling_refusals(field, value):
    error = refusal(problems.max_pool, **{"input": X, "kernel_size": 2, "return_indices": True, field: value})
    assert error.field == field
    assert field in str(error)


def test_int32_indices_need_a_plane_that_they_can_count():
    options = {"return_indices": True, "indices_dtype": "int32"}
    assert problems.max_pool(2, TensorSpec((1, 2**16, 2**15)), 2, **options).outputs["indices"].dtype == np.int32
    assert refusal(problems.max_pool, TensorSpec((1, 2**16, 2**15 + 1)), 2, **options).field == "indices_dtype"


@pytest.mark.parametrize(
    ("arguments", "shape"),
    [
        ({"kernel_size": 2}, (10, 12)),
        ({"kernel_size": 3, "stride": 2, "padding": 1}, (9, 11)),
        ({"kernel_size": [2], "output_size": (11, 11)}, (11, 11)),
        ({"kernel_size": 2, "output_size": (1, 2, 9, 13)}, (9, 13)),
        ({"output_size": (100, 1)}, (100, 1)),
    ],
)
def test_unpooled_sizes(arguments, shape):
    assert problems.max_unpool(2, X, INDICES, **arguments).outputs["output"].shape == (1, 2, *shape)


@pytest.mark.parametrize(
    ("arguments", "field"),
    [
        ({}, "kernel_size"),
        ({"kernel_size": 0}, "kernel_size"),
        ({"kernel_size": 2, "padding": -1}, "padding"),
        ({"kernel_size": 2, "padding": 6}, "padding"),
        ({"kernel_size": 2, "padding": "same"}, "padding"),
        ({"kernel_size": 2, "output_size": (12, 12)}, "output_size"),
        ({"kernel_size": 2, "output_size": (8, 12)}, "output_size"),
        ({"output_size": (1, 3, 10, 12)}, "output_size"),
        ({"output_size": (2, 10, 12)}, "output_size"),
        ({"output_size": (0, 12)}, "output_size"),
        ({"output_size": (10, 12), "stride": 2}, "stride"),
        ({"kernel_size": 2, "indices": X}, "indices"),
        ({"kernel_size": 2, "indices": TensorSpec((2, 5, 6), "int64")}, "indices"),
    ],
)
def test_unpooling_refusals(arguments, field):
    assert refusal(problems.max_unpool, **{"input": X, "indices": INDICES} | arguments).field == field


@pytest.mark.parametrize(
    ("field", "value"),
    [
        *(("weight", TensorSpec(bad)) for bad in ((3, 1, 3, 3), (2, 2, 3, 3), (2, 3, 3), (0, 1, 3, 3), (2, 1, 0, 3))),
        ("weight", TensorSpec((2, 1, 3, 3), "float64")),
        ("bias", TensorSpec((4,))),
        ("bias", TensorSpec((2,), "float16")),
        ("input", TensorSpec((1, 2, 5, 6), "int32")),
        ("kernel_size", 2),
        ("stride", []),
    ],
    ids=str,
)
def test_convolution_refusals(field, value):
    assert refusal(problems.depthwise_conv, **{"input": X, "weight": WEIGHT, field: value}).field == field


def test_gradients_must_have_the_forward_output_shape():
    assert refusal(problems.depthwise_conv_backward, X, X, WEIGHT).field == "grad_output"
    assert refusal(problems.max_pool_backward, X, INDICES, X.shape, 2).field == "grad_output"
    assert refusal(problems.max_pool_backward, X, INDICES, (5, 6), 1).field == "input_shape"
    assert refusal(problems.max_unpool_backward, X, TensorSpec((1, 3, 2, 2), "int64")).field == "indices"


def test_a_footprint_on_a_gpu_is_copied_to_the_host():
    class GpuArray:
        __cuda_array_interface__ = None

        def __array__(self, *_, **__):
            raise TypeError("Implicit conversion to a NumPy array is not allowed")

        def tolist(self):
            return [True, False, True]

    assert problems.max_pool(1, TensorSpec([8]), 3, footprint=GpuArray()).footprint.tolist() == [[[True, False, True]]]
