"""What each thread of a team runs, with no Python.

while (start := the next unit, which it moves on by a piece) < units:
    kernel(*arguments, start, min(start + piece, units))
"""

import ctypes

from .code import I64, Code, Value
from .compiler import KERNEL_ARGUMENTS

_BOUND_ARGUMENTS = KERNEL_ARGUMENTS - 2


class Order(ctypes.Structure):
    _fields_ = (
        ("next_unit", ctypes.c_int64),
        ("piece_length", ctypes.c_int64),
        ("units", ctypes.c_int64),
        ("kernel", ctypes.c_int64),
        ("arguments", ctypes.c_int64 * _BOUND_ARGUMENTS),
    )


def write_piece_taker(code: Code, order: Value) -> None:
    piece_length, units, kernel, *arguments = (code.load(order + at) for at in range(8, ctypes.sizeof(Order), 8))
    next_unit = order.cast("inttoptr", I64.as_pointer())
    with code.loop(0, units, piece_length):  # one thread may have to take every piece
        start = code.emit("atomic_rmw", "add", next_unit, piece_length, "monotonic")
        with code.when(start < units):
            code.call_address(kernel, *arguments, start, (start + piece_length).min(units))
