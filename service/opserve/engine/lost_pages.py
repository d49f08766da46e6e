"""Surviving a shared file that its owner shrinks. Touching a lost page raises SIGBUS, which would end the process.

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

MOST_WATCHES = 4096

_SA_SIGINFO, _MAP_FIXED, _MAP_NORESERVE = 4, 0x10, 0x4000  # on Linux
_FAULT_ADDRESS_OFFSET = 16  # in siginfo_t


class Watch(ctypes.Structure):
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


_table = (Watch * MOST_WATCHES)()
_earlier_action = _SignalAction()


def _write_handler(builder: Any, _signal: Any, details: Any, _context: Any) -> None:
    from llvmlite import ir

    from opserve_kernels.cpu.jit.code import I64, Code, Value, Variable

    code, libc = Code(builder, stop_flag=I64(0)), ctypes.CDLL(None)

    def call(name: str, *arguments: Any) -> None:
        address = I64(ctypes.cast(libc[name], ctypes.c_void_p).value)
        function = builder.inttoptr(address, ir.FunctionType(I64, [I64] * len(arguments)).as_pointer())
        builder.call(function, [value.raw for value in code.unify(*arguments)])

    fault = code.load(Value(code, details) + _FAULT_ADDRESS_OFFSET, I64)
    first, is_ours = ctypes.addressof(_table), Variable(code.constant(I64, 0))
    with code.loop(first, first + ctypes.sizeof(_table), ctypes.sizeof(Watch)) as watch:
        start, length, is_lost_at = code.load(watch, I64), code.load(watch + 8, I64), watch + 16
        with code.when((fault - start).within(length)):
            is_ours.value = code.constant(I64, 1)
            code.store(is_lost_at, is_ours.value)
            flags = mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS | _MAP_FIXED | _MAP_NORESERVE
            call("mmap", start, length, mmap.PROT_READ | mmap.PROT_WRITE, flags, -1, 0)
    with code.when(is_ours.value.equals(0)):
        call("sigaction", int(signal.SIGBUS), ctypes.addressof(_earlier_action), 0)
        call("raise", int(signal.SIGBUS))
    builder.ret(I64(0))


@functools.cache
def install_handler() -> object:
    """Gives what keeps it in memory."""
    from opserve_kernels.cpu.jit.compiler import compile_function  # on demand, as LLVM is slow to load
    from opserve_kernels.forks import compiling

    with compiling:
        address, free = compile_function(_write_handler, argument_count=3)
    action = _SignalAction(handler=address, flags=_SA_SIGINFO)
    ctypes.CDLL(None).sigaction(signal.SIGBUS, ctypes.byref(action), ctypes.byref(_earlier_action))
    return free


def watch(start: int, length: int) -> Watch:
    """For one thread at a time. End the watch before the mapping goes."""
    free: Watch = next(entry for entry in _table if not entry.length)
    free.start, free.is_lost = start, False
    free.length = length
    return free
