"""Which algorithm a problem gets."""

import pytest

from opserve_core.operators.extremes import MaxPool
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


def test_a_statistic_is_found_by_its_files_name(monkeypatch):
    problem = problems.max_pool(2, IMAGES, 3)
    assert has_kernels(problem)
    monkeypatch.setattr(MaxPool, "statistic", "unwritten")
    assert not has_kernels(problem)
