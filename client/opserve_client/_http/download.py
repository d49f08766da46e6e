"""This module gathers a reply's bytes in the one buffer that the result's arrays will view."""

import collections
import weakref

import numpy as np
from numpy.typing import NDArray

from opserve_core.pieces.progress import Progress

_REUSED_BYTES = range(1 << 20, (256 << 20) + 1)


class SpareBuffer:
    """This keeps one large reply's memory for the next, because page faults cost as much as receiving does."""

    def __init__(self) -> None:
        self._idle: collections.deque[NDArray[np.uint8]] = collections.deque(maxlen=1)

    def take(self, nbytes: int) -> NDArray[np.uint8]:
        if nbytes not in _REUSED_BYTES:
            return np.empty(nbytes, np.uint8)
        try:
            block = self._idle.pop()
        except IndexError:
            block = np.empty(0, np.uint8)
        if not nbytes <= block.nbytes <= 2 * nbytes:
            block = np.empty(nbytes, np.uint8)
        # It goes through a memoryview, so that views refer to the lease and not to the block behind it.
        lease = np.frombuffer(block.data, np.uint8, nbytes)
        weakref.finalize(lease, self._idle.append, block).atexit = False
        return lease


class Download:
    """This collects one reply's chunks, and reports its progress."""

    def __init__(self, length: str | None, spare: SpareBuffer, progress: Progress | None) -> None:
        self.total = None if length is None else int(length)
        self._buffer, self._filled = spare.take(self.total or 0), 0
        self._progress = progress

    def add(self, chunk: bytes) -> None:
        start, end = self._filled, self._filled + len(chunk)
        if end > len(self._buffer):  # A proxy has dropped the length.
            self._buffer = np.concatenate([self._buffer[:start], np.empty(end, np.uint8)])
        self._buffer.data[start:end], self._filled = chunk, end
        if self._progress:
            self._progress("received", end, self.total)

    def body(self) -> NDArray[np.uint8]:
        return self._buffer[: self._filled]
