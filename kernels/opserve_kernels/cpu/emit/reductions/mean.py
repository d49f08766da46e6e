"""The mean of a window: its sum over its divisor.

The general code sums in 64 bits, so that a large window loses nothing. A tile has few taps, and sums in 32 if it can.
"""

import functools
import math
import operator
from collections.abc import Sequence
from typing import Any

import numpy as np

from opserve_core.operators.averages import Divisor

from ...jit.code import F32, F64, I32, I64, Value
from ..source_rows import SourceRow
from ..strips import real_bounds, window_start
from .base import Reduction, State, Tap

# Below this, a float32 quotient lies on the same side of a half as the exact one does.
_SUMS_EXACT_IN_FLOAT32 = 1 << 23


def _nearest_quotient(total: Value, divisor: Value) -> Value:
    """Of 64-bit integers, with ties to even."""
    number, by = total.max(0 - total), divisor.max(0 - divisor)
    quotient = number // by
    rest = number - quotient * by
    rounds_up = (rest > by - rest) | (rest.equals(by - rest) & (quotient & 1).equals(1))
    rounded = rounds_up.select(quotient + 1, quotient)
    return (total < 0).equals(divisor < 0).select(rounded, 0 - rounded)


class Mean(Reduction):
    def start(self) -> State:
        return [self.code.constant(F64 if self.element.is_real else I64, 0, self.walk.lanes)]

    def add_tap(self, state: State, tap: Tap) -> State:
        return [state[0] + self.element.extended(tap.value, state[0].scalar)]

    def finish(self, state: State, row: Value) -> None:
        total = state[0]
        divisor = self._divisor(row, total.scalar)
        self._write(row, total / divisor if total.is_real else _nearest_quotient(total, divisor))

    def add_row(self, states: dict[int, State | None], row: SourceRow, tap_z: int) -> list[State]:
        element = self.element
        sum_type = element.working if element.is_real else I64 if element.size > 2 else I32
        total = functools.reduce(operator.add, (element.extended(row.tap(at), sum_type) for at in row.width.offsets))
        return [[total if state is None else state[0] + total] for state in states.values()]

    def finish_tile(self, slices: Sequence[State], row: Value) -> None:
        [[total]] = slices
        if total.is_real:
            self._write(row, total / self._divisor(row, total.scalar))
            return
        largest_sum = math.prod(axis.kernel for axis in self.variant.tile_window) << 8 * self.element.size
        real = F32 if largest_sum <= _SUMS_EXACT_IN_FLOAT32 else F64
        quotient = total.cast("sitofp", real) / self._divisor(row, real)
        rounded = self.code.call("roundeven", quotient.raw.type, [quotient.raw.type], quotient)
        self._write(row, rounded.cast("fptosi", total.scalar))

    def _divisor(self, row: Value, scalar: Any) -> Value:
        strip, axes = self.strip, self.walk.sizes.axes
        fixed, counts_padding = Divisor(*self.walk.sizes.attributes[:2])

        def converted(number: Value) -> Value:
            return number.resized(I64) if scalar == I64 else number.cast("sitofp", scalar)

        def cells(axis: Any, output: Value) -> Value:
            if self.variant.is_uneven:
                start, end = real_bounds(axis, output)
            else:
                start = window_start(axis, output)
                end = (start + axis.extent).min(axis.size + counts_padding * axis.after)
                start = start.max(0 - counts_padding * axis.before)
            return (end - start).max(1)  # spare lanes lie past the input, and must not divide by zero

        rows = cells(axes[0], strip.depth) * cells(axes[1], row)
        columns = converted(cells(axes[2], strip.columns.outputs))
        # Each factor is chosen on its own, so that the vector's is worked out once for the whole strip.
        is_counted = fixed.equals(0)
        divisor: Value = is_counted.select(columns, 1) * converted(is_counted.select(rows, fixed))
        return divisor.spread(self.walk.lanes)

    def _write(self, row: Value, mean: Value) -> None:
        if not mean.is_real:
            limits = np.iinfo(self.element.dtype)
            mean = mean.max(int(limits.min)).min(int(limits.max))
        self.strip.write(row, self.element.narrow(mean.resized(self.element.working)))
