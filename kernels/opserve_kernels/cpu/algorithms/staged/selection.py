"""Selection takes very large windows one at a time, such as a whole picture. It neither copies nor sorts their cells.

One rank is found by a radix selection:

    for each 16 bits of a key, from the highest:
        count how often these bits have each value, among the cells that have the higher bits found so far
        find the value at which the counts reach the rank

Any other statistic must have keys of at most 16 bits, so that each key can be its own number in a tally.
"""

import math
from collections.abc import Callable
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from opserve_core.arrays.dtypes import bits_dtype
from opserve_core.operators.problem import Problem
from opserve_kernels.reference.windows import most_visited

from ...jit.code import I8, Code, Value, Variable
from ...statistics import statistic_of
from ...statistics.ranked import SPARE_NUMBERS, Numbering, Ranked
from ..schedule import Blueprint, Schedule
from .layout import Layout
from .parameter import read_parameter, set_parameter
from .results import ONE_LANE, Results
from .stage import Cells, Stage, each_unit
from .variants import StageVariant

LEAST_TAPS = 1 << 16  # A smaller window does not repay clearing and searching the counts.
MOST_CELLS_PER_TAP = 16  # The cells between dilated taps, and the padding, are visited too.
MOST_TALLIED_TAPS = 2**31 - 1
DIGIT_BITS = 16
# These count instructions.
CELL = 10  # It is for one cell in one pass.
BIN = 6
DILATED_CELL = 20


class SelectionVariant(NamedTuple):
    stage: StageVariant
    statistic: Ranked
    is_dilated: bool
    has_footprint: bool


class _Selector:
    """A selector emits the work for one window. Its keys are unsigned, so NaN's is 0."""

    def __init__(self, variant: SelectionVariant, stage: Stage, parameter: Value | None) -> None:
        self.code, self.variant, self.stage, self.parameter = stage.code, variant, stage, parameter
        self.statistic, self.key_bits = variant.statistic, 8 * stage.element.size
        self.count = Variable(self.code.integer(0))

    def _is_tap(self, cells: Cells) -> Value:
        """Return whether the window takes this cell, of those between its corners."""
        is_tap, tap = cells.counted.total(), self.code.integer(0)
        for axis, place, corner in zip(self.stage.sizes.axes, cells.place, self.stage.corner, strict=True):
            along = place - corner
            if self.variant.is_dilated:
                is_tap &= (along % axis.dilation).equals(0)
                along //= axis.dilation
            tap = tap * axis.kernel + along
        if self.variant.has_footprint:
            byte = self.code.load(self.stage.sizes.tables[0].address + (tap >> 3), I8).as_count()
            is_tap &= (byte >> (tap & 7) & 1).equals(1)
        return is_tap

    def _visit(self, see: Callable[[Value, Value], None]) -> None:
        """Call `see` with each cell's key and whether the cell counts, and count those that do."""

        def put(cells: Cells) -> None:
            self.code.return_if_stopped()
            bits = cells.values.total()
            is_counted = self._is_tap(cells) & ~self.statistic.is_missing(bits)
            self.count.value += is_counted.as_count()
            see((self.statistic.key_of(bits) ^ self.statistic.lowest_key).as_count(), is_counted)

        self.count.value = self.code.integer(0)
        self.stage.fill(1, put)

    def _key_at_rank(self) -> Value:
        code, digit_bits = self.code, min(self.key_bits, DIGIT_BITS)
        bins, last_digit = self.stage.claim(8 << digit_bits), (1 << digit_bits) - 1
        found, rank, nans = (Variable(code.integer(0)) for _ in range(3))
        with code.loop(0, self.key_bits, digit_bits) as bits_found:

            def see(key: Value, is_counted: Value) -> None:
                high_bits = key >> (self.key_bits - digit_bits - bits_found)
                is_candidate = is_counted & (high_bits >> digit_bits).equals(found.value)
                code.store(bin := bins + 8 * (high_bits & last_digit), code.load(bin) + is_candidate.as_count())
                if self.statistic.is_real:
                    nans.value += (is_counted & key.equals(0)).as_count()

            code.clear(bins, code.integer(8 << digit_bits))
            self._visit(see)
            with code.when(bits_found.equals(0)):
                rank.value = self.statistic.rank_among(self.count.value.max(1), self.parameter)
            digit = Variable(code.integer(0))
            with code.repeat_while(
                lambda: (digit.value < last_digit) & (code.load(bins + 8 * digit.value) <= rank.value)
            ):
                rank.value -= code.load(bins + 8 * digit.value)
                digit.value += 1
            found.value = found.value << digit_bits | digit.value
        return (nans.value > 0).select(0, found.value)

    def _tallied_key(self) -> Value:
        code, numbers = self.code, 1 << self.key_bits
        memory = self.stage.claim(nbytes := (numbers + SPARE_NUMBERS) * self.statistic.tally.number_bytes)
        code.clear(memory, code.integer(nbytes))
        numbering = Numbering(code.integer(numbers), code.integer(int(self.statistic.is_real)))
        tally = self.statistic.tally(self.statistic, self.parameter, numbering, memory, None)
        self._visit(lambda key, is_counted: tally.change(is_counted.select(key, numbers + SPARE_NUMBERS - 1), 1))
        return tally.result(self.count.value)

    def pool(self) -> None:
        stage, statistic = self.stage, self.statistic
        unsigned_key = self._key_at_rank() if statistic.is_one_rank else self._tallied_key()
        key = unsigned_key.resized(stage.element.stored) ^ statistic.lowest_key
        result = statistic.finish(key, self.count.value >= stage.sizes.parameters.min_count)
        Results(stage, ONE_LANE).keep([self.code.integer(0)] * 3, result)


def write_selection_kernel(variant: SelectionVariant, code: Code, numbers: Value, *arguments: Value) -> None:
    parameter = read_parameter(variant.statistic, numbers)
    with each_unit(variant.stage, code, numbers, arguments) as stage:
        _Selector(variant, stage, parameter).pool()


def selection(problem: Problem, specialise: bool) -> Schedule | None:
    statistic, taps = statistic_of(problem), math.prod(axis.kernel for axis in problem.axes)
    if not (specialise and isinstance(statistic, Ranked) and taps >= LEAST_TAPS):
        return None
    key_bits, cells = 8 * statistic.dtype.itemsize, math.prod(axis.extent for axis in problem.axes)
    can_tally = statistic.tally.numbers_equals_alike and key_bits <= DIGIT_BITS and taps <= MOST_TALLIED_TAPS
    if not (statistic.is_one_rank or can_tally) or cells > MOST_CELLS_PER_TAP * most_visited(problem):
        return None
    layout, footprint = Layout(problem, bits_dtype(statistic.dtype), joins_channels=False), problem.footprint
    passes, bins = math.ceil(key_bits / DIGIT_BITS), 1 << min(key_bits, DIGIT_BITS)

    # Each window is a unit, and nothing is kept of the cells that it reads.
    layout.sizes, layout.units = replace(layout.sizes, unit=(1, 1, 1)), layout.outputs
    layout.staged_elements = layout.units * passes * cells
    layout.staged_rows = layout.staged_elements // layout.axes[2].extent
    set_parameter(layout, statistic.parameter_of(problem))

    def make_tables() -> list[NDArray[Any]]:
        """Return the footprint, if there is one, with a bit for each tap."""
        if footprint is None:
            return []
        packed = np.packbits(footprint, bitorder="little")
        return [np.pad(packed, (0, -packed.size % 8)).view(np.int64)]

    variant = SelectionVariant(layout.variant, statistic, cells > taps, footprint is not None)
    instructions = layout.units * passes * (cells * (CELL + DILATED_CELL * variant.is_dilated) + bins * BIN)
    return layout.schedule(
        Blueprint(write_selection_kernel, variant), 1, 8 * (bins + SPARE_NUMBERS), instructions, make_tables
    )
