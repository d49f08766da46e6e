"""These tests check standard deviations against the oracle's exact fractions, on every back end and algorithm."""

import math

import numpy as np
import pytest

import opserve_kernels as ok
from harness import oracle
from opserve_kernels import ArgumentError, TensorSpec
from opserve_kernels.cpu.backend import CpuBackend
from opserve_kernels.cpu.choose import offers
from opserve_kernels.runtime.stopping import StopFlag, Stopped
from opserve_kernels.testing import assert_correct, hard_inputs
from tests import problems
from tests.compare import assert_identical, assert_sums_close
from tests.effort import is_quick
from tests.kernels.backends import backend_named, each_result, run, with_dtypes
from tests.kernels.fenced import FencedCpuBackend
from tests.kernels.strategies import LAYOUTS, laid_out
from tests.kernels.test_windows import (
    FOOTPRINTS,
    MISSING,
    PADDING_MODES,
    arguments_of,
    drawn_case,
    drawn_missing,
    inputs,
    one_of,
)

COMPILED = ["llvm", "emulated-cuda", pytest.param("gpu", marks=pytest.mark.gpu)]
SCANS = FencedCpuBackend(least_taps=0, algorithm="scans")


def results_on(name, x, **arguments):
    """Yield the result of each algorithm that applies."""
    backend, call = backend_named(name), (problems.std_pool, x.ndim - 2, {"input": x}, [None])
    for (result,) in (
        [run(backend, *call, **arguments)] if name == "numpy" else each_result(backend, *call, **arguments)
    ):
        yield result


def check_a_drawn_call(name, rng, dtype):
    """Return whether the drawn call was valid, and so was checked."""
    footprint, mode = (one_of(rng, [None, one_of(rng, options)]) for options in (FOOTPRINTS, PADDING_MODES))
    rank = one_of(rng, [1, 2, 2, 3])
    kernel = [one_of(rng, [1, 3, 3, 5] if footprint == "disc" else [1, 2, 3, 4][: 6 - rank]) for _ in range(rank)]
    outs = [*rng.integers(1, 6 - rank, rank - 1).tolist(), one_of(rng, [1, 5, 19])]
    case = drawn_case(rng, "deviation", (1, one_of(rng, [1, 1, 3])), outs, kernel, mode)
    arguments, ddof = arguments_of(rng, "deviation", case, footprint, mode), one_of(rng, [0, 0, 1, 2])
    missing = drawn_missing(rng, one_of(rng, [None, *MISSING]), dtype, math.prod(kernel))
    try:
        problems.std_pool(rank, TensorSpec(case.shape, dtype), **arguments)
    except ArgumentError:
        return False
    windows = oracle.footprint_windows(
        case.shape[2:], case.window, arguments["ceil_mode"], arguments["footprint"], mode
    )
    layout = one_of(rng, ["row_major", "row_major", *LAYOUTS])
    for x in inputs(rng, case.shape, dtype, **missing):
        exact = oracle.deviations(x, windows, ddof, **missing)
        for got in results_on(name, laid_out(x, layout), **arguments, **missing, ddof=ddof):
            assert got.dtype == oracle.deviation_dtype(dtype)
            assert_sums_close(got, exact, exact)
    return True


@pytest.mark.parametrize(("name", "dtype"), with_dtypes(["numpy", *COMPILED]), ids=str)
def test_drawn_calls_equal_the_oracle(name, dtype):
    rng = np.random.default_rng(list(f"{name} {dtype}".encode()))
    calls = (6 if name == "numpy" else 1) * (1 if is_quick() else 8)
    while calls:
        calls -= check_a_drawn_call(name, rng, dtype)


@pytest.mark.parametrize(
    ("name", "dtype", "shape", "kernel"),
    [
        ("llvm", "uint8", (20, 70), 13),
        ("llvm", "uint8", (203, 210), 201),
        ("llvm", "int16", (50, 60), 45),
        ("llvm", "float64", (900,), 301),
        ("llvm", "float32", (12, 9, 20), 7),
        ("emulated-cuda", "int16", (50, 60), 45),
        ("emulated-cuda", "float32", (12, 9, 20), 7),
    ],
)
def test_large_windows_of_extreme_cells_equal_numpy(name, dtype, shape, kernel):
    rng, rank = np.random.default_rng(0), len(shape)
    low, high = (1e6, 1e6 + 1) if "float" in dtype else (np.iinfo(dtype).min, np.iinfo(dtype).max)
    for cells in (rng.choice([low, high], shape), high - (rng.random(shape) < 0.01)):
        x = cells.astype(dtype)
        windows = np.lib.stride_tricks.sliding_window_view(x.astype(float) - high, [kernel] * rank)[
            ..., ::3, *[slice(None)] * rank
        ]
        exact = windows.std(tuple(range(-rank, 0)))
        for got in results_on(name, x[None, None], kernel_size=kernel, stride=1):
            assert_sums_close(got[0, 0, ..., ::3], exact, 8 * exact)


@pytest.mark.parametrize(
    ("shape", "kernel"),
    [
        ((1, 1, 5000), [37]),
        ((2, 3, 700), [5]),
        ((1, 2, 3), [4]),
        ((1, 20, 90), [9]),
        ((1, 1, 70, 400), [5, 3]),
        ((1, 3, 30, 130), [3, 8]),
        ((2, 1, 3, 2), [2, 2]),
        ((1, 1, 61, 270), [7, 1]),
        ((1, 1, 2, 9, 50), [1, 4, 3]),
    ],
    ids=str,
)
def test_scans_equal_the_reference_across_units_and_at_edges(shape, kernel):
    rng, backend = np.random.default_rng(shape), SCANS
    for fields in ({}, {"padding_mode": "reflect"}, {"nodata": np.nan, "ddof": 1}):
        x = 1000 + rng.standard_normal(shape, np.float32)
        x[rng.random(shape) < (0.3 if "nodata" in fields else 0.001)] = np.nan
        x = laid_out(x, "channels_last" if shape[1] > 2 else one_of(rng, ["row_major", "crop"]))
        padding = [one_of(rng, [(side - 1, 0), (0, side - 1), (side // 2,) * 2]) for side in kernel]
        arguments = {"kernel_size": kernel, "stride": 1, "padding": padding, **fields}
        assert "scans" in offers(problems.std_pool(len(kernel), TensorSpec.of(x), **arguments), specialise=True)
        (exact,) = results_on("numpy", x, **arguments, output_dtype="float64")
        (got,) = run(backend, problems.std_pool, len(kernel), {"input": x}, [None], **arguments)
        assert_sums_close(got, exact, 0)


@pytest.mark.parametrize(
    ("cells", "dtype", "arguments", "want"),
    [
        ([4000.25, 4000.5, 4000.75], "float32", {}, np.float32(0.20412415)),
        ([0, 255, 255, 0], "uint8", {}, np.float32(127.5)),
        ([0, 255, 255, 0], "uint8", {"output_dtype": "uint8"}, np.uint8(128)),
        ([0, 253, 253, 0], "uint8", {"output_dtype": "int8"}, np.int8(126)),
        ([2**62, 2**62 + 2], "int64", {}, np.float64(1)),
        ([-(2**63), 2**63 - 1], "int64", {}, np.float64(2**63)),
        ([-3e38, 3e38], "float32", {}, np.float32(3e38)),
        ([1, 3], "float64", {"ddof": 2}, np.float64("nan")),
        ([np.inf], "float32", {}, np.float32("nan")),
        ([7, 7, 0], "uint16", {"nodata": 0}, np.float32(0)),
        ([7, 0, 0], "uint16", {"nodata": 0, "ddof": 1}, np.float32("nan")),
        ([7, 7, 0], "uint16", {"nodata": 0, "output_dtype": "uint8"}, np.uint8(1)),
        ([7, 9, 9], "uint16", {"nodata": 9, "ddof": 1, "output_dtype": "uint8"}, np.uint8(9)),
    ],
)
def test_known_results(cells, dtype, arguments, want):
    for name in ("numpy", "llvm-general"):
        x = np.array([[cells]], dtype)
        (got,) = run(
            backend_named(name), problems.std_pool, 1, {"input": x}, [None], kernel_size=len(cells), **arguments
        )
        assert_identical(got.ravel(), np.array([want]))


@pytest.mark.parametrize("name", COMPILED)
@pytest.mark.parametrize(("dtype", "nodata"), [("float32", None), ("float64", None), ("float64", np.nan)])
def test_a_spike_or_a_nan_changes_only_its_own_windows(name, dtype, nodata):
    x = np.full((1, 1, 40, 70), 4000.1, dtype)
    x[..., 20:, :] += np.random.default_rng(0).random((20, 70), dtype)
    changed, is_near = x.copy(), np.zeros(x.shape, bool)
    for row, column, value in [(8, 9, 1e30), (30, 20, np.nan), (25, 50, -np.inf)]:
        changed[..., row, column], is_near[..., row - 6 : row + 7, column - 6 : column + 7] = value, True
    window = {"kernel_size": 13, "stride": 1, "padding": "same", "nodata": nodata}
    for before, after in zip(results_on(name, x, **window), results_on(name, changed, **window), strict=True):
        assert not before[..., :14, :].any()
        np.testing.assert_array_equal(before != after, is_near)


def test_a_raised_flag_ends_a_rolling_deviation():
    x = np.broadcast_to(np.ones((), "float32"), (50, 100_000))
    problem, flag = problems.std_pool(1, TensorSpec.of(x), 1000, 1), StopFlag()
    (variant,) = (program := CpuBackend(algorithm="scans").prepare(problem)).variants
    output = np.ones(problem.outputs["output"].shape, "float32")
    flag.stop()
    with flag.watched(), pytest.raises(Stopped):
        program.run({"input": x, "output": output})
    assert "scans" in repr(variant) and output.all()


def test_kept_holes_are_nan():
    got = ok.std_pool1d(np.uint8([5, 7, 0, 0]), 3, 1, "same", nodata=0, holes="keep")
    assert_identical(got, np.float32([1, 1, np.nan, np.nan]))


def test_every_ddof_shares_a_kernel():
    x = TensorSpec((256, 256), "uint8")
    assert len({tuple(CpuBackend().prepare(problems.std_pool(2, x, 5, 1, ddof=n)).variants) for n in range(4)}) == 1


@pytest.mark.parametrize("ddof", [-1, 0.5, "1", True, 2**40])
def test_a_bad_ddof_is_refused(ddof):
    with pytest.raises(ArgumentError, match="stdpool1d: ddof") as refusal:
        ok.std_pool1d(np.ones(4), 2, ddof=ddof)
    assert refusal.value.field == "ddof"


@pytest.mark.parametrize("dtype", ["float32", "float64", "uint8", "int64"])
@pytest.mark.parametrize("fields", [{}, {"nodata": 0, "ddof": 1}, {"nodata": 0, "output_dtype": "uint8"}], ids=str)
def test_its_own_results_are_verified(dtype, fields):
    call = {"kernel_size": 3, "stride": 1, "padding": "same", **fields}
    for x in hard_inputs("stdpool2d", (6, 9), dtype, **call).values():
        assert_correct("stdpool2d", {"output": ok.std_pool2d(x, **call)}, input=x, **call)


def test_cancellation_and_another_ddof_are_caught_and_explained():
    x = np.float32([4000.25, 4000.5, 4000.75])
    for mine, words in [
        (np.sqrt(abs((x * x).mean() - x.mean() ** 2)), "with a mean of 4000.5. It is the root"),
        (x.std(ddof=1), "here that is ddof=1"),
    ]:
        with pytest.raises(AssertionError, match=words):
            assert_correct("stdpool1d", {"output": np.float32([mine])}, input=x, kernel_size=3)
