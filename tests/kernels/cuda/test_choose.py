"""Which algorithm a problem gets."""

import pytest

from opserve_core.statistics.extremes import Maximum
from opserve_kernels import TensorSpec
from opserve_kernels.cuda.choose import has_kernels
from tests import problems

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
    problem = rule(2, TensorSpec((1, 50, 50), "int16"), 5, **options)
    assert emulated.backend().prepare(problem).cost == 100 * reads


def test_a_statistic_is_found_by_its_files_name(monkeypatch):
    problem = problems.max_pool(2, IMAGES, 3)
    assert has_kernels(problem)
    monkeypatch.setattr(Maximum, "name", "unwritten")
    assert not has_kernels(problem)
