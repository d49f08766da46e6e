"""This module keeps a client's regions. Each is a locked file, which has a name only until the service opens it."""

import collections
import contextlib
import fcntl
import math
import mmap
import os
import threading
import weakref
from collections.abc import Iterator

import numpy as np
from numpy.typing import NDArray

from opserve_core.wire.shared_files import FOLDER, new_name

from ..errors import OpserveError

_LEAST_BYTES = 1 << 20
_MOST_IDLE, _MOST_IDLE_BYTES = 6, 512 << 20
_MOST_LENT = 16  # Further results are copied, so that keeping many cannot use up the service's regions.

_forks = 0


def _note_fork() -> None:
    global _forks
    _forks += 1


os.register_at_fork(before=_note_fork)


class OwnedRegion:
    """This is a mapped file in shared memory. Its lock tells the service that the client still wants it."""

    def __init__(self, nbytes: int) -> None:
        # Sizes are rounded up, so that similar calls share regions.
        step = max(_LEAST_BYTES, 1 << max(0, nbytes.bit_length() - 4))
        self.nbytes, self.name = max(1, math.ceil(nbytes / step)) * step, new_name()
        try:
            self._file = os.open(FOLDER, os.O_TMPFILE | os.O_RDWR)
            weakref.finalize(self, os.close, self._file)
            os.fchmod(self._file, 0o660)  # A sidecar's user may differ, but must share the group.
            fcntl.flock(self._file, fcntl.LOCK_SH)
            os.posix_fallocate(self._file, 0, self.nbytes)  # Otherwise a write to a full folder kills the process.
            self.mapping = mmap.mmap(self._file, self.nbytes)
        except OSError as error:
            message = f"{FOLDER} cannot hold {self.nbytes} more bytes ({error.strerror})"
            advice = "make it larger, as with Docker's --shm-size, or leave out shared_memory"
            raise OpserveError(f"{message}; {advice}", "out_of_memory") from None

    @contextlib.contextmanager
    def named(self) -> Iterator[None]:
        """Give the file a name for as long as the service needs to open it."""
        path = FOLDER / self.name
        # Any `src_dir_fd` makes Python follow the link in /proc, and an absolute path then ignores it.
        os.link(f"/proc/self/fd/{self._file}", path, src_dir_fd=self._file)
        try:
            yield
        finally:
            path.unlink(missing_ok=True)

    def give_up(self) -> None:
        """Unlock the region, so that the service forgets it. Arrays that view it stay valid."""
        fcntl.flock(self._file, fcntl.LOCK_UN)


class RegionPool:
    """This holds one process's regions. A failed call's are never reused, as the service may still write to them."""

    def __init__(self) -> None:
        self._lock, self._process = threading.Lock(), os.getpid()
        self._idle: list[OwnedRegion] = []  # They are all registered, and the oldest is first.
        self._lent: set[OwnedRegion] = set()
        # The garbage collector may return a region while the lock is held, so returned regions first join a queue.
        self._returned: collections.deque[OwnedRegion] = collections.deque()

    def take(self, nbytes: int) -> OwnedRegion | None:
        with self._lock:
            self._collect()
            fitting = [region for region in self._idle if nbytes <= region.nbytes <= max(_LEAST_BYTES, 2 * nbytes)]
            if fitting:
                self._idle.remove(fitting[-1])
            return fitting[-1] if fitting else None

    def put_back(self, region: OwnedRegion) -> None:
        self._returned.append(region)
        with self._lock:
            self._collect()

    def _collect(self) -> None:
        while self._returned:
            self._idle.append(self._returned.popleft())
        while len(self._idle) > _MOST_IDLE or sum(region.nbytes for region in self._idle) > _MOST_IDLE_BYTES:
            self._idle.pop(0).give_up()

    def lend(self, region: OwnedRegion, nbytes: int) -> NDArray[np.uint8]:
        """Return a region's first bytes. The region is not reused while any array views them."""
        lease = np.frombuffer(region.mapping, np.uint8, nbytes)
        if nbytes < _LEAST_BYTES or len(self._lent) >= _MOST_LENT:
            lease = lease.copy()
            self.put_back(region)
        else:
            self._lent.add(region)
            weakref.finalize(lease, self._end_loan, region, _forks).atexit = False
        return lease

    def _end_loan(self, region: OwnedRegion, forks_before: int) -> None:
        is_ours = region in self._lent and os.getpid() == self._process
        self._lent.discard(region)
        if is_ours and forks_before == _forks:
            self._returned.append(region)
        elif is_ours:  # A forked child may still hold the results.
            region.give_up()

    def clear(self) -> None:
        with self._lock:
            self._collect()
            regions, self._idle, self._lent = [*self._idle, *self._lent.copy()], [], set()
        for region in regions:
            region.give_up()
