"""The back ends that the one suite runs on."""

import functools
from unittest import mock

import pytest

from opserve_core.arrays.dtypes import ALL_DTYPES
from opserve_kernels import TensorSpec
from opserve_kernels.cpu.choose import offers
from opserve_kernels.cuda.choose import ALGORITHMS as CUDA_ALGORITHMS
from opserve_kernels.lowering.axes import prepare
from opserve_kernels.runtime import threads
from tests.compare import assert_identical
from tests.effort import every_other_if_quick
from tests.kernels.cuda.emulator import EmulatedGpu
from tests.kernels.cuda.requirements import real_gpu
from tests.kernels.fenced import FencedCpuBackend, FencedNumpyBackend
from tests.kernels.strategies import with_outputs

FACTORIES = {
    "numpy": FencedNumpyBackend,
    # However small a problem is, these give it kernels of its own, and the "general" ones never do.
    "llvm": lambda: FencedCpuBackend(least_taps=0, algorithm="tile"),
    "llvm-general": lambda: FencedCpuBackend(max_kernels=0),
    "emulated-cuda": lambda: EmulatedGpu().backend(),
    "emulated-cuda-general": lambda: EmulatedGpu().backend(max_kernels=0),
    "gpu": real_gpu,
    "gpu-general": lambda: real_gpu(max_kernels=0),
}
BACKENDS = [pytest.param(name, marks=[pytest.mark.gpu] if name.startswith("gpu") else []) for name in FACTORIES]
COMPILED_BACKENDS = [backend for backend in BACKENDS if backend.values != ("numpy",)]
UNTILED_BACKENDS = [backend for backend in BACKENDS if backend.values[0].endswith(("numpy", "general"))]


@functools.cache
def backend_named(name):
    return FACTORIES[name]()


def with_dtypes(backends):
    """Pair each back end with each type. A quick run shares out the types among the back ends that compile."""
    pairs = []
    for at, backend in enumerate(backends):
        (name,), marks = ((backend,), ()) if isinstance(backend, str) else (backend.values, backend.marks)
        dtypes = ALL_DTYPES if name == "numpy" else every_other_if_quick(ALL_DTYPES, first=at % 2)
        pairs += [pytest.param(name, dtype, marks=marks) for dtype in dtypes]
    return pairs


def solve(backend, problem, inputs, outputs=None):
    """Run a problem on host arrays, by name. `outputs` are host arrays laid out as the problem says."""
    with backend.activate():
        tensors = {name: backend.upload(array) for name, array in (inputs | (outputs or {})).items()}
        tensors |= {name: backend.empty(spec) for name, spec in problem.outputs.items() if name not in tensors}
        prepare(problem, backend).run(tensors)
        return [backend.download(tensors[name]) for name in problem.outputs]


def run(backend, rule, rank, tensors, output_layouts, **arguments):
    specs = {name: TensorSpec.of(array) for name, array in tensors.items()}
    problem, outputs = with_outputs(rule(rank, **specs, **arguments), output_layouts)
    return solve(backend, problem, tensors, outputs)


def algorithms_for(backend, problem):
    if backend.device == "cpu":
        return list(offers(problem, specialise=True))
    alignments = dict.fromkeys([*problem.inputs, *problem.outputs], 1)
    return [algorithm.__name__ for algorithm in CUDA_ALGORITHMS if algorithm(problem, alignments)]


def each_result(backend, rule, rank, tensors, output_layouts, **arguments):
    """As `run`, for each algorithm that applies. On the CPU, their bits must not depend on the threads."""
    specs = {name: TensorSpec.of(array) for name, array in tensors.items()}
    problem, outputs = with_outputs(rule(rank, **specs, **arguments), output_layouts)
    for algorithm in algorithms_for(backend, problem) or [None]:
        with mock.patch.object(backend, "algorithm", algorithm):
            results = solve(backend, problem, tensors, outputs)
            if backend.device == "cpu":
                with mock.patch.object(threads, "_threads", 1):
                    for alone, shared in zip(solve(backend, problem, tensors, outputs), results, strict=True):
                        assert_identical(alone, shared)
        yield results
