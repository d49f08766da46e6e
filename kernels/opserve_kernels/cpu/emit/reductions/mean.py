"""The mean of a window: its sum over its divisor.

The general code sums in 64 bits, so that a large window loses nothing. A tile has few taps, and sums in 32 if it can.
"""

import functools
import math
import operator
from collections.abc import Sequence

from ...jit.code import F64, I32, I64, Value
from ..means import mean_of
from ..source_rows import SourceRow
from .base import Reduction, State, Tap


class Mean(Reduction):
    @staticmethod
    def counts_cells(attributes: Sequence[int]) -> bool:
        return not attributes[0]

    def start(self) -> State:
        return [self.code.constant(F64 if self.element.is_real else I64, 0, self.walk.lanes)]

    def add_tap(self, state: State, tap: Tap) -> State:
        return [state[0] + self.element.extended(tap.value, state[0].scalar)]

    def finish(self, state: State, row: Value) -> None:
        self._write(row, state[0], sum_bits=64)

    def add_row(self, states: dict[int, State | None], row: SourceRow, tap_z: int) -> list[State]:
        element = self.element
        sum_type = element.working if element.is_real else I64 if element.size > 2 else I32
        total = functools.reduce(operator.add, (element.extended(row.tap(at), sum_type) for at in row.width.offsets))
        return [[total if state is None else state[0] + total] for state in states.values()]

    def finish_tile(self, slices: Sequence[State], row: Value) -> None:
        [[total]] = slices
        taps = math.prod(axis.kernel for axis in self.variant.tile_window)
        self._write(row, total, sum_bits=(taps - 1).bit_length() + 8 * self.element.size)

    def _write(self, row: Value, total: Value, sum_bits: int) -> None:
        strip, sizes = self.strip, self.walk.sizes
        counted = list(zip(sizes.axes, (strip.depth, row, strip.columns.outputs), strict=True))
        strip.write(row, mean_of(self.element, total, sizes.attributes, counted, self.variant.is_uneven, sum_bits))
