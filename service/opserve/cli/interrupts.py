"""Ending on a signal: tidy up, then exit at once.

No exception is raised, as a library could swallow it, and it could cut the tidying itself short.
"""

import contextlib
import os
import signal
import threading
from collections.abc import Callable, Iterator

_HARMLESS = {"SIGCHLD", "SIGCONT", "SIGINFO", "SIGTSTP", "SIGTTIN", "SIGTTOU", "SIGURG", "SIGWINCH"}
_NOT_CATCHABLE = {"SIGKILL", "SIGSTOP"}
_CRASHES = {"SIGBUS", "SIGFPE", "SIGILL", "SIGSEGV"}  # a handler in Python would return to the fault for ever

_tidiers: list[Callable[[], None]] = []
_received: list[int] = []
_uninterrupted_steps = 0


def _end_if_asked() -> None:
    global _uninterrupted_steps
    if not _received or _uninterrupted_steps:
        return
    _uninterrupted_steps += 1  # against a second Ctrl-C
    for tidy in _tidiers:
        with contextlib.suppress(OSError):  # the terminal may be gone
            tidy()
    os._exit(128 + _received[0])


def _receive(number: int, _frame: object) -> None:
    _received.append(number)
    _end_if_asked()


@contextlib.contextmanager
def ending_on_signals() -> Iterator[None]:
    """A signal that is ignored, as under `nohup`, stays so."""
    left_alone = {getattr(signal, name, None) for name in _HARMLESS | _NOT_CATCHABLE | _CRASHES}
    earlier_handlers = {
        number: signal.signal(number, _receive)
        for number in signal.valid_signals() - left_alone
        if signal.getsignal(number) in (signal.SIG_DFL, signal.default_int_handler)
    }
    try:
        yield
    finally:
        for number, handler in earlier_handlers.items():
            signal.signal(number, handler)


@contextlib.contextmanager
def uninterrupted() -> Iterator[None]:
    """A signal waits for the end of this step. Only the main thread is ever interrupted."""
    global _uninterrupted_steps
    if threading.current_thread() is not threading.main_thread():
        yield
        return
    _uninterrupted_steps += 1
    try:
        yield
    finally:
        _uninterrupted_steps -= 1
        _end_if_asked()


@contextlib.contextmanager
def tidied_by(tidy: Callable[[], None]) -> Iterator[None]:
    """Like `finally`, but also for a signal."""
    _tidiers.append(tidy)
    try:
        yield
    finally:
        with uninterrupted():
            _tidiers.remove(tidy)
            tidy()
