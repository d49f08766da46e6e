"""These tests check Gaussians. The oracle checks the reference, and that checks the CPU on larger inputs."""

import math
import threading

import numpy as np
import pytest

import opserve_kernels as ok
from harness import oracle
from opserve_core.arrays.dtypes import FLOAT_DTYPES
from opserve_core.geometry.padding_modes import MODE_NAMES
from opserve_kernels import ArgumentError, Plan, TensorSpec
from opserve_kernels.cpu.backend import CpuBackend
from opserve_kernels.lowering.axes import prepare
from opserve_kernels.runtime import threads
from opserve_kernels.runtime.stopping import StopFlag, Stopped
from opserve_kernels.testing import assert_correct, hard_inputs
from tests import problems
from tests.compare import assert_identical, assert_sums_close
from tests.effort import is_quick
from tests.kernels.backends import backend_named, run, with_dtypes
from tests.kernels.cuda.emulator import EmulatedGpu
from tests.kernels.strategies import LAYOUTS, laid_out, ordinary_values
from tests.kernels.test_windows import one_of

NAMES = ["numpy", "llvm", "emulated-cuda-general", pytest.param("gpu", marks=pytest.mark.gpu)]


def gaussian_on(name, x, output_layout=None, **arguments):
    return run(backend_named(name), problems.gaussian, x.ndim - 2, {"input": x}, [output_layout], **arguments)[0]


def assert_is_rounded_from(got, exact, x, nodata=None):
    """Check a result against the float64 answer, whose holes are NaN."""
    is_hole = np.isnan(exact)
    if nodata is not None:
        np.testing.assert_array_equal(oracle.holes_of(got, nodata), is_hole)
    magnitude = np.nanmax(np.abs(x.astype(float)), initial=0)
    if got.dtype in FLOAT_DTYPES:
        assert_sums_close(got[~is_hole], exact[~is_hole], magnitude)
    else:
        has_moved = False if nodata is None else np.abs(exact - nodata) < 0.501
        assert (np.abs(got - exact) <= 0.5 + 1e-6 * magnitude + has_moved)[~is_hole].all()


@pytest.mark.parametrize(("name", "dtype"), with_dtypes(NAMES), ids=str)
def test_drawn_calls_equal_the_oracle(name, dtype):
    rng = np.random.default_rng(list(f"{name} {dtype}".encode()))
    for _ in range((6 if name == "numpy" else 1) * (1 if is_quick() else 8)):
        rank = one_of(rng, [1, 2, 2, 3])
        x = ordinary_values(rng, (1, one_of(rng, [1, 2]), *rng.integers(1, [12, 7, 4][rank - 1], rank)), dtype)
        sigmas = [one_of(rng, [0.7, 0.7, 0, 0.2, 1.1, [9, 2, 0.5][rank - 1]]) for _ in range(rank)]
        truncate, mode = one_of(rng, [4, 2.5][rank == 3 :]), one_of(rng, MODE_NAMES)
        nodata = one_of(rng, [None, None, math.nan, -2] if dtype in FLOAT_DTYPES else [None, 0])
        arguments = {"sigma": sigmas, "truncate": truncate, "padding_mode": mode, "nodata": nodata}
        if nodata is not None:
            x[rng.random(x.shape) < one_of(rng, [0.2, 0.9])] = nodata
            arguments["holes"] = one_of(rng, ["fill", "keep"])
        exact = oracle.gaussian(x, sigmas, truncate, mode, nodata)
        if arguments.get("holes") == "keep":
            exact = oracle.with_holes_kept(x, exact, nodata, math.nan)
        got = gaussian_on(name, laid_out(x, one_of(rng, LAYOUTS)), **arguments)
        assert got.dtype == ("float32" if dtype.kind == "b" else dtype)
        assert_is_rounded_from(got, exact, x, nodata)


SHAPES = [
    (1, 1, 9000),
    (2, 70, 40),
    (1, 1, 70, 130),
    (1, 1, 3, 4500),
    (2, 3, 41, 67),
    (1, 4, 300, 5),
    (1, 80, 9, 7),
    (1, 1, 11, 13, 70),
    (2, 3, 6, 7, 23),
    (1, 66, 4, 5, 3),
]


@pytest.mark.parametrize("shape", SHAPES, ids=str)
def test_the_cpu_equals_the_reference_in_any_layout_on_any_threads(shape, monkeypatch):
    rng = np.random.default_rng(shape)
    monkeypatch.setattr(threads, "LEAST_COST_A_THREAD", 1)
    for layout in LAYOUTS:
        x = laid_out(ordinary_values(rng, shape, one_of(rng, ["float32", "uint8"])), layout)
        sigmas = [one_of(rng, [1, 1, 0, 0.3, 2.5, 6]) for _ in shape[2:]]
        arguments = {"sigma": sigmas, "padding_mode": one_of(rng, MODE_NAMES)}
        exact, output_layout = gaussian_on("numpy", x, output_dtype="float64", **arguments), one_of(rng, [None, layout])
        results = []
        for count in (1, 3):
            monkeypatch.setattr(threads, "_threads", count)
            results.append(gaussian_on("llvm", x, output_layout, **arguments))
        assert_is_rounded_from(results[0], exact, x)
        assert_identical(*results)


@pytest.mark.parametrize("name", NAMES)
def test_results_are_rounded_once_to_their_own_type(name):
    x = np.random.default_rng(0).integers(0, 256, (1, 1, 6, 7), np.uint8)
    exact = oracle.gaussian(x, [0.8, 0.8])
    assert_is_rounded_from(gaussian_on(name, x, sigma=0.8, output_dtype="float64"), exact, x)
    np.testing.assert_array_equal(gaussian_on(name, x, sigma=0.8), np.rint(exact))
    np.testing.assert_array_equal(gaussian_on(name, x, sigma=0.8, output_dtype="int8"), np.rint(exact).clip(0, 127))


@pytest.mark.parametrize("name", NAMES)
def test_extreme_cells_reach_only_their_own_windows(name):
    x = np.ones((1, 1, 12, 30), np.float32)
    x[..., :10], x[..., 3, 20], x[..., 9, 27] = -3.3e38, np.nan, np.inf
    assert_sums_close(
        gaussian_on(name, x, sigma=0.5), oracle.gaussian(x, [0.5] * 2), oracle.gaussian(abs(x), [0.5] * 2)
    )


@pytest.mark.parametrize("name", NAMES)
def test_a_far_cell_fills_a_hole_though_float32_cannot_hold_its_weight(name):
    x = np.full((1, 1, 20), np.nan, np.float32)
    x[..., 0] = 5
    got = gaussian_on(name, x, sigma=1, truncate=18, nodata=np.nan)
    assert_identical(got.ravel(), np.float32([5] * 19 + [np.nan]))


def test_a_sigma_of_0_changes_no_digit():
    x = np.int64([[2**62 + 1, -(2**63)], [3, 2**63 - 1]])
    assert_identical(ok.gaussian2d(x, 0), x)


def test_an_empty_batch_gives_an_empty_result():
    assert ok.gaussian2d(np.ones((0, 1, 4, 4), "uint8"), 1, nodata=0).shape == (0, 1, 4, 4)


def test_every_sigma_and_padding_mode_shares_a_kernel():
    x, backend = TensorSpec((300, 400, 3), "uint8"), CpuBackend()
    calls = [(sigma, mode) for sigma in (0.3, 1, 2.7, 10, 500, [0, 2]) for mode in MODE_NAMES]
    rules = [problems.gaussian(2, x, sigma, padding_mode=mode, data_format="HWC") for sigma, mode in calls]
    assert len({variant for problem in rules for variant in prepare(problem, backend).variants}) == 1


@pytest.mark.parametrize("backend", [CpuBackend, lambda: EmulatedGpu().backend()], ids=["cpu", "gpu-schedule"])
def test_the_cost_grows_with_sigma_until_the_filter_covers_the_input(backend):
    x = TensorSpec((2000, 2000))
    small, large, covering, huge = (prepare(problems.gaussian(2, x, s), backend()) for s in (10, 100, 500, 25_000))
    assert 8 * small.cost < large.cost < 14 * small.cost
    assert covering.cost <= huge.cost < 1.1 * covering.cost
    assert huge.scratch_bytes == covering.scratch_bytes < 4 * x.nbytes


def test_a_raised_flag_ends_the_call():
    backend, x = CpuBackend(), np.broadcast_to(np.ones((), "uint8"), (20_000_000,))
    plan, flag = Plan(problems.gaussian(1, TensorSpec.of(x), 25_000), backend), StopFlag()
    for variant in backend.prepare(problems.gaussian(1, TensorSpec.of(x), 25_000)).variants:
        backend.kernels.get(variant)
    threading.Timer(0.1, flag.stop).start()
    with flag.watched(), pytest.raises(Stopped):
        plan(x)


@pytest.mark.parametrize(
    ("arguments", "field", "cause"),
    [
        ({"sigma": -1}, "sigma", "out of range"),
        ({"sigma": math.nan}, "sigma", "out of range"),
        ({"sigma": math.inf}, "sigma", "out of range"),
        ({"sigma": "2"}, "sigma", "takes a number"),
        ({"sigma": None}, "sigma", "takes a number"),
        ({"sigma": [1, 2, 3]}, "sigma", "has 3 entries"),
        ({"sigma": 1e6}, "sigma", "radius of 4000000 cells, and the most is 100000"),
        ({"truncate": -1}, "truncate", "out of range"),
        ({"padding_mode": "nearest"}, "padding_mode", "here that is called replicate"),
        ({"holes": "keep"}, "holes", "needs nodata"),
        ({"nodata": 0.5, "output_dtype": "uint8"}, "nodata", "cannot hold"),
        ({"input": np.ones((32, 32, 3))}, "data_format", "two ways"),
        ({"input": np.ones((4, 4), complex)}, "input", "complex"),
    ],
)
def test_a_refusal_names_its_cause(arguments, field, cause):
    with pytest.raises(ArgumentError, match=cause) as refusal:
        ok.gaussian2d(**{"input": np.ones((4, 4)), "sigma": 1} | arguments)
    assert refusal.value.field == field


@pytest.mark.parametrize("dtype", ["float32", "uint8", "int64"])
@pytest.mark.parametrize("fields", [{}, {"nodata": 0}, {"nodata": 1, "holes": "keep"}], ids=str)
def test_its_own_results_are_verified(dtype, fields):
    for x in hard_inputs("gaussian2d", (6, 9), dtype, sigma=0.6, **fields).values():
        assert_correct("gaussian2d", {"output": ok.gaussian2d(x, 0.6, **fields)}, input=x, sigma=0.6, **fields)


def test_other_libraries_habits_are_caught_and_explained():
    x = np.random.default_rng(0).integers(0, 256, (9, 9), np.uint8)
    rounded_twice = ok.gaussian2d(ok.gaussian2d(x, [1, 0]), [0, 1])
    for input, mine, words in [
        (x, rounded_twice, "width, to a radius of 4: 0.398943, 0.241971, .*\n.*rounded once"),
        (x, ok.gaussian2d(x, 1, padding_mode="reflect"), 'SciPy calls "mirror"'),
        (x / 1, ok.gaussian2d(x / 1, 1, truncate=3), "here that is truncate=3"),
    ]:
        with pytest.raises(AssertionError, match=words):
            assert_correct("gaussian2d", {"output": mine}, input=input, sigma=1)
