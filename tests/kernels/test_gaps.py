"""What a compiled back end lacks runs on the reference. These are all such gaps."""

import dataclasses

import numpy as np
import pytest

from opserve_core.dtypes import ALL_DTYPES
from opserve_core.operators import OPERATORS
from opserve_core.operators.extremes import MaxPool
from opserve_kernels import TensorSpec
from opserve_kernels.cpu import backend as cpu_backend
from opserve_kernels.cpu.choose import PLANNERS
from opserve_kernels.cpu.jit.machine import machine
from opserve_kernels.cuda.schedules.operators import SCHEDULERS
from opserve_kernels.reference.backend import SOLVERS
from tests import problems
from tests.kernels.backends import solve


@pytest.mark.parametrize("table", [SOLVERS, PLANNERS, SCHEDULERS], ids=["reference", "cpu", "cuda"])
def test_no_back_end_lacks_an_operator(table):
    assert [name for name, operator in OPERATORS.items() if operator.definition not in table] == []


@pytest.mark.parametrize(("converts_float16", "gaps"), [(True, []), (False, ["float16"])])
def test_the_only_type_that_a_cpu_lacks_is_float16_without_conversion_instructions(monkeypatch, converts_float16, gaps):
    monkeypatch.setattr(
        cpu_backend, "machine", lambda: dataclasses.replace(machine(), converts_float16=converts_float16)
    )
    poolings = {dtype.name: problems.max_pool(1, TensorSpec((1, 4), dtype), 2) for dtype in ALL_DTYPES}
    assert [name for name, problem in poolings.items() if not cpu_backend.has_kernels(problem)] == gaps


def test_an_operator_with_no_kernels_runs_on_the_reference(monkeypatch, backend):
    monkeypatch.delitem(PLANNERS, MaxPool)
    monkeypatch.delitem(SCHEDULERS, MaxPool)
    x = np.array([[1, 5, 2, 0]], np.float32)
    problem = problems.max_pool(1, TensorSpec.of(x), 2, return_indices=True)
    assert [result.tolist() for result in solve(backend, problem, {"input": x})] == [[[5, 2]], [[1, 2]]]
