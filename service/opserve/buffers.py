"""Large host buffers, reused: fresh memory costs a page fault for every few kilobytes, which is more than a kernel.

A buffer comes with an earlier request's bytes in it. That is safe because a body is read only as far as it was
written, and kernels write every cell of their outputs.
"""

import collections
import threading
import time
import weakref

import numpy as np
from numpy.typing import NDArray

from opserve_kernels.tensors import Array, TensorSpec, byte_strides

POOLED_BYTES = 1 << 20  # malloc reuses anything smaller well enough
IDLE_SECONDS = 10
CACHE_LINE = 64


def _size_class(nbytes: int) -> int:
    step = 1 << (nbytes.bit_length() - 4)
    return -(-nbytes // step) * step


class BufferPool:
    """Idle buffers are kept for a while, but only as far as all buffers together fit in `limit`."""

    def __init__(self, limit: int) -> None:
        self._limit = limit
        self._lock = threading.Lock()
        self._idle: list[tuple[float, NDArray[np.uint8]]] = []  # oldest first
        # The garbage collector may return a buffer on a thread that holds the lock, so returning takes none.
        self._returned: collections.deque[NDArray[np.uint8]] = collections.deque()
        self.total_bytes = 0

    def take(self, nbytes: int) -> NDArray[np.uint8]:
        """Bytes that go back to the pool when the last view of them dies."""
        if nbytes < POOLED_BYTES:
            return np.empty(nbytes, np.uint8)
        block = self._block(_size_class(nbytes) + CACHE_LINE)
        # Through a memoryview, so that NumPy makes views refer to the lease and not to the block behind it.
        lease = np.frombuffer(block.data, np.uint8, nbytes, -block.ctypes.data % CACHE_LINE)
        weakref.finalize(lease, self._returned.append, block).atexit = False
        return lease

    def empty(self, spec: TensorSpec) -> Array:
        nbytes = spec.nbytes
        buffer = self.take(nbytes) if nbytes >= POOLED_BYTES else None
        return np.ndarray(spec.shape, spec.dtype, buffer, strides=byte_strides(spec))

    def trim(self, idle_seconds: float = IDLE_SECONDS, room: int = 0) -> None:
        """Free what has been idle for too long, and what stands in the way of `room` more bytes."""
        with self._lock:
            self._collect()
            oldest = time.monotonic() - idle_seconds
            while self._idle and (self._idle[0][0] <= oldest or self.total_bytes + room > self._limit):
                self.total_bytes -= self._idle.pop(0)[1].nbytes

    def _collect(self) -> None:
        while self._returned:
            self._idle.append((time.monotonic(), self._returned.popleft()))

    def _block(self, nbytes: int) -> NDArray[np.uint8]:
        with self._lock:
            self._collect()
            for at in reversed(range(len(self._idle))):
                if self._idle[at][1].nbytes == nbytes:
                    return self._idle.pop(at)[1]
        self.trim(room=nbytes)
        block = np.empty(nbytes, np.uint8)
        with self._lock:
            self.total_bytes += nbytes
        return block
