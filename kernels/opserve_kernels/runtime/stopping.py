"""This module lets another thread end a call early, when nobody wants its result any more."""

import contextlib
import ctypes
from collections.abc import Iterator
from contextvars import ContextVar


class Stopped(Exception):
    """The call's flag was raised. Its outputs hold no result."""


class StopFlag:
    """A stop flag is one byte, which compiled kernels poll as they run."""

    def __init__(self) -> None:
        self._raised = ctypes.c_bool()
        self.address = ctypes.addressof(self._raised)

    def stop(self) -> None:
        self._raised.value = True

    def check(self) -> None:
        if self._raised.value:
            raise Stopped

    @contextlib.contextmanager
    def watched(self) -> Iterator[None]:
        """Return a context in which this thread's calls obey this flag."""
        token = _watched.set(self)
        try:
            yield
        finally:
            _watched.reset(token)


_NEVER_RAISED = StopFlag()
_watched = ContextVar("stop_flag", default=_NEVER_RAISED)
current_stop_flag = _watched.get
