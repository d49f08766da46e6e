"""A bounded pool of page-locked host memory, which a GPU copies at the full speed of the bus.

Pinning costs far more than a copy, so blocks are reused. CuPy's own pool has no bound and never shrinks.
"""

import queue
import threading
import weakref
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from .library import OUT_OF_MEMORY, status_of

MOST_BYTES = 512 << 20
SMALLEST_BYTES = 64 << 10  # below this, the cost of a copy is that of the call


def _size_class(nbytes: int) -> int:
    """Four sizes to each power of two, so that similar tensors share blocks and little is wasted."""
    step = 1 << (nbytes.bit_length() - 3)
    return -(-nbytes // step) * step


class PinnedPool:
    def __init__(self, pin: Callable[[int], Any], most_bytes: int = MOST_BYTES) -> None:
        self._pin, self._most_bytes = pin, most_bytes
        self._sizes: dict[int, int] = {}  # of every block, lent or idle, by address
        self._idle: list[Any] = []  # oldest first
        # A finalizer can run in a thread that holds the lock, so it only leaves its block here.
        self._returned: queue.SimpleQueue[Any] = queue.SimpleQueue()
        self._lock = threading.Lock()

    def buffer(self, nbytes: int) -> NDArray[np.uint8]:
        """Pinned while the bound allows, else ordinary. The block comes back when the last view of it dies."""
        block = self._take(_size_class(nbytes)) if nbytes >= SMALLEST_BYTES else None
        if block is None:
            return np.empty(nbytes, np.uint8)
        lent = np.frombuffer(block, np.uint8, nbytes)
        weakref.finalize(lent, self._returned.put, block)
        return lent

    def holds(self, address: int) -> bool:
        return any(start <= address < start + size for start, size in self._sizes.copy().items())

    def _take(self, size: int) -> Any:
        with self._lock:
            while not self._returned.empty():
                self._idle.append(self._returned.get())
            for at in reversed(range(len(self._idle))):
                if self._sizes[self._idle[at].ptr] == size:
                    return self._idle.pop(at)
            return self._grow(size)

    def _grow(self, size: int) -> Any:
        lent = sum(self._sizes.values()) - sum(self._sizes[block.ptr] for block in self._idle)
        if lent + size > self._most_bytes:
            return None
        while sum(self._sizes.values()) + size > self._most_bytes:
            del self._sizes[self._idle.pop(0).ptr]
        try:
            block = self._pin(size)
        except RuntimeError as error:
            if status_of(error) == OUT_OF_MEMORY:
                return None
            raise
        self._sizes[block.ptr] = size
        return block
