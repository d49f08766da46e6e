"""This module allocates one GPU's arrays, and copies to and from them, all on the current stream."""

import weakref
from collections.abc import Callable
from typing import Any, TypeAlias

import numpy as np
from numpy.lib.stride_tricks import as_strided
from numpy.typing import NDArray

from opserve_core.arrays.specs import Array, TensorSpec, reach
from opserve_kernels.runtime.buffers import BufferPool

from .library import OUT_OF_MEMORY, status_of

STAGE_BYTES = 4 << 20

Release: TypeAlias = Callable[[Callable[[], None]], None]


def _span(spec: TensorSpec) -> tuple[int, int]:
    """Return how many bytes lie below a tensor's first element, and how many the whole tensor spans."""
    low, high = reach(spec) if spec.size else (0, -1)
    return -low * spec.dtype.itemsize, (high - low + 1) * spec.dtype.itemsize


def _bytes_under(array: NDArray[Any], nbytes: int) -> NDArray[np.uint8]:
    lowest = array[tuple(slice(-1, None) if stride < 0 else slice(1) for stride in array.strides)]
    return as_strided(lowest.reshape(1).view(np.uint8), (nbytes,), (1,), writeable=False)


class DeviceMemory:
    def __init__(self, cupy: Any, buffers: BufferPool, release: Release) -> None:
        self._cupy, self._buffers, self._release = cupy, buffers, release

    def pinned(self, nbytes: int) -> NDArray[np.uint8]:
        """Return page-locked memory, which moves at the full speed of the bus. CuPy's own pool has no bound."""
        return self._buffers.take(nbytes, self._pin)

    def empty(self, spec: TensorSpec) -> Array:
        below, nbytes = _span(spec)
        start = self._cupy.cuda.alloc(nbytes)
        return self._cupy.ndarray(spec.shape, spec.dtype, start + below if below else start, spec.byte_strides)

    def zeros(self, spec: TensorSpec) -> Array:
        """Return an array of zeros, for a spec with no gaps."""
        array = self.empty(spec)
        self._cupy.cuda.runtime.memsetAsync(array.data.ptr, 0, spec.nbytes, self._cupy.cuda.get_current_stream().ptr)
        return array

    def upload(self, array: NDArray[Any]) -> Array:
        """Copy an array's bytes as they lie, gaps too. Its strides are kept, and unaligned data lands aligned."""
        spec = TensorSpec.of(array)
        below, nbytes = _span(spec)
        result = self.empty(spec)
        if nbytes:
            self._send(_bytes_under(array, nbytes), result.data.ptr - below)
        return result

    def download(self, array: Array) -> NDArray[Any]:
        spec = TensorSpec.of(array)
        below, nbytes = _span(spec)
        if not nbytes:
            return np.empty(spec.shape, spec.dtype)
        buffer = self.pinned(nbytes)
        runtime, stream = self._cupy.cuda.runtime, self._cupy.cuda.get_current_stream()
        runtime.memcpyAsync(buffer.ctypes.data, array.data.ptr - below, nbytes, runtime.memcpyDeviceToHost, stream.ptr)
        stream.synchronize()
        return np.ndarray(spec.shape, spec.dtype, buffer, below, spec.byte_strides)

    def _send(self, source: NDArray[np.uint8], target: int) -> None:
        runtime, stream = self._cupy.cuda.runtime, self._cupy.cuda.get_current_stream()
        if self._buffers.is_pinned(source.ctypes.data):
            runtime.memcpyAsync(target, source.ctypes.data, source.size, runtime.memcpyHostToDevice, stream.ptr)
        else:
            # Two stages take turns: the host fills one while the bus drains the other.
            starts = range(0, source.size, STAGE_BYTES)
            stages = [self.pinned(min(source.size, STAGE_BYTES)) for _ in starts[:2]]
            for turn, start in enumerate(starts):
                piece, stage = source[start : start + STAGE_BYTES], stages[turn % 2]
                stage[: piece.size] = piece
                if turn:
                    stream.synchronize()
                kind = runtime.memcpyHostToDevice
                runtime.memcpyAsync(target + start, stage.ctypes.data, piece.size, kind, stream.ptr)
        stream.synchronize()  # The host memory may be reused as soon as this returns.

    def _pin(self, nbytes: int) -> memoryview | None:
        cuda = self._cupy.cuda
        try:
            owners = [cuda.PinnedMemoryPointer(cuda.PinnedMemory(nbytes, cuda.runtime.hostAllocPortable), 0)]
        except RuntimeError as error:
            if status_of(error) == OUT_OF_MEMORY:
                return None
            raise
        # CuPy calls cudaFreeHost when the last reference goes. The list keeps one until `release` has it cleared.
        view = np.frombuffer(owners[0], np.uint8, nbytes)
        weakref.finalize(view, self._release, owners.clear).atexit = False
        return view.data
