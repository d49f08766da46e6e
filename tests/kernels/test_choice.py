"""What the choosers offer, take and leave to the reference. Nothing here is compiled."""

import dataclasses
import math
import sys

import numpy as np
import pytest

from opserve_core.arrays.dtypes import ALL_DTYPES
from opserve_core.operators import OPERATORS
from opserve_core.statistics.extremes import Maximum
from opserve_kernels import TensorSpec
from opserve_kernels.cpu import choose as cpu
from opserve_kernels.cpu.backend import CpuBackend
from opserve_kernels.cpu.jit.machine import machine
from opserve_kernels.reference.statistics import minimum
from opserve_kernels.runtime import threads
from tests import problems
from tests.kernels.backends import solve
from tests.kernels.cuda.emulator import EmulatedGpu


@pytest.mark.parametrize("operator", OPERATORS.values(), ids=OPERATORS)
def test_no_compiled_back_end_lacks_an_operator(operator):
    request = operator.example
    specs = {
        name: TensorSpec(request[name]["shape"], request[name]["dtype"]) for name in request.keys() & operator.tensors
    }
    problem = operator.problem(**request | specs)
    assert cpu.choose(problem, specialise=True)
    assert EmulatedGpu().backend().prepare(problem).variants  # What runs on the host has none.


@pytest.mark.parametrize(("converts_float16", "gaps"), [(True, []), (False, ["float16"])])
def test_the_only_type_that_a_cpu_lacks_is_float16_without_conversion_instructions(monkeypatch, converts_float16, gaps):
    monkeypatch.setattr(cpu, "machine", lambda: dataclasses.replace(machine(), converts_float16=converts_float16))
    poolings = {dtype.name: problems.max_pool(1, TensorSpec((1, 4), dtype), 2) for dtype in ALL_DTYPES}
    assert [name for name, problem in poolings.items() if not cpu.offers(problem, specialise=False)] == gaps


def test_a_statistic_with_only_a_definition_runs_on_the_reference(monkeypatch, backend):
    monkeypatch.setitem(sys.modules, "opserve_kernels.reference.statistics.newcomer", minimum)
    monkeypatch.setattr(Maximum, "name", "newcomer")
    x = np.array([[1, 5, 2, 0]], np.float32)
    problem = problems.max_pool(1, TensorSpec.of(x), 2, return_indices=True)
    assert [result.tolist() for result in solve(backend, problem, {"input": x})] == [[[1, 0]], [[0, 3]]]


def test_the_choice_of_kernel_does_not_read_the_threads(monkeypatch):
    problem, chosen = problems.avg_pool(2, TensorSpec((64, 400_000)), (2, 30_000)), []
    for count in (1, 64, 1024):
        monkeypatch.setattr(threads, "_threads", count)
        program = CpuBackend().prepare(problem)
        chosen.append((program.variants, program.cost))
    assert chosen[0] == chosen[1] == chosen[2]


@pytest.mark.parametrize("backend", [CpuBackend, lambda: EmulatedGpu().backend()], ids=["cpu", "gpu-schedule"])
@pytest.mark.parametrize("shape", [(10**7,), (4096, 4096), (256, 256, 256)], ids=len)
@pytest.mark.parametrize(
    ("rule", "options"),
    [(problems.max_pool, {}), (problems.min_pool, {"return_indices": True}), (problems.avg_pool, {})],
)
def test_the_work_does_not_grow_with_a_windows_area(backend, shape, rule, options):
    problem = rule(len(shape), TensorSpec(shape, "uint8"), 201, 1, 100, **options)
    assert backend().prepare(problem).cost <= 40 * len(shape) * math.prod(shape)


@pytest.mark.parametrize(
    ("rule", "dtype", "options"),
    [
        (problems.median_pool, "uint8", {}),
        (problems.median_pool, "float32", {}),
        (problems.mode_pool, "uint32", {}),
        (problems.max_pool, "float32", {"footprint": "disc"}),
    ],
)
def test_the_work_of_a_median_mode_or_disc_grows_no_faster_than_its_side(rule, dtype, options):
    x = TensorSpec((4096, 4096), dtype)
    small, large = (CpuBackend().prepare(rule(2, x, side, 1, side // 2, **options)).cost for side in (31, 511))
    assert large <= 1.1 * small * 511 / 31


def test_the_taps_outside_a_footprint_count_as_work():
    corner = np.zeros((2047, 2047), bool)
    corner[0, 0] = True
    problem = problems.median_pool(2, TensorSpec(corner.shape, "uint8"), 2047, footprint=corner)
    assert CpuBackend().prepare(problem).cost >= corner.size // 64  # a vector at a time
