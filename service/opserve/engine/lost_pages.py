"""This module lets the server survive a shared file that its owner shrinks.

Touching a lost page raises SIGBUS, which would end the process.

A compiled handler puts private memory in that mapping's place and marks it as lost, so the kernel that met it runs on:

    for watch in table:
        if watch.start <= the fault's address < watch.start + watch.length:
            watch.is_lost = True
            mmap(watch.start, watch.length, anonymous)
            return
    give the signal back to the earlier handler
"""

import ctypes
import functools
import mmap
import signal
from typing import Any

from opserve_kernels.api import compile_native

MOST_WATCHES = 4096

_SA_SIGINFO, _MAP_FIXED, _MAP_NORESERVE = 4, 0x10, 0x4000  # These are Linux's values.
_FAULT_ADDRESS_OFFSET = 16  # This is the offset of si_addr in siginfo_t.


class WatchedMapping(ctypes.Structure):
    _fields_ = (("start", ctypes.c_int64), ("length", ctypes.c_int64), ("is_lost", ctypes.c_int64))

    def end(self) -> None:
        self.length = 0


class _SignalAction(ctypes.Structure):
    _fields_ = (
        ("handler", ctypes.c_void_p),
        ("mask", ctypes.c_uint8 * 128),
        ("flags", ctypes.c_int),
        ("restorer", ctypes.c_void_p),
    )


_table = (WatchedMapping * MOST_WATCHES)()
_earlier_action = _SignalAction()


def _write_handler(code: Any, _signal: Any, details: Any, _context: Any) -> None:
    libc = ctypes.CDLL(None)

    def call(name: str, *arguments: Any) -> None:
        code.call_address(ctypes.cast(libc[name], ctypes.c_void_p).value, *arguments)

    fault, first = code.load(details + _FAULT_ADDRESS_OFFSET), ctypes.addressof(_table)
    with code.loop(first, first + ctypes.sizeof(_table), ctypes.sizeof(WatchedMapping)) as watch:
        start, length, is_lost_at = code.load(watch), code.load(watch + 8), watch + 16
        with code.when((fault - start).within(length)):
            code.store(is_lost_at, code.integer(1))
            flags = mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS | _MAP_FIXED | _MAP_NORESERVE
            call("mmap", start, length, mmap.PROT_READ | mmap.PROT_WRITE, flags, -1, 0)
            code.leave()
    call("sigaction", int(signal.SIGBUS), ctypes.addressof(_earlier_action), 0)
    call("raise", int(signal.SIGBUS))


@functools.cache
def install_handler() -> object:
    """Install the handler, and return the object that keeps its code in memory."""
    address, free = compile_native(_write_handler, argument_count=3)
    action = _SignalAction(handler=address, flags=_SA_SIGINFO)
    ctypes.CDLL(None).sigaction(signal.SIGBUS, ctypes.byref(action), ctypes.byref(_earlier_action))
    return free


def watch(start: int, length: int) -> WatchedMapping:
    """Start watching a mapping. Call this from one thread at a time, and end the watch before the mapping goes."""
    free: WatchedMapping = next(entry for entry in _table if not entry.length)
    free.start, free.is_lost = start, False
    free.length = length
    return free
