"""The stencil takes only wide pictures at stride 1, which few of the other files' drawn cases are."""

import dataclasses

import numpy as np
import pytest

from opserve_core.arrays.dtypes import ALL_DTYPES
from opserve_kernels import TensorSpec
from opserve_kernels.cpu.algorithms import states
from opserve_kernels.cpu.algorithms.stencil import schedule
from opserve_kernels.cpu.jit.machine import machine
from opserve_kernels.reference.backend import NumpyBackend
from opserve_kernels.runtime import threads
from opserve_kernels.runtime.stopping import StopFlag, Stopped
from tests import problems
from tests.compare import assert_identical
from tests.kernels.backends import solve
from tests.kernels.fenced import FencedCpuBackend
from tests.kernels.strategies import awkward_values
from tests.kernels.test_windows import PADDING_MODES, one_of

RULES = {"max": problems.max_pool, "min": problems.min_pool, "median": problems.median_pool}
DTYPES = [dtype for dtype in ALL_DTYPES if dtype != np.float16 or machine().converts_float16]


@pytest.fixture(autouse=True)
def small_units(monkeypatch):
    monkeypatch.setattr(schedule, "MOST_BAND_ROWS", 7)
    monkeypatch.setattr(schedule, "HANDED_ON_BYTES", 1024)
    monkeypatch.setattr(threads, "LEAST_COST_A_THREAD", 1)
    monkeypatch.setattr(threads, "_threads", 3)


def assert_as_reference(backend, rule, x, **arguments):
    problem = rule(2, TensorSpec.of(x), stride=1, **arguments)
    assert schedule.stencil(problem, specialise=True)
    (got,), (wanted,) = (solve(each, problem, {"input": x}) for each in (backend, NumpyBackend()))
    assert_identical(got, wanted)


def stencils():
    return FencedCpuBackend(least_taps=0, algorithm="stencil")


@pytest.mark.parametrize("seed", range(16))
def test_drawn_windows_match_the_reference(monkeypatch, seed):
    rng, name, backend = np.random.default_rng(seed), list(RULES)[seed % 3], stencils()
    if seed % 4 == 3:  # LLVM splits vectors that are wider than the processor's.
        wider = dataclasses.replace(machine(), vector_bytes=64)
        monkeypatch.setattr(schedule, "machine", lambda: wider)
        monkeypatch.setattr(states, "machine", lambda: wider)
    dtype, channels = one_of(rng, DTYPES + [np.dtype("float32")] * 4), one_of(rng, [1, 1, 2, 3, 4])
    kernel = [int(length) for length in rng.integers(2, 4 if name == "median" else 12, 2)]
    mode = one_of(rng, [None, *PADDING_MODES])
    footprint = None if rng.random() < 0.5 else rng.random(kernel) < one_of(rng, [0.2, 0.7])
    padding = [[one_of(rng, [0, length // 2, length - 1]) for _ in range(2)] for length in kernel]
    if footprint is not None:  # Every window holds a cell.
        footprint[kernel[0] // 2, kernel[1] // 2] = True
        padding = padding if mode else [[length // 2, (length - 1) // 2] for length in kernel]
    arguments = {"kernel_size": kernel, "padding": padding, "padding_mode": mode, "footprint": footprint}
    for rows in (max(1, kernel[0] - sum(padding[0])), 23):
        shape = (2, rows, int(rng.integers(210, 280)), channels)
        for values in (awkward_values(rng, shape, dtype), rng.integers(1, 120, shape).astype(dtype)):
            x = values[:, :: one_of(rng, [1, -1])].transpose(0, 3, 1, 2)
            assert_as_reference(backend, RULES[name], x, **arguments)


@pytest.mark.parametrize(("padding", "mode"), [(0, None), (1, None), (1, "replicate")])
@pytest.mark.parametrize(("name", "odd"), [("max", np.nan), ("median", np.nan), ("median", -0.0), ("min", -0.0)])
def test_one_odd_cell_is_noticed_in_any_column_and_row(name, odd, padding, mode):
    rows, columns = 10, 70
    x = np.zeros((rows * columns, 1, rows, columns), np.float32)
    x[..., ::2, ::2], x[..., 1::2, 1::2] = -1 + 2 * (name == "min"), 1
    x.reshape(rows * columns, -1)[np.diag_indices(rows * columns)] = odd
    assert_as_reference(stencils(), RULES[name], x, kernel_size=3, padding=padding, padding_mode=mode)


def test_a_raised_flag_stops_it_before_it_writes():
    x, flag = np.ones((1, 1, 40, 300), np.uint8), StopFlag()
    program, out = stencils().prepare(problems.max_pool(2, TensorSpec.of(x), 3, 1, 1)), np.zeros_like(x)
    assert program.variants[0].writer is schedule.write_stencil_kernel
    flag.stop()
    with flag.watched(), pytest.raises(Stopped):
        program.run({"input": x, "output": out})
    assert not out.any()
