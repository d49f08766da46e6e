"""Running a problem in this process."""

from opserve_core.problem import Problem
from opserve_kernels import Plan, TensorSpec
from opserve_kernels.devices import backend_for, resolve
from opserve_kernels.reference.backend import NumpyBackend

from .files import Arrays

WORTH_COMPILING = 1 << 26  # NumPy does less work than this before LLVM has loaded and compiled a kernel


def specs_of(arrays: Arrays) -> dict[str, TensorSpec]:
    return {name: TensorSpec(array.shape, array.dtype) for name, array in arrays.items()}


def compute(problem: Problem, arrays: Arrays, device: str = "cpu") -> Arrays:
    name = resolve(device, "cpu")
    if problem.output_bytes >= 2**63:
        raise MemoryError(f"the results would take {problem.output_bytes} bytes")
    backend = NumpyBackend() if name == "cpu" and problem.taps < WORTH_COMPILING else backend_for(name)
    results = Plan(problem, backend)(*(arrays[field] for field in problem.inputs))
    return dict(zip(problem.outputs, results if isinstance(results, tuple) else [results], strict=True))
