"""What each thread of a team runs, with no Python.

while (start := the next unit, which it moves on by a piece) < units:
    kernel(*arguments, start, min(start + piece, units))
"""

import ctypes

from llvmlite import ir

from .code import I64, Code, Value
from .compiler import KERNEL_TYPE

_BOUND_ARGUMENTS = len(KERNEL_TYPE.args) - 2


class Order(ctypes.Structure):
    _fields_ = (
        ("next_unit", ctypes.c_int64),
        ("piece_length", ctypes.c_int64),
        ("units", ctypes.c_int64),
        ("kernel", ctypes.c_int64),
        ("arguments", ctypes.c_int64 * _BOUND_ARGUMENTS),
    )


def write_piece_taker(builder: ir.IRBuilder, order_address: ir.Value) -> None:
    code = Code(builder, stop_flag=I64(0))  # only the kernel reads the flag
    order = Value(code, order_address)
    piece_length, units, kernel, *arguments = (code.load(order + at, I64) for at in range(8, ctypes.sizeof(Order), 8))
    next_unit = builder.inttoptr(order_address, I64.as_pointer())
    with code.loop(0, units, piece_length):  # one thread may have to take every piece
        start = Value(code, builder.atomic_rmw("add", next_unit, piece_length.raw, "monotonic"))
        with code.when(start < units):
            words = [*arguments, start, (start + piece_length).min(units)]
            builder.call(builder.inttoptr(kernel.raw, KERNEL_TYPE.as_pointer()), [word.raw for word in words])
    builder.ret(I64(0))
