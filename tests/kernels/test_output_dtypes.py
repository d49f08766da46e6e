"""Results whose type is not their input's: `output_dtype`, sums that do not saturate, and means of bool and int64."""

import itertools
import math

import ml_dtypes
import numpy as np
import pytest
from hypothesis import settings

import opserve_kernels as ops
from harness import oracle
from opserve_core.arrays.dtypes import ALL_DTYPES, FLOAT_DTYPES, INTEGER_DTYPES
from opserve_core.operators.depthwise_conv import CONVOLVED_DTYPES
from opserve_kernels import ArgumentError, TensorSpec
from opserve_kernels.cpu.backend import CpuBackend
from opserve_kernels.lowering.axes import prepare
from opserve_kernels.testing import assert_correct
from tests import problems
from tests.kernels.backends import each_result, run
from tests.kernels.strategies import LAYOUTS, laid_out
from tests.kernels.test_windows import FOOTPRINTS, PADDING_MODES, arguments_of, drawn_case, one_of

RESULT_DTYPES = [*FLOAT_DTYPES, *INTEGER_DTYPES]
DIVISORS = [{}, {}, {"count_include_pad": False}, *({"divisor_override": by} for by in (1, 1, -1, 7, -(2**40) - 1))]
kinds_of_backend = pytest.mark.parametrize(
    "backend", ["numpy", "llvm", "emulated-cuda", pytest.param("gpu", marks=pytest.mark.gpu)], indirect=True
)


def generators(backend, seed):
    """Yield one for each example. A compiled back end builds several kernels for each, so it has fewer."""
    count = settings.default.max_examples
    for example in range(count * 3 if backend.kernels is None else count // 3):
        yield np.random.default_rng([seed, example, len(backend.device)])


def results_of(backend, rule, tensors, **arguments):
    """Yield the results of each algorithm of a compiled back end, or those of the reference."""
    call = backend, rule, tensors["input"].ndim - 2, tensors, ()
    return [run(*call, **arguments)] if backend.kernels is None else each_result(*call, **arguments)


def assert_equal(got, want):
    """Compare values, so the sign of a zero does not count."""
    assert got.dtype == want.dtype
    np.testing.assert_array_equal(*(each if each.dtype.kind in "iu" else each.astype(float) for each in (got, want)))


def small_case(rng, statistic, padding_mode, odd=False):
    rank = one_of(rng, [1, 2, 2, 2, 3])
    kernel = [one_of(rng, [1, 2, 3, 3, 9 if rank < 3 else 2]) | odd for _ in range(rank)]
    outs = [*rng.integers(1, 4, rank - 1).tolist(), one_of(rng, [2, 19, 37])]
    return drawn_case(rng, statistic, one_of(rng, [(1, 1), (2, 1), (1, 3)]), outs, kernel, padding_mode)


def exactly_summed_values(rng, shape, dtype):
    """Return integers of few bits or of all, or floats whose sums no order of adding rounds."""
    if dtype.kind == "b":
        return rng.choice(np.uint8([0, 0, 1, 255]), shape).view(bool)
    if dtype in FLOAT_DTYPES:
        return (rng.integers(-100, 100, shape) / 4).astype(dtype)
    values = rng.integers(np.iinfo(dtype).min, np.iinfo(dtype).max, shape, dtype, endpoint=True)
    return values >> one_of(rng, [0, 0, 8 * dtype.itemsize - 5])


def assert_means(got, want, x):
    """A mean of floats is rounded to a sum's type first, so it may be a step from the exact one."""
    if x.dtype not in FLOAT_DTYPES:
        return assert_equal(got, want)
    assert got.dtype == want.dtype
    is_float = want.dtype in FLOAT_DTYPES
    precision = ml_dtypes.finfo(want.dtype) if is_float else None
    margins = {"rtol": float(precision.eps), "atol": float(precision.smallest_subnormal)} if is_float else {"rtol": 0}
    return np.testing.assert_allclose(got.astype(float), want.astype(float), **margins)


@kinds_of_backend
def test_a_mean_is_the_exact_one_rounded_once(backend):
    for rng in generators(backend, 1):
        footprint, padding_mode = one_of(rng, [None, None, *FOOTPRINTS[:2]]), one_of(rng, [None] * 6 + PADDING_MODES)
        case = small_case(rng, "mean", padding_mode, odd=footprint == "disc")
        arguments = arguments_of(rng, "mean", case, footprint, padding_mode)
        try:
            windows = oracle.footprint_windows(
                case.shape[2:], case.window, arguments["ceil_mode"], footprint, padding_mode
            )
        except oracle.Refused:
            continue
        dtype, output_dtype = one_of(rng, ALL_DTYPES), one_of(rng, [None] * 4 + RESULT_DTYPES)
        options = one_of(rng, DIVISORS) | one_of(rng, [{}, {}, {"nodata": 0}, {"nodata": 1, "min_count": 2}])
        x = exactly_summed_values(rng, case.shape, dtype)
        x[rng.random(x.shape) < 0.3] = options.get("nodata", 0)
        cells = int(oracle.disc(case.kernel).sum()) if footprint else math.prod(case.kernel)
        default = oracle.mean_dtype(dtype, cells, options.get("divisor_override"), options.get("nodata"))
        want = oracle.rounded_means(x, windows, default if output_dtype is None else output_dtype, **options)
        arguments |= options | {"output_dtype": output_dtype}
        for (got,) in results_of(backend, problems.avg_pool, {"input": laid_out(x, one_of(rng, LAYOUTS))}, **arguments):
            assert_means(got, want, x)
        assert_correct(f"avgpool{case.rank}d", {"output": want}, input=x, **arguments)


@kinds_of_backend
def test_a_convolution_is_rounded_once(backend):
    for rng in generators(backend, 2):
        padding_mode = one_of(rng, ["zeros", *PADDING_MODES[1:]])
        case = small_case(rng, "convolution", padding_mode)
        dtype, output_dtype = one_of(rng, CONVOLVED_DTYPES), one_of(rng, RESULT_DTYPES)
        x, filters = exactly_summed_values(rng, case.shape, dtype), case.shape[1] * one_of(rng, [1, 1, 2])
        parameter_dtype = dtype if dtype in FLOAT_DTYPES else np.float32
        weight, bias = (
            (rng.integers(-2, 3, shape) / 2).astype(parameter_dtype) for shape in ((filters, 1, *case.kernel), filters)
        )
        want = oracle.rounded_conv(x, weight, bias, case.window, padding_mode, output_dtype)
        tensors = {"input": laid_out(x, one_of(rng, LAYOUTS)), "weight": weight, "bias": bias}
        arguments = case.arguments | {"padding_mode": padding_mode, "output_dtype": output_dtype}
        for (got,) in results_of(backend, problems.depthwise_conv, tensors, **arguments):
            assert_equal(got, want)
        assert_correct(f"depthwise_conv{case.rank}d", {"output": want}, **tensors, **arguments)


@pytest.mark.parametrize(
    ("cells", "options", "wanted"),
    [
        (np.ones(400, np.uint8), {"divisor_override": 1}, np.uint32(400)),
        (np.uint8([0, 1, 1, 0, 0]), {"output_dtype": "float32"}, np.float32(0.4)),
        (np.array([0, 1, 1, 0, 0], bool), {}, np.float32(0.4)),
        (np.int64([2**63 - 1, 3, -(2**63)]), {}, np.float64(2 / 3)),
        (np.uint64([2**64 - 1, 2**64 - 4]), {"output_dtype": "uint64"}, np.uint64(2**64 - 2)),
        # Each of these lies just past a tie, on which a first rounding to a wider float would put it.
        (np.int64([2**62 + 2**38, 2**62 + 2**38 + 1]), {"output_dtype": "float32"}, np.float32(2**62 + 2**39)),
        (np.int32([2049 * 2**19, 1]), {"output_dtype": "float16", "divisor_override": 2**19}, np.float16(2050)),
        (np.float64([1 + 2**-8 + 2**-40]), {"output_dtype": "bfloat16"}, ml_dtypes.bfloat16(1 + 2**-7)),
        (np.float32([1e30, 1e30]), {"output_dtype": "int64"}, np.int64(2**63 - 1)),
        (np.float32([np.nan, 1]), {"output_dtype": "int16"}, np.int16(0)),
        (np.float32([2**24, 1]), {"output_dtype": "float64"}, np.float64(2**23 + 0.5)),
    ],
)
@pytest.mark.parametrize("backend", ["numpy", "llvm-general", "emulated-cuda-general"], indirect=True)
def test_worked_examples(backend, cells, options, wanted):
    (got,) = run(backend, problems.avg_pool, 1, {"input": cells}, (), kernel_size=len(cells), **options)
    assert_equal(got, np.array([wanted]))


@kinds_of_backend
def test_a_wide_result_of_a_convolution_has_all_its_digits(backend):
    tensors = {"input": np.full(301, 65535, np.uint16), "weight": np.ones((1, 1, 301), np.float32)}
    (got,) = run(backend, problems.depthwise_conv, 1, tensors, (), output_dtype="int32")
    assert got.tolist() == [301 * 65535]


def test_a_sum_has_the_narrowest_type_that_holds_it():
    for dtype, cells, divisor in itertools.product(INTEGER_DTYPES, (1, 2, 257, 258, 70000), (1, -1, 2, 300, -(2**50))):
        problem = problems.avg_pool(1, TensorSpec([cells], dtype), cells, divisor_override=divisor)
        assert problem.outputs["output"].dtype == oracle.mean_dtype(dtype, cells, divisor)


@pytest.mark.parametrize(
    ("dtype", "options"),
    [
        ("uint8", {"output_dtype": "float32"}),
        ("uint16", {"output_dtype": "float32", "nodata": 0, "holes": "keep"}),
        ("bool", {}),
        ("uint16", {"divisor_override": 1}),
        ("int64", {}),
    ],
)
def test_common_conversions_are_compiled(dtype, options):
    problem = problems.avg_pool(2, TensorSpec((1024, 1024), dtype), 5, 1, "same", **options)
    assert len(prepare(problem, CpuBackend()).variants) == 1 + ("holes" in options)


@pytest.mark.parametrize("name", ["float32", "FLOAT32", np.float32, np.dtype("float32"), "torch.float32"])
def test_a_type_is_named_in_any_usual_way(name):
    assert ops.adaptive_avg_pool1d(np.uint8([1, 2]), 1, output_dtype=name).tolist() == [1.5]


@pytest.mark.parametrize(
    ("dtype", "options", "field", "words"),
    [
        ("uint8", {"output_dtype": "bool"}, "output_dtype", "no float or integer type"),
        ("uint8", {"output_dtype": [1]}, "output_dtype", "no float or integer type"),
        ("int16", {"output_dtype": "uint8", "nodata": -9999}, "nodata", "uint8 cannot hold"),
        ("int16", {"output_dtype": "float16", "nodata": -9999}, "nodata", "float16 cannot hold"),
        ("float32", {"output_dtype": "int32", "nodata": np.nan}, "nodata", "int32 cannot hold"),
        ("int64", {"nodata": 2**63 - 1}, "nodata", "float64 cannot hold"),
    ],
)
def test_refusals(dtype, options, field, words):
    with pytest.raises(ArgumentError, match=words) as refusal:
        ops.avg_pool1d(np.zeros(4, dtype), 2, **options)
    assert refusal.value.field == field


@pytest.mark.parametrize(
    ("x", "options", "right", "wrong"),
    [
        (np.uint8([0, 1, 1]), {"output_dtype": "float32"}, np.float32(2 / 3), np.float32(0.6667)),
        (np.uint8([200, 200, 200]), {"divisor_override": 1}, np.uint16(600), np.uint16(255)),
        (np.float32([1, 2, 2]), {"output_dtype": "int8"}, np.int8(2), np.int8(1)),
        (np.float32([-1, 1, 0.5]), {"output_dtype": "int8", "nodata": 0}, np.int8(1), np.int8(0)),
        (
            np.int64([2**60, 2**60 + 1, 2**60 + 1]),
            {"nodata": 2**60, "divisor_override": 1},
            np.float64(2**61),
            np.float64(2**60),
        ),
    ],
)
def test_assert_correct_tells_right_from_wrong(x, options, right, wrong):
    assert_correct("avgpool1d", {"output": np.array([right])}, input=x, kernel_size=3, **options)
    with pytest.raises(AssertionError, match="1 of 1 elements are wrong"):
        assert_correct("avgpool1d", {"output": np.array([wrong])}, input=x, kernel_size=3, **options)
