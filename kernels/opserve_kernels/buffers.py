"""Large host buffers, reused: getting fresh memory from the system, or pinning it, costs more than a kernel does.

A buffer comes with an earlier call's bytes in it. That is safe because a body is read only as far as it was written,
and kernels write every cell of their outputs.
"""

import collections
import threading
import time
import weakref
from collections.abc import Callable
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from .tensors import Array, TensorSpec, byte_strides

POOLED_BYTES = 1 << 20  # malloc reuses anything smaller well enough
IDLE_SECONDS = 10
CACHE_LINE = 64

Bytes: TypeAlias = NDArray[np.uint8]


def _size_class(nbytes: int) -> int:
    """Eight sizes to each power of two, so that similar tensors share blocks and little is wasted."""
    step = 1 << (nbytes.bit_length() - 4)
    return -(-nbytes // step) * step


def aligned_bytes(nbytes: int) -> Bytes:
    block = np.empty(nbytes + CACHE_LINE, np.uint8)
    return block[-block.ctypes.data % CACHE_LINE :][:nbytes]


class BufferPool:
    """Its blocks, lent or idle, total at most `limit` bytes. Past that, or below `smallest`, memory is ordinary.

    `allocate` gives any writable buffer, or None if it has none.
    """

    def __init__(
        self, limit: int, allocate: Callable[[int], Any] = aligned_bytes, smallest: int = POOLED_BYTES
    ) -> None:
        self._limit, self._allocate, self._smallest = limit, allocate, smallest
        self._lock = threading.Lock()
        self._sizes: dict[int, int] = {}  # of every block, by address
        self._idle: list[tuple[float, Bytes]] = []  # oldest first
        # The garbage collector may return a block on a thread that holds the lock, so returning takes none.
        self._returned: collections.deque[Bytes] = collections.deque()

    @property
    def total_bytes(self) -> int:
        return sum(self._sizes.copy().values())

    def holds(self, address: int) -> bool:
        return any(start <= address < start + size for start, size in self._sizes.copy().items())

    def take(self, nbytes: int) -> Bytes:
        """Bytes that go back to the pool when the last view of them dies."""
        block = self._block(_size_class(nbytes)) if nbytes >= self._smallest else None
        if block is None:
            return np.empty(nbytes, np.uint8)
        # Through a memoryview, so that NumPy makes views refer to the lease and not to the block behind it.
        lease = np.frombuffer(block.data, np.uint8, nbytes)
        weakref.finalize(lease, self._returned.append, block).atexit = False
        return lease

    def empty(self, spec: TensorSpec) -> Array:
        """For a spec with no gaps."""
        nbytes = spec.nbytes
        storage = self.take(nbytes) if nbytes >= self._smallest else None
        return np.ndarray(spec.shape, spec.dtype, storage, strides=byte_strides(spec))

    def trim(self, idle_seconds: float = IDLE_SECONDS) -> None:
        """Free what has been idle for too long."""
        with self._lock:
            self._collect()
            self._free(idle_seconds, room=0)

    def _collect(self) -> None:
        while self._returned:
            self._idle.append((time.monotonic(), self._returned.popleft()))

    def _free(self, idle_seconds: float, room: int) -> None:
        oldest = time.monotonic() - idle_seconds
        while self._idle and (self._idle[0][0] <= oldest or self.total_bytes + room > self._limit):
            del self._sizes[self._idle.pop(0)[1].ctypes.data]

    def _block(self, nbytes: int) -> Bytes | None:
        with self._lock:
            self._collect()
            for at in reversed(range(len(self._idle))):
                if self._idle[at][1].nbytes == nbytes:
                    return self._idle.pop(at)[1]
            self._free(IDLE_SECONDS, room=nbytes)
            if self.total_bytes + nbytes > self._limit or (memory := self._allocate(nbytes)) is None:
                return None
            block = np.frombuffer(memory, np.uint8, nbytes)
            self._sizes[block.ctypes.data] = nbytes
            return block


# For results made in process, and for the kernels' temporary tensors.
host_buffers = BufferPool(256 << 20)
