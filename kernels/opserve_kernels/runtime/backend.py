"""This module defines a back end, and the part that the two CPU back ends share."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any, NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from opserve_core.arrays.specs import Array, TensorSpec
from opserve_core.operators.problem import Problem

from .buffers import BufferPool, host_buffers
from .kernel_cache import KernelCache, Variant

# A cache holds about so many bytes, as measured, for each pass of a program and for each description of a tensor.
BYTES_PER_PASS, BYTES_PER_TENSOR = 4 << 10, 1 << 10


class Program(NamedTuple):
    """A program is a problem planned for one back end. Any number of threads may run it, any number of times."""

    # It takes every input and output by name, laid out as the problem says, and fills the outputs.
    run: Callable[[Mapping[str, Array]], None]
    cost: int = 0  # It is about the nanoseconds on one thread, by which the algorithm was chosen.
    scratch_bytes: int = 0  # A run allocates no more than this.
    variants: Sequence[Variant] = ()  # Each pass has one. A run compiles the kernels that are missing.

    @property
    def passes(self) -> int:
        return max(1, len(self.variants))


class Backend(Protocol):
    device: str  # It is "cpu" or "cuda:N".

    @property
    def kernels(self) -> KernelCache | None: ...

    def prepare(self, problem: Problem) -> Program:
        """Do all geometry work for a problem whose batch is not empty. It neither compiles nor uses the device."""

    def activate(self) -> AbstractContextManager[None]:
        """Return a context for any use of the device, which raises failures as `MemoryError` or `DeviceLostError`."""

    def empty(self, spec: TensorSpec) -> Array:
        """Return a new array on the device, for a spec with no gaps."""

    def upload(self, array: NDArray[Any]) -> Array:
        """Return a host array as an array on the device, with the same strides."""

    def download(self, array: Array) -> NDArray[Any]:
        """Return a device array as a host array with the same strides, once the work that fills it is done."""


def prepare(problem: Problem, backend: Backend) -> Program:
    """Return the program for any problem, to be run inside `backend.activate()`."""
    if next(iter(problem.inputs.values())).size:
        return backend.prepare(problem)

    def clear(tensors: Mapping[str, Array]) -> None:
        # An empty batch has empty results, except for weight and bias gradients, which are sums of nothing.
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
