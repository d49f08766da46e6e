"""Every CPU algorithm that sorts gives NumPy's quantiles and the reference's modes, in every order of cells."""

import numpy as np
import pytest
from numpy.lib.stride_tricks import sliding_window_view

from opserve_core.operators import OPERATORS
from opserve_kernels import TensorSpec
from opserve_kernels.cpu.algorithms.staged import network, ranks, selection
from opserve_kernels.cpu.algorithms.staged.sorting import comparisons_for
from opserve_kernels.cpu.backend import CpuBackend
from opserve_kernels.cpu.statistics import quantile
from tests import problems
from tests.compare import assert_identical
from tests.kernels.backends import backend_named, each_result, run
from tests.kernels.test_algorithms import assert_all_identical
from tests.kernels.test_windows import inputs

# For some counts, `q * (n - 1)` falls just short of a whole number in float64, as 0.29 * 100 and 0.58 * 50 do.
QUANTILES = [0, 0.1, 0.29, 1 / 3, 0.58, 0.7, np.nextafter(0.5, 0), np.nextafter(1, 0), 1]


def quantile_pool(rank, input, **arguments):
    return OPERATORS[f"quantilepool{rank}d"].problem(input=input, **arguments)


@pytest.fixture
def llvm():
    return backend_named("llvm")


@pytest.fixture
def as_if_large(monkeypatch):
    """Give small calls the code that only large ones need."""
    monkeypatch.setattr(selection, "LEAST_TAPS", 1)
    monkeypatch.setattr(ranks, "MOST_CACHED_CELLS", 0)
    monkeypatch.setattr(network, "MOST_UNPOLLED_ELEMENTS", 0)
    monkeypatch.setattr(network, "MOST_UNROLLED_VECTORS", 0)
    monkeypatch.setattr(quantile, "_MOST_SEARCH_FACTOR", 0.001)
    monkeypatch.setattr(network, "MOST_UNROLLED_TAPS", 3)
    monkeypatch.setattr(network, "MOST_UNROLLED_KEYS", 10)
    monkeypatch.setattr(ranks, "FIRST_CREDIT", 0)
    monkeypatch.setattr(ranks, "SEARCH_FACTOR", 0)


def test_the_rank_is_numpys_for_every_count(llvm, monkeypatch):
    monkeypatch.setattr(selection, "LEAST_TAPS", 1)
    x = np.random.default_rng(0).permutation(256).astype(np.uint8)
    windows = [x[max(0, end - 101) : end] for end in range(1, x.size + 1)]
    for q in QUANTILES:
        wanted = np.array([np.quantile(window, q, method="lower") for window in windows])
        arguments = {"kernel_size": 101, "stride": 1, "padding": [[100, 0]], "q": q}
        results = list(each_result(llvm, quantile_pool, 1, {"input": x[None, None]}, (), **arguments))
        assert len(results) == 4
        for (got,) in results:
            assert_identical(got[0, 0], wanted)


CALLS = [
    ("float32", (1, 1, 21, 70), {"kernel_size": 3, "stride": 1, "padding": 1}),
    ("uint8", (1, 3, 19, 150), {"kernel_size": (3, 4), "stride": (1, 3), "padding": 1, "ceil_mode": True}),
    ("int16", (2, 1, 30, 90), {"kernel_size": 5, "stride": 2, "footprint": "disc", "nodata": 0, "min_count": 4}),
    ("float16", (1, 1, 9, 67), {"kernel_size": 2, "stride": 1, "dilation": 2, "padding": 3, "padding_mode": "reflect"}),
    ("float64", (1, 2, 5, 6, 40), {"kernel_size": 2, "nodata": np.nan}),
    ("uint64", (1, 1, 3000), {"kernel_size": 200, "stride": 3, "padding": 100, "padding_mode": "zeros", "nodata": 1}),
    ("bool", (1, 1, 12, 90), {"kernel_size": (2, 5)}),
]


@pytest.mark.parametrize(("dtype", "shape", "arguments"), CALLS, ids=[call[0] for call in CALLS])
def test_quantiles_of_every_kind_of_window(llvm, as_if_large, dtype, shape, arguments):
    for x, q in zip(inputs(np.random.default_rng(0), shape, np.dtype(dtype), **arguments), [0.8, 0.3, 1], strict=True):
        x = np.moveaxis(np.moveaxis(x, 1, -1).copy(), -1, 1)  # The channels come last in memory.
        assert_all_identical(llvm, quantile_pool, x, **arguments, q=q)


@pytest.mark.parametrize(("dtype", "shape", "arguments"), [CALLS[1], CALLS[2], CALLS[5]], ids=["8", "16", "64"])
def test_modes_with_the_code_for_large_calls(llvm, as_if_large, dtype, shape, arguments):
    for x in inputs(np.random.default_rng(0), shape, np.dtype(dtype), **arguments):
        assert_all_identical(llvm, problems.mode_pool, x, **arguments)


def test_a_sweep_of_q_compiles_one_kernel():
    x = TensorSpec((1, 1, 512, 512), "uint8")
    for kernel in (3, 9, 31, 512):
        programs = [CpuBackend().prepare(quantile_pool(2, x, kernel_size=kernel, stride=1, q=q)) for q in QUANTILES]
        assert len({variant for program in programs for variant in program.variants}) == 1


def orders(count):
    rng, ramp = np.random.default_rng(0), np.arange(count, dtype=np.int32)
    yield from (ramp, ramp[::-1].copy(), ramp % 2, ramp // 3, ramp % 700, np.where(ramp % 2, ramp, -ramp))
    yield rng.integers(0, 3000, count, np.int32)


@pytest.mark.parametrize("rule", [problems.median_pool, problems.mode_pool], ids=["median", "mode"])
def test_long_windows_in_every_order(rule):
    backend, kernel = CpuBackend(algorithm="ranks"), 20_001
    for x in orders(50_000):
        (got,) = run(backend, rule, 1, {"input": x[None, None]}, (), kernel_size=kernel, stride=1)
        for window, result in zip(sliding_window_view(x, kernel)[::1499], got[0, 0, ::1499], strict=True):
            values, counts = np.unique(window, return_counts=True)
            assert result == (np.median(window) if rule is problems.median_pool else values[counts.argmax()])


def test_the_table_of_comparisons_sorts_any_count():
    rng = np.random.default_rng(0)
    for count in range(2, network.MOST_TAPS + 1):
        cells = rng.random((count, 200))
        wanted = np.sort(cells, 0)
        for low, high in comparisons_for(count).view(np.int16).reshape(-1, 2).tolist():
            cells[low], cells[high] = np.minimum(cells[low], cells[high]), np.maximum(cells[low], cells[high])
        assert np.array_equal(cells, wanted)
