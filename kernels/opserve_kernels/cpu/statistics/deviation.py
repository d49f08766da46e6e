"""This module computes a window's standard deviation, from its number of cells, their sum, and that of their squares.

Small integers are summed exactly. Other cells would cancel, so a state measures them from one of them, its origin:

    state      count, origin, sum(x - origin), sum((x - origin) ** 2)
    merging    moves the second state's sums to the first one's origin, which takes no division

Nothing is ever taken out of such a state, so a spike or a NaN changes only the windows that hold it.
"""

import math
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np

from opserve_core.arrays.dtypes import FLOAT_DTYPES, Dtype
from opserve_core.operators.problem import Problem

from ..jit.code import F32, F64, I32, Code, Value
from ..jit.elements import Element
from ..jit.machine import machine
from ..windows import Windows
from .base import State, Statistic

_INT32, _INT64, _FLOAT64 = map(np.dtype, ("int32", "int64", "float64"))
# For windows of small integers that are no larger, float64 holds the sum of the squares exactly.
MOST_SUMMED_TAPS = 1 << 19


def _as_float64(integers: Value) -> Value:
    """Convert integers below 2^51. Without AVX-512, no instruction converts a vector of 64-bit ones."""
    return integers.as_float64() if integers.scalar.width == 64 and integers.lanes else integers.cast("sitofp", F64)


@dataclass(frozen=True, kw_only=True)
class Deviation(Statistic):
    # These are the types of the exact sums of small integers, and of their squares. Without them there is an origin.
    sums: tuple[Dtype, ...] = ()
    spread_bits: int = 64  # The count times the sum of the squares has at most this many, rounded up.
    # Exact sums have no count. It is that of the cells that are not missing, or else of the window's shape.
    counts_shapes: bool = False  # Padding cuts some windows short, and no cell is missing.
    counts_padding: bool = False

    @classmethod
    def of(cls, problem: Problem) -> Self:
        deviation, taps = super().of(problem), problem.taps_per_window
        is_whole = all(
            axis.overhang <= axis.after if problem.padding_mode else not (axis.before or axis.overhang)
            for axis in problem.axes
        )
        # `Windows.sizes` counts only windows that have no dilation.
        has_count = is_whole or problem.missing or all(axis.dilation == 1 for axis in problem.axes)
        if not (deviation._has_small_integers and has_count and taps <= MOST_SUMMED_TAPS):
            return deviation
        most = 2 ** (8 * deviation.dtype.itemsize) - 1
        return replace(
            deviation,
            sums=tuple(_INT32 if taps * term < 2**31 else _INT64 for term in (most, most**2)),
            spread_bits=next((bits for bits in (31, 53) if (taps * most) ** 2 < 2**bits), 64),
            counts_shapes=not (is_whole or problem.missing),
            counts_padding=bool(problem.padding_mode),
        )

    @property
    def _has_small_integers(self) -> bool:
        return self.dtype not in FLOAT_DTYPES and self.dtype.itemsize <= 2

    @property
    def _origin_dtype(self) -> Dtype:
        """Return float64, except for the integers that it cannot hold."""
        return self.dtype if self.dtype.itemsize == 8 else _FLOAT64

    @property
    def parts(self) -> tuple[Dtype, ...]:
        return self.sums or (_FLOAT64, self._origin_dtype, _FLOAT64, _FLOAT64)

    @property
    def padding(self) -> float:
        return 0

    @property
    def has_neutral_cell(self) -> bool:
        return bool(self.sums)

    @property
    def can_subtract(self) -> bool:
        return bool(self.sums)

    @property
    def reads_lengths(self) -> bool:
        return self.counts_shapes

    @property
    def most_lane_bytes(self) -> int:
        return 4 if self.sums else 8

    @staticmethod
    def alone(origin: Value, count: int = 1) -> State:
        """Return the state of one cell, which is its own origin, or with a `count` of 0 that of none."""
        zero = origin.code.constant(F64, -0.0, origin.lanes)  # Adding this zero changes nothing, so LLVM drops it.
        return [origin.code.constant(F64, count, origin.lanes), origin, zero, zero]

    def empty(self, code: Code, lanes: int) -> State:
        if self.sums:
            return super().empty(code, lanes)
        return self.alone(code.constant(Element(code, self._origin_dtype).working, 0, lanes), count=0)

    def lift(self, cells: Value, positions: Value) -> State:
        element = Element(cells.code, self.dtype)
        if self.sums:
            wide = element.extended(cells, I32)
            square = wide * wide
            return self.kept([wide, square if self.sums[1] == _INT32 else square.as_count()])
        if element.is_real or element.size == 8:
            return self.alone(cells.resized(F64) if element.is_real else cells)
        return self.alone(cells.cast("uitofp" if element.is_unsigned else "sitofp", F64))

    def _difference(self, to: Value, origin: Value) -> Value:
        if to.is_real:
            return to - origin
        is_below = Element(to.code, self.dtype).greater(origin, to)
        distance = is_below.select(origin - to, to - origin).cast("uitofp", F64)
        return is_below.select(0 - distance, distance)

    def sums_from(self, origin: Value, state: State) -> list[Value]:
        """Return a state's two sums, measured from another origin."""
        count, own_origin, total, squares = state
        shift = self._difference(own_origin, origin)
        moved_total = total.plus_product(count, shift)
        return [moved_total, squares.plus_product(shift, total + moved_total)]

    def merge(self, first: State, second: State) -> State:
        if self.sums:
            return [one + other for one, other in zip(first, second, strict=True)]
        origin = (first[0] > 0).select(first[1], second[1])
        total, squares = self.sums_from(origin, second)
        return [first[0] + second[0], origin, first[2] + total, first[3] + squares]

    def merge_instructions(self, lanes: int) -> float:
        return self.registers(lanes) * (1 if self.sums else 2 if self._origin_dtype == _FLOAT64 else 6)

    def _count(self, windows: Windows, scalar: Any) -> Value:
        """Return how many cells the exact sums hold."""
        if windows.counted is not None:
            return windows.counted.resized(I32).cast("sitofp", scalar)
        if not self.counts_shapes:
            whole_count: Value = windows.parameters.whole_count
            return whole_count.cast("sitofp", scalar)
        shared, own = windows.sizes(int(self.counts_padding))
        return own.resized(I32).cast("sitofp", scalar) * shared.cast("sitofp", scalar)

    def _count_and_spread(self, state: State, windows: Windows) -> tuple[Value, Value]:
        """Return the number of cells, and its product with the sum of their squared deviations."""
        if not self.sums:
            count, origin, total, squares = state
            spread = count * squares - total * total
            # A cell that is not finite gives NaN, even if it is alone.
            return count, (spread < 0).select(0, spread) + self._difference(origin, origin)
        if self.spread_bits == 31 and self._finishes_in_float32:
            count = self._count(windows, F32)
            return count, (state[1] * count.cast("fptosi", I32) - state[0] * state[0]).cast("sitofp", F32)
        count, (total, squares) = self._count(windows, F64), map(_as_float64, state)
        if self.spread_bits == 64:  # Measured from a whole number near the mean, the sums are small and still exact.
            centre = (total / count.max(1)).rounded().as_float64()
            squares, total = squares - centre * (total + total - count * centre), total - count * centre
        return count, count * squares - total * total

    @property
    def _finishes_in_float32(self) -> bool:
        """Return whether the quotient and its root take float32, which is quicker, and has room for small integers."""
        return self._has_small_integers and self.result_dtype == np.float32

    def finish(self, state: State, windows: Windows) -> list[Value]:
        scalar = F32 if self._finishes_in_float32 else F64
        count, spread = (value.resized(scalar) for value in self._count_and_spread(state, windows))
        freedom = count - windows.parameters.ddof.cast("sitofp", scalar)
        divisor = (freedom > 0).select(count * freedom, math.nan)
        # A reciprocal is worked out once where the count is fixed. Integers are divided, so that a tie stays one.
        variance = spread * (1 / divisor) if self.dtype in FLOAT_DTYPES else spread / divisor
        return [Element(count.code, self.result_dtype).rounded(variance.square_root())]

    def finish_instructions(self, lanes: int) -> float:
        registers = machine().registers_for(lanes * (4 if self._finishes_in_float32 else 8))
        return registers * (machine().vector_bytes / 2 + 10 * self.reads_lengths) + 2 * self.registers(lanes)
