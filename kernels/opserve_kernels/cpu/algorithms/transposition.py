"""This algorithm copies integers from one memory order to another, by transposing squares of vectors.

A row is the axis along which the output's cells adjoin, and a column the one along which the input's do.
`lowering/order.py` copies every type as integers.
"""

import math
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

from opserve_core.arrays.dtypes import INTEGER_DTYPES, Dtype
from opserve_core.arrays.specs import Array
from opserve_core.operators.operands import Operation
from opserve_core.operators.problem import Problem
from opserve_kernels.runtime.buffers import BufferPool
from opserve_kernels.runtime.threads import run_split

from ..jit.code import Code, Value
from ..jit.compiler import BoundKernel
from ..jit.elements import Element
from ..jit.packing import Packed, address_of, unpack
from ..windows import address_at, piece
from .costs import nanoseconds
from .schedule import Blueprint, Schedule

SQUARE_ROW_BYTES = 16  # Every processor interleaves two vectors of this size in one instruction.
UNIT_ROWS, UNIT_ROW_BYTES = (
    256,
    512,
)  # With longer rows, the lines of the input leave the cache before they are used up.
SCATTERING = 2


class TranspositionSizes(NamedTuple):
    """These are integers when planned, and run-time values inside the kernel. Strides count bytes."""

    lengths: tuple[Any, ...] = (0,) * 5  # The last two count the rows and the columns.
    source: tuple[Any, ...] = (0,) * 5
    target: tuple[Any, ...] = (0,) * 5
    unit_rows: Any = 1
    unit_columns: Any = 1

    def grid(self) -> list[Any]:
        *planes, rows, columns = self.lengths
        return [
            (columns + self.unit_columns - 1) // self.unit_columns,
            *planes,
            (rows + self.unit_rows - 1) // self.unit_rows,
        ]


def _side(dtype: Dtype) -> int:
    return max(4, SQUARE_ROW_BYTES // dtype.itemsize)


def _transposed(vectors: Sequence[Value]) -> list[Value]:
    """Transpose a square, by interleaving the first half of its vectors with the second, once for each doubling."""
    square, side, half = list(vectors), len(vectors), len(vectors) // 2
    for _ in range(side.bit_length() - 1):
        pairs = [square[at].joined(square[at + half]) for at in range(half)]
        square = [
            pair.pick(first + lane // 2 + lane % 2 * side for lane in range(side))
            for pair in pairs
            for first in (0, half)
        ]
    return square


def write_transposition_kernel(dtype: Dtype, code: Code, numbers: Value, *arguments: Value) -> None:
    source, target, _, _, start, stop = arguments
    sizes, side, cell = unpack(code, numbers, TranspositionSizes()), _side(dtype), Element(code, dtype)
    *_, rows, columns = sizes.lengths
    with code.odometer(start, stop, sizes.grid()) as (column_block, *plane, row_block):
        code.return_if_stopped()
        with (
            code.loop(*piece(row_block, sizes.unit_rows, rows), side) as row,
            code.loop(*piece(column_block, sizes.unit_columns, columns), side) as column,
        ):
            corner = [*plane, row.min(rows - side), column.min(columns - side)]  # The last squares step back.
            read, written = address_at(source, sizes.source, corner), address_at(target, sizes.target, corner)
            square = [code.load(read + at * sizes.source[-1], cell.stored, side) for at in range(side)]
            for at, vector in enumerate(_transposed(square)):
                code.store(written + at * sizes.target[-2], vector)


def transposition(problem: Problem, specialise: bool) -> Schedule | None:
    if not (specialise and problem.arithmetic and problem.arithmetic.operation is Operation.ASTYPE):
        return None
    source, target = problem.volume("input"), problem.volume("output")
    if (
        source.dtype != target.dtype
        or source.dtype not in INTEGER_DTYPES
        or 1 not in {*source.strides} & {*target.strides}
    ):
        return None
    side, last = _side(source.dtype), [source.strides.index(1), target.strides.index(1)]
    if last[0] == last[1] or min(source.shape[at] for at in last) < side:
        return None
    order = [at for at in range(5) if at not in last] + last
    per_axis = source.shape, source.byte_strides, target.byte_strides
    lengths, source_strides, target_strides = (tuple(entries[at] for at in order) for entries in per_axis)
    sizes = TranspositionSizes(
        lengths, source_strides, target_strides, UNIT_ROWS, UNIT_ROW_BYTES // source.dtype.itemsize
    )
    squares = math.prod(sizes.lengths[:3]) * math.prod(math.ceil(length / side) for length in sizes.lengths[3:])
    cost = nanoseconds(squares * side * (8 + 2 * side.bit_length()), [source, target], SCATTERING)
    packed, units = Packed(sizes), math.prod(sizes.grid())

    def run(kernels: Sequence[BoundKernel], arrays: Mapping[str, Array], buffers: BufferPool) -> None:
        addresses = address_of(arrays["input"]), address_of(arrays["output"])
        run_split(partial(kernels[0], packed.address, *addresses, 0, 0), units, cost)

    return Schedule([Blueprint(write_transposition_kernel, source.dtype)], run, cost)
