"""Averages on every back end, against the oracle and at the edges of their arithmetic."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from harness import oracle
from opserve_kernels import ArgumentError, TensorSpec
from tests import problems
from tests.compare import assert_identical, assert_sums_close
from tests.kernels import strategies as some
from tests.kernels.backends import run
from tests.kernels.strategies import awkward_values, laid_out, ordinary_values

averaged_dtypes = st.sampled_from([np.dtype("float32"), *some.DTYPES_THAT_MEANS_KEEP])
divisors = st.fixed_dictionaries(
    {
        "ceil_mode": st.booleans(),
        "count_include_pad": st.booleans(),
        "divisor_override": st.sampled_from([None, None, None, 1, 2, -3, 2**40]),
    }
)


def assert_means(got, x, windows):
    assert got.dtype == x.dtype
    if x.dtype.kind in "iu":
        assert_identical(got, oracle.means(x, windows))
    else:
        assert_sums_close(got, oracle.means(x, windows), abs(oracle.means(abs(x), windows)))


def window_of(case):
    return {"kernel_size": case.kernel, "stride": case.arguments["stride"], "padding": case.arguments["padding"]}


def averaged(backend, x, **arguments):
    return run(backend, problems.avg_pool, x.ndim - 1, {"input": x}, (), **arguments)[0]


@given(
    case=some.cases(pooling=True, dilations=[1]),
    dtype=averaged_dtypes,
    layouts=some.input_layouts("input"),
    into=some.output_layouts,
    divisor=divisors,
    rng=some.generators,
)
def test_avg_pool(backend, case, dtype, layouts, into, divisor, rng):
    windows = oracle.mean_windows(case.shape[2:], case.window, **divisor)
    for values in (ordinary_values, awkward_values):
        x = laid_out(values(rng, case.shape, dtype), layouts["input"])
        (got,) = run(
            backend, problems.avg_pool, case.rank, {"input": x}, into, **window_of(case), **divisor, output_dtype=dtype
        )
        assert_means(got, x, windows)


def assert_gradient(got, gradient, windows, shape):
    assert got.dtype == gradient.dtype
    exact, magnitude = (oracle.means_backward(values, windows, shape) for values in (gradient, abs(gradient)))
    assert_sums_close(got, exact, abs(magnitude))


def gradient_for(rng, shape, windows, dtype, layout):
    gradient = ordinary_values(rng, (*shape[:2], *(last + 1 for last in max(windows))), dtype)
    gradient.flat[rng.integers(gradient.size)] = rng.choice([np.inf, np.nan, 1, 1])
    return laid_out(gradient, layout)


@given(
    case=some.cases(pooling=True, dilations=[1]),
    dtype=some.float_dtypes,
    layouts=some.input_layouts("grad_output"),
    into=some.output_layouts,
    divisor=divisors,
    rng=some.generators,
)
def test_avg_pool_backward(backend, case, dtype, layouts, into, divisor, rng):
    windows = oracle.mean_windows(case.shape[2:], case.window, **divisor)
    gradient = gradient_for(rng, case.shape, windows, dtype, layouts["grad_output"])
    options = {"input_shape": case.shape, **window_of(case), **divisor}
    (got,) = run(backend, problems.avg_pool_backward, case.rank, {"grad_output": gradient}, into, **options)
    assert_gradient(got, gradient, windows, case.shape)


@given(
    case=some.adaptive_cases(),
    dtype=averaged_dtypes,
    layouts=some.input_layouts("input", "grad_output"),
    into=some.output_layouts,
    rng=some.generators,
)
def test_adaptive_avg_pool_and_its_backward(backend, case, dtype, layouts, into, rng):
    shape, outs = case
    windows = {cell: (real, len(real)) for cell, real in oracle.adaptive_windows(shape[2:], outs).items()}
    for values in (ordinary_values, awkward_values):
        x = laid_out(values(rng, shape, dtype), layouts["input"])
        (got,) = run(backend, problems.adaptive_avg_pool, len(outs), {"input": x}, into, output_size=outs)
        assert_means(got, x, windows)
    if dtype.kind not in "iu":
        tensors = {"grad_output": gradient_for(rng, shape, windows, dtype, layouts["grad_output"])}
        (got,) = run(backend, problems.adaptive_avg_pool_backward, len(outs), tensors, into, input_shape=shape)
        assert_gradient(got, tensors["grad_output"], windows, shape)


@pytest.mark.parametrize(("counts_padding", "means"), [(True, [2, 6, 4]), (False, [3, 6, 8])])
def test_what_ceil_mode_adds_is_never_counted(backend, counts_padding, means):
    window = {"kernel_size": 3, "stride": 2, "padding": 1, "ceil_mode": True, "count_include_pad": counts_padding}
    assert averaged(backend, np.float32([[2, 4, 6, 8]]), **window).tolist() == [means]


def test_integers_round_to_even_and_saturate(backend):
    x = np.tile(np.int8([[1, 2, 2, 3, -1, -2, 127, 127, -128, -128]]), 40)
    assert averaged(backend, x, kernel_size=2).tolist() == [[2, 2, -2, 127, -128] * 40]
    assert averaged(backend, x, kernel_size=2, divisor_override=-1, output_dtype="int8").tolist() == [
        [-3, -5, 3, -128, 127] * 40
    ]


def test_a_large_window_loses_no_accuracy(backend):
    x = np.full((1, 1024, 1024), 0.1, np.float32)
    assert averaged(backend, x, kernel_size=1024).item() == np.float32(0.1)


@pytest.mark.parametrize(
    ("dtype", "arguments", "field"),
    [
        ("complex64", {}, "input"),
        ("int64", {"kernel_size": (2**16, 2**15)}, "kernel_size"),
        ("float32", {"divisor_override": 0}, "divisor_override"),
        ("float32", {"count_include_pad": "no"}, "count_include_pad"),
        ("int32", {"kernel_size": 2**16}, "kernel_size"),
    ],
)
def test_refusals(dtype, arguments, field):
    with pytest.raises(ArgumentError) as refusal:
        problems.avg_pool(2, TensorSpec((1, 2**16, 2**16), dtype), **{"kernel_size": 2} | arguments)
    assert refusal.value.field == field
