"""What a back end is, and the part that the two CPU back ends share."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any, NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from opserve_core.arrays.specs import Array, TensorSpec
from opserve_core.operators.problem import Problem

from .buffers import BufferPool, host_buffers
from .kernel_cache import KernelCache, Variant

# Measured, and rounded up: what a cache holds for each pass of a program, or for each tensor's description.
BYTES_PER_PASS, BYTES_PER_TENSOR = 4 << 10, 1 << 10


class Program(NamedTuple):
    """A problem, planned for one back end. Any number of threads may run it, any number of times."""

    # Takes every input and output by name, laid out as the problem says, and fills the outputs.
    run: Callable[[Mapping[str, Array]], None]
    cost: int = 0  # by which its algorithm was chosen: about its nanoseconds
    scratch_bytes: int = 0  # the most that a run allocates
    variants: Sequence[Variant] = ()  # the kernel of each pass; a run compiles those that are missing

    @property
    def passes(self) -> int:
        return max(1, len(self.variants))


class Backend(Protocol):
    device: str  # "cpu" or "cuda:N"

    @property
    def kernels(self) -> KernelCache | None: ...

    def prepare(self, problem: Problem) -> Program:
        """Do all geometry work for a problem whose batch is not empty. It neither compiles nor uses the device."""

    def activate(self) -> AbstractContextManager[None]:
        """Wraps any use of the device. Failures leave it as `MemoryError` or `DeviceLostError`."""

    def empty(self, spec: TensorSpec) -> Array:
        """A new array on the device, for a spec with no gaps."""

    def upload(self, array: NDArray[Any]) -> Array:
        """A host array on the device, with the same strides."""

    def download(self, array: Array) -> NDArray[Any]:
        """A device array on the host, with the same strides, once the work that fills it is done."""


def prepare(problem: Problem, backend: Backend) -> Program:
    """The program for any problem, to be run inside `backend.activate()`."""
    if next(iter(problem.inputs.values())).size:
        return backend.prepare(problem)

    def clear(tensors: Mapping[str, Array]) -> None:
        # An empty batch has empty results, but for weight and bias gradients, which are sums of nothing.
        for name, spec in problem.outputs.items():
            if spec.size:
                tensors[name][...] = 0

    return Program(clear)


class HostBackend:
    device = "cpu"
    kernels: KernelCache | None = None

    def __init__(self, buffers: BufferPool = host_buffers) -> None:
        self.buffers = buffers

    def activate(self) -> AbstractContextManager[None]:
        return nullcontext()

    def empty(self, spec: TensorSpec) -> Array:
        return self.buffers.empty(spec)

    def upload(self, array: NDArray[Any]) -> Array:
        return array

    def download(self, array: Array) -> NDArray[Any]:
        return np.asarray(array)
