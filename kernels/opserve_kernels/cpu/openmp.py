"""This module runs kernels on another library's OpenMP threads.

Between that library's own calls its threads spin, on the very cores that ours would need. So they are given the work,
which also spares the wait for a sleeping thread.
"""

import ctypes
import functools
from collections.abc import Callable

from opserve_kernels.runtime.threads import Task, taking_pieces

from .jit.code import I64, Code, Value
from .jit.compiler import KERNEL_ARGUMENTS, compile_function

LEAST_COST_OF_A_KERNEL = 6_000  # This counts nanoseconds, for each thread.
LEAST_COST_OF_PYTHON = 25_000  # Each thread must first get the GIL.

# OpenMP ends and makes threads whenever a team's size changes. So all are called, and the spare ones find no work.
_WHOLE_TEAM = 0

_Work = ctypes.CFUNCTYPE(None, ctypes.c_void_p)
# It takes the work, its argument, the number of threads, and flags. Every OpenMP runtime on Unix has it under GCC's
# name.
_Parallel = ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_void_p, ctypes.c_uint, ctypes.c_uint)


class _Order(ctypes.Structure):
    _fields_ = (
        ("next_unit", ctypes.c_int64),
        ("piece_length", ctypes.c_int64),
        ("units", ctypes.c_int64),
        ("kernel", ctypes.c_int64),
        ("arguments", ctypes.c_int64 * (KERNEL_ARGUMENTS - 2)),  # These are all but `start` and `stop`.
    )


def _write_piece_taker(code: Code, order: Value) -> None:
    """Emit the function that each thread runs, which uses no Python.

    while (start := the next unit, which it moves on by a piece) < units:
        kernel(*arguments, start, min(start + piece, units))
    """
    piece_length, units, kernel, *arguments = (code.load(order + at) for at in range(8, ctypes.sizeof(_Order), 8))
    next_unit = order.cast("inttoptr", I64.as_pointer())
    with code.loop(0, units, piece_length):  # One thread may have to take every piece.
        start = code.emit("atomic_rmw", "add", next_unit, piece_length, "monotonic")
        with code.when(start < units):
            code.call_address(kernel, *arguments, start, (start + piece_length).min(units))


class OpenMpTeam:
    def __init__(self, library_path: str, count_threads: Callable[[], int]) -> None:
        """Find the OpenMP of a library that is already loaded. Raise `AttributeError` if it has none."""
        self._parallel = _Parallel(("GOMP_parallel", ctypes.CDLL(library_path)))
        self._count_threads = count_threads
        self._piece_taker, self._keeps_it_in_memory = compile_function(_write_piece_taker, argument_count=1)

    def run(self, task: Task, units: int, cost: float, most_threads: int) -> None:
        is_kernel = isinstance(task, functools.partial)
        least_cost = LEAST_COST_OF_A_KERNEL if is_kernel else LEAST_COST_OF_PYTHON
        threads = min(self._count_threads(), most_threads, units, int(cost / least_cost))
        if threads < 2:
            task(0, units)
        elif isinstance(task, functools.partial):
            kernel = ctypes.c_void_p.from_buffer(task.func).value  # type: ignore[arg-type]
            # The shares are equal, as in the library's own calls, so that a thread finds its input in its own cache.
            order = _Order(0, -(-units // threads), units, kernel, task.args)
            self._parallel(self._piece_taker, ctypes.addressof(order), _WHOLE_TEAM, 0)
        else:
            self._run_python(taking_pieces(task, units, threads), threads)

    def _run_python(self, take_pieces: Callable[[], None], threads: int) -> None:
        errors: list[BaseException] = []
        places = iter(range(threads))

        def work(_: int) -> None:
            try:
                if next(places, None) is not None:
                    take_pieces()
            except BaseException as error:  # No exception can pass through OpenMP.
                errors.append(error)

        self._parallel(_Work(work), None, _WHOLE_TEAM, 0)
        for error in errors:
            raise error
