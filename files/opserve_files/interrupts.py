"""This module ends a command on a signal: it cleans up, and then exits at once.

No exception is raised, as a library could swallow it, and it could cut the cleaning itself short.
"""

import contextlib
import os
import signal
import threading
from collections.abc import Callable, Iterator

_HARMLESS = {"SIGCHLD", "SIGCONT", "SIGINFO", "SIGTSTP", "SIGTTIN", "SIGTTOU", "SIGURG", "SIGWINCH"}
_NOT_CATCHABLE = {"SIGKILL", "SIGSTOP"}
_CRASHES = {"SIGBUS", "SIGFPE", "SIGILL", "SIGSEGV"}  # A handler in Python would return to the fault for ever.

_cleanups: list[Callable[[], None]] = []
_received: list[int] = []
_uninterrupted_steps = 0


def _end_if_asked() -> None:
    global _uninterrupted_steps
    if not _received or _uninterrupted_steps:
        return
    _uninterrupted_steps += 1  # A second Ctrl-C must wait.
    for clean_up in _cleanups:
        with contextlib.suppress(OSError):  # The terminal may be gone.
            clean_up()
    os._exit(128 + _received[0])


def _receive(number: int, _frame: object) -> None:
    _received.append(number)
    _end_if_asked()


@contextlib.contextmanager
def ending_on_signals() -> Iterator[None]:
    """Handle every signal that would end the process. One that is ignored, as under `nohup`, stays so."""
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
    """Make a signal wait for the end of this step. Only the main thread is ever interrupted."""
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
def cleaned_up_by(clean_up: Callable[[], None]) -> Iterator[None]:
    """Call a function at the end, as `finally` would, and also if a signal ends the process."""
    _cleanups.append(clean_up)
    try:
        yield
    finally:
        with uninterrupted():
            _cleanups.remove(clean_up)
            clean_up()
