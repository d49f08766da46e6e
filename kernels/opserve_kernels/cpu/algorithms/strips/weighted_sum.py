"""This module computes a convolution on a strip: the bias, plus each tap times its weight.

The general code and the tiles sum in one order, so a plane's result does not depend on where in the batch it is.
"""

import math
from contextlib import AbstractContextManager, nullcontext

from ...jit.code import Value, Variable
from ...jit.machine import machine
from ...statistics.base import State
from .reduction import Reduction, Tap
from .source_rows import SourceRow
from .variants import PaddingRule


class WeightedSum(Reduction):
    def start(self) -> State:
        return [self.strip.bias()]

    def add_tap(self, state: State, tap: Tap) -> State:
        counts = tap.is_real | ~self.strip.padding_rule_is(PaddingRule.ADDS_NOTHING)
        return [state[0].plus_product(tap.value, counts.select(self.strip.weight(tap.number), 0))]

    def finish(self, state: State, row: Value) -> None:
        self.strip.write_sums(row, state[0])

    def tile_applies(self) -> Value:
        if self.variant.tiled.skips_padding:
            return self.strip.padding_rule_is(PaddingRule.EITHER)
        return ~self.strip.padding_rule_is(PaddingRule.ADDS_NOTHING)

    def start_tile(self) -> None:
        """Load a weight into every register that the sums leave free, since loads bound the speed of a large window."""
        variant = self.variant
        _, height, _ = variant.tiled.window
        taps = math.prod(axis.kernel for axis in variant.tiled.window)
        unfinished_rows = math.ceil(height.carried_rows / height.stride) + 1
        free_registers = machine().registers - (unfinished_rows + 1) * variant.vectors - 1
        room = free_registers // variant.vectors if variant.filter_lanes > 1 else free_registers
        self._held_weights = [self.strip.weight(tap) for tap in range(min(taps, room))]

    def add_row(self, states: dict[int, State | None], row: SourceRow, tap_z: int) -> list[State]:
        _, height, width = self.variant.tiled.window
        bias = self.strip.bias()
        totals = {tap_y: Variable(state[0] if state else bias) for tap_y, state in states.items()}
        with self._unless_padding(row.real):
            for tap_x, offset in enumerate(width.offsets):
                with self._unless_padding(row.inside(offset)):
                    value = row.tap(offset)
                    for tap_y, total in totals.items():
                        weight = self._weight((tap_z * height.kernel + tap_y) * width.kernel + tap_x)
                        total.value = total.value.plus_product(value, weight)
        return [[total.value] for total in totals.values()]

    def _weight(self, tap: int) -> Value:
        return self._held_weights[tap] if tap < len(self._held_weights) else self.strip.weight(tap)

    def _unless_padding(self, real: Value) -> AbstractContextManager[object]:
        return self.code.when(real) if self.variant.tiled.skips_padding and not real.lanes else nullcontext()
