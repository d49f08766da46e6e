"""What a back end is, and the part that the two CPU back ends share."""

from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager, nullcontext
from typing import Any, Protocol, TypeAlias

import numpy as np
from numpy.typing import NDArray

from .buffers import BufferPool, host_buffers
from .problems import Problem
from .tensors import Array, TensorSpec

# Takes every input and output by name, laid out as the problem says, and fills the outputs.
Launch: TypeAlias = Callable[[Mapping[str, Array]], None]


class Backend(Protocol):
    device: str  # "cpu" or "cuda:N"

    def prepare(self, problem: Problem) -> Launch:
        """Do all geometry work for a problem whose batch is not empty. The result is reusable and thread-safe."""

    def scratch_bytes(self, problem: Problem) -> int:
        """An upper bound on what a launch allocates, beyond inputs and outputs."""

    def activate(self) -> AbstractContextManager[None]:
        """Wraps any use of the device. Failures leave it as `MemoryError` or `DeviceLostError`."""

    def empty(self, spec: TensorSpec) -> Array:
        """A new array on the device, for a spec with no gaps."""

    def upload(self, array: NDArray[Any]) -> Array:
        """A host array on the device, with the same strides."""

    def download(self, array: Array) -> NDArray[Any]:
        """A device array on the host, with the same strides, once the work that fills it is done."""


def prepare(problem: Problem, backend: Backend) -> Launch:
    """The launch for any problem, to be called inside `backend.activate()`."""
    if next(iter(problem.inputs.values())).size:
        return backend.prepare(problem)

    def clear(tensors: Mapping[str, Array]) -> None:
        # An empty batch has empty results, but for weight and bias gradients, which are sums of nothing.
        for name, spec in problem.outputs.items():
            if spec.size:
                tensors[name][...] = 0

    return clear


class HostBackend:
    device = "cpu"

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
