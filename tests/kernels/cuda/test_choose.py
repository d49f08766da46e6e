"""These tests check which algorithm a problem gets, and what it is estimated to cost."""

import math

import numpy as np
import pytest

from opserve.engine.cost import MOST_GPU_STEP_WORK
from opserve_core.operators.ranks import QuantilePool
from opserve_core.statistics.extremes import Maximum
from opserve_kernels import TensorSpec
from opserve_kernels.cuda.choose import has_kernels
from opserve_kernels.cuda.cost import NANOSECONDS_PER_SERIAL_READ, READS_PER_NANOSECOND
from opserve_kernels.reference.backend import NumpyBackend
from tests import problems
from tests.compare import assert_identical
from tests.kernels.backends import solve

IMAGES = TensorSpec((2, 3, 224, 224), "float32")


def kernel_files(backend, problem):
    return {variant.file for variant in backend.prepare(problem).variants}


@pytest.mark.parametrize("rule", [problems.max_pool, problems.avg_pool], ids=["max", "mean"])
@pytest.mark.parametrize(
    ("kernel", "stride", "file"),
    [(3, 2, "tile.cu"), (9, 1, "tile.cu"), (3, 9, "general.cu"), (31, 1, "pyramid.cu"), (224, 1, "pyramid.cu")],
)
def test_the_cheapest_algorithm_runs(emulated, rule, kernel, stride, file):
    assert kernel_files(emulated.backend(), rule(2, IMAGES, kernel, stride)) == {file}


@pytest.mark.parametrize("algorithm", ["general", "tile", "pyramid"])
def test_a_forced_algorithm_runs_only_where_it_applies(emulated, algorithm):
    backend = emulated.backend(algorithm=algorithm)
    assert kernel_files(backend, problems.max_pool(2, IMAGES, 9, 1)) == {f"{algorithm}.cu"}
    assert kernel_files(backend, problems.max_pool(2, IMAGES, 3, 9)) == {"general.cu"}


@pytest.mark.parametrize("options", [{"nodata": 0}, {"padding_mode": "symmetric"}], ids=str)
def test_a_large_box_keeps_its_pyramid(emulated, options):
    assert kernel_files(emulated.backend(), problems.avg_pool(2, IMAGES, 31, 1, 15, **options)) == {"pyramid.cu"}


@pytest.mark.parametrize(
    ("rule", "options", "reads"),
    [
        (problems.median_pool, {}, 25 * (16 + 2)),
        (problems.mode_pool, {}, 25 * (25 + 1)),
        (problems.max_pool, {"footprint": "disc"}, 25),
    ],
)
def test_the_cost_counts_every_scan_of_a_windows_box(emulated, rule, options, reads):
    few, many = (rule(2, TensorSpec((1, side, side), "int16"), 5, **options) for side in (50, 5000))
    assert emulated.backend().prepare(few).cost == reads * NANOSECONDS_PER_SERIAL_READ
    assert emulated.backend().prepare(many).cost == 1000**2 * reads // READS_PER_NANOSECOND


def test_a_large_disc_costs_its_box_and_no_more(emulated):
    problem = problems.max_pool(2, TensorSpec((1, 1008, 1008), "uint8"), 9, 1, footprint="disc")
    assert emulated.backend().prepare(problem).cost == 1000**2 * 81 // READS_PER_NANOSECOND


def test_a_median_of_a_large_picture_is_within_a_services_limit(emulated):
    problem = problems.median_pool(2, TensorSpec((1, 2048, 2048), "uint8"), 9, 1)
    assert emulated.backend().prepare(problem).cost < MOST_GPU_STEP_WORK


def test_the_cost_counts_what_one_thread_does_alone(emulated):
    cells = 1 << 25
    signal, one = TensorSpec((1, 1, cells)), TensorSpec((1, 1, 1))
    windows = TensorSpec((1, 1, cells + 1))
    serial = [
        problems.mode_pool(2, TensorSpec((1, 5120, 5120), "uint8"), 1024),
        problems.median_pool(1, signal, cells),
        problems.depthwise_conv(1, signal, signal),
        problems.depthwise_conv_backward(1, one, signal, signal),
        problems.depthwise_conv_backward(1, windows, one, one, padding=cells // 2, padding_mode="replicate"),
        problems.max_pool_backward(1, windows, TensorSpec(windows.shape, "int64"), (1, 1, 2 * cells), cells, 1),
    ]
    assert [emulated.backend().prepare(problem).cost > MOST_GPU_STEP_WORK for problem in serial] == [True] * len(serial)
    assert emulated.backend().prepare(problems.max_pool(1, signal, cells)).cost < 10**7


@pytest.mark.parametrize("dtype", ["float32", "int16"])
def test_one_kernel_gives_every_quantile_as_the_reference_does(emulated, dtype):
    # Row n has n cells that count. In float64, 0.29 * 100 and 0.57 * 100 fall just short of whole numbers.
    x = np.tril(np.random.default_rng(0).permuted(np.tile(np.arange(1, 102), (102, 1)), axis=1), -1).astype(dtype)
    backend = emulated.backend()
    for q in (0, 0.1, 0.29, 1 / 3, 0.5, 0.57, 0.9, 1 - 2**-53, 1):
        problem = QuantilePool(TensorSpec.of(x), 101, q=q, nodata=0).problem(rank=1)
        (output,), (reference,) = (solve(each, problem, {"input": x}) for each in (backend, NumpyBackend()))
        assert_identical(output, reference)
        assert output[101, 0] == 1 + math.floor(q * 100)
    assert backend.kernels.compiled == 1


def test_a_statistic_is_found_by_its_files_name(monkeypatch):
    problem = problems.max_pool(2, IMAGES, 3)
    assert has_kernels(problem)
    monkeypatch.setattr(Maximum, "name", "unwritten")
    assert not has_kernels(problem)
