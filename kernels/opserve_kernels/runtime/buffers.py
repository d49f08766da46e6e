"""This module reuses large host buffers, since getting fresh memory, or pinning it, costs more than a kernel does.

A buffer comes with an earlier call's bytes in it. That is safe because a body is read only as far as it was written,
and kernels write every cell of their outputs.
"""

import collections
import contextlib
import threading
import time
import weakref
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

from opserve_core.arrays.specs import Array, TensorSpec

from .forks import bookkeeping

POOLED_BYTES = 1 << 20  # malloc reuses anything smaller well enough.
PINNED_BYTES = 64 << 10  # A smaller copy to a GPU costs no more than the call that starts it.
KEPT_SCRATCH_BYTES = 128 << 10  # A thread keeps this much, since getting it takes as long as a small kernel does.
IDLE_SECONDS = 10
CACHE_LINE = 64

Bytes: TypeAlias = NDArray[np.uint8]
Pin: TypeAlias = Callable[[int], Any]  # It returns a page-locked buffer of that many bytes, or None if it has none.


class _Block(NamedTuple):
    memory: Bytes
    pinned: bool


def _size_class(nbytes: int) -> int:
    """Round up to one of eight sizes for each power of two, so that similar tensors share blocks with little waste."""
    step = 1 << (nbytes.bit_length() - 4)
    return -(-nbytes // step) * step


def aligned_bytes(nbytes: int) -> Bytes:
    block = np.empty(nbytes + CACHE_LINE, np.uint8)
    return block[-block.ctypes.data % CACHE_LINE :][:nbytes]


class _Scratch(threading.local):
    nbytes = 0
    held: tuple[Bytes, int]


class BufferPool:
    """A pool keeps idle blocks only while they, the lent ones and what is set aside total at most `limit` bytes."""

    def __init__(self, limit: int) -> None:
        self.total_bytes = 0  # It counts all blocks, lent or idle.
        self._limit, self._set_aside = limit, 0
        self._pinned: dict[int, int] = {}  # It maps each pinned block's address to its size.
        self._idle: list[tuple[float, _Block]] = []  # Each has the time of its return, and the oldest is first.
        # The garbage collector gives memory back in the middle of anything, so that only joins a queue.
        self._returned: collections.deque[_Block] = collections.deque()
        self._taken_back: collections.deque[int] = collections.deque()
        self._scratch = _Scratch()

    def take(self, nbytes: int, pin: Pin | None = None) -> Bytes:
        """Lend bytes until the last view of them is deleted. With `pin`, they are pinned if there is room."""
        if nbytes < (PINNED_BYTES if pin else POOLED_BYTES):
            return np.empty(nbytes, np.uint8)
        size = _size_class(nbytes)
        if block := self._reused(size, pinned=pin is not None) or self._new(size, pin):
            # The memoryview makes NumPy's views refer to the lease and not to the block behind it.
            lease = np.frombuffer(block.memory.data, np.uint8, nbytes)
            weakref.finalize(lease, self._returned.append, block).atexit = False
            return lease
        unpooled = np.empty(nbytes, np.uint8)
        self.set_aside(nbytes)
        weakref.finalize(unpooled, self.take_back, nbytes).atexit = False
        return unpooled

    def scratch(self, nbytes: int) -> tuple[Bytes, int]:
        """Lend bytes to one call of a kernel on this thread, with the address of their first whole cache line.

        The caller holds the bytes during that call. The thread's next call may be lent the same ones.
        """
        kept = self._scratch
        if 0 < nbytes <= kept.nbytes:
            return kept.held
        memory = self.take(nbytes)
        held = memory, -(-memory.ctypes.data // CACHE_LINE) * CACHE_LINE
        if nbytes <= min(KEPT_SCRATCH_BYTES, self._limit):
            kept.held, kept.nbytes = held, nbytes
        return held

    def empty(self, spec: TensorSpec) -> Array:
        """Return an uninitialised array, for a spec with no gaps."""
        storage = self.take(spec.nbytes) if spec.nbytes >= POOLED_BYTES else None
        return np.ndarray(spec.shape, spec.dtype, storage, 0, spec.byte_strides)

    def is_pinned(self, address: int) -> bool:
        return any(start <= address < start + size for start, size in self._pinned.copy().items())

    def set_aside(self, nbytes: int) -> None:
        """Make room for memory that comes from elsewhere, until it is taken back."""
        with bookkeeping:
            self._set_aside += nbytes
        self.trim()

    def take_back(self, nbytes: int) -> None:
        self._taken_back.append(nbytes)

    @contextlib.contextmanager
    def room_for(self, nbytes: int) -> Iterator[None]:
        self.set_aside(nbytes)
        try:
            yield
        finally:
            self.take_back(nbytes)

    def trim(self, idle_seconds: float = IDLE_SECONDS) -> None:
        """Free idle blocks that are too old, or for which there is no room."""
        oldest = time.monotonic() - idle_seconds if idle_seconds else float("inf")
        while self._drop_one(oldest):  # The block's memory is freed here, outside the lock.
            pass

    def _drop_one(self, oldest: float) -> _Block | None:
        with bookkeeping:
            self._collect()
            if not self._idle or (self._idle[0][0] > oldest and self._within_limit()):
                return None
            _, block = self._idle.pop(0)
            self.total_bytes -= block.memory.nbytes
            self._pinned.pop(block.memory.ctypes.data, None)
            return block

    def _within_limit(self) -> bool:
        return self.total_bytes + self._set_aside <= self._limit

    def _collect(self) -> None:
        while self._returned:
            self._idle.append((time.monotonic(), self._returned.popleft()))
        while self._taken_back:
            self._set_aside -= self._taken_back.popleft()

    def _reused(self, size: int, pinned: bool) -> _Block | None:
        with bookkeeping:
            self._collect()
            for at, (_, block) in reversed(list(enumerate(self._idle))):
                if (block.memory.nbytes, block.pinned) == (size, pinned):
                    return self._idle.pop(at)[1]
        return None

    def _new(self, size: int, pin: Pin | None) -> _Block | None:
        with self.room_for(size):
            if not self._within_limit() or (buffer := (pin or aligned_bytes)(size)) is None:
                return None
            memory = np.frombuffer(buffer, np.uint8, size)
            with bookkeeping:
                self.total_bytes += size
                if pin:
                    self._pinned[memory.ctypes.data] = size
            return _Block(memory, pinned=pin is not None)


# Calls made in process use this pool for their results, temporary tensors, and copies to and from GPUs.
host_buffers = BufferPool(256 << 20)
