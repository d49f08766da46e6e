"""Running a problem once, as a command or a check does."""

from opserve_core.operators.functions import as_tuple
from opserve_core.operators.problem import Problem
from opserve_core.pieces.pieces import Arrays
from opserve_kernels.reference.backend import NumpyBackend
from opserve_kernels.runtime.backend import Backend

from .devices import backend_for, resolve
from .plans import Plan

WORTH_COMPILING = 1 << 22  # NumPy does less work than this before LLVM has loaded and compiled a kernel


def quickest_backend(problem: Problem, device: str = "cpu") -> Backend:
    name = resolve(device, "cpu")
    return NumpyBackend() if name == "cpu" and problem.taps < WORTH_COMPILING else backend_for(name)


def compute(problem: Problem, arrays: Arrays, backend: Backend) -> Arrays:
    """For arrays that are in memory, and laid out as the problem says."""
    results = Plan(problem, backend)(*(arrays[field] for field in problem.inputs))
    return dict(zip(problem.outputs, as_tuple(results), strict=True))
