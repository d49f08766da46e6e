"""This algorithm slides a mean of floats along signals. A vector's lanes are neighbouring windows.

The windows go in blocks, by van Herk's method. Those of a block share some cells, so each is made of three parts:

    cells     a b c d e f g h i j      a block of 4 windows, of 7 taps
    first     a b c d|e f|g
    last            d|e f|g h i j      a suffix, the shared cells, and a prefix

A vector of suffixes or prefixes is its neighbour, with a vector's length of cells added to each lane. So only a block's
first needs a scan across its lanes. Nothing is ever subtracted, so a spike or a NaN changes only its own
windows. A short window is simply summed.
"""

import math
from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple, TypeAlias

from opserve_core.arrays.dtypes import FLOAT_DTYPES, Dtype, sum_dtype
from opserve_core.operators.problem import Problem
from opserve_core.statistics.mean import Mean

from ...jit.code import BIT, I32, Code, Value, Variable, Variables
from ...jit.elements import Element
from ...jit.machine import machine
from ...statistics import statistic_of
from ...statistics.base import State, Statistic
from ...windows import Windows
from ..schedule import Blueprint, Schedule
from ..states import States
from .layout import Layout, can_stage
from .results import Lanes, Results
from .stage import Cells, Stage, each_unit
from .variants import StageVariant

SUM_BYTES = 8  # All sums are float64.
BUDGET = 1024  # A unit stages about this many cells, which stay in the first-level cache, or those of a few windows.
MOST_SUMMED_TAPS = 16  # Longer windows go in blocks. No vector has so many lanes.
MOST_SCRATCH_BYTES = 256 << 20
# These costs count instructions.
BLOCK = 40  # A block starts three loops, and merges the cells that its windows share.
VECTOR = 10  # A vector of results is addressed, prefetched and stored.

_Use: TypeAlias = Callable[[Value, State], None]  # This takes a vector of windows: the first's place, and their state.


class RollingVariant(NamedTuple):
    stage: StageVariant
    statistic: Statistic  # It is a mean, which may be wrapped to leave holes out.
    summed_taps: int  # A short window has this many taps. It is 0 if windows go in blocks.

    @property
    def lanes(self) -> int:
        return machine().vector_bytes // SUM_BYTES

    @property
    def staged_dtype(self) -> Dtype:
        return sum_dtype(self.statistic.dtype)


class _Roller:
    """A roller pools one staged unit by one form of the statistic."""

    def __init__(self, variant: RollingVariant, statistic: Statistic, stage: Stage, results: Results, cells: Value):
        self.variant, self.statistic, self.stage, self.results, self._cells = variant, statistic, stage, results, cells
        self.code, self.lanes, self.taps = stage.code, variant.lanes, stage.sizes.axes[2].kernel
        self._element, self._empty = Element(self.code, variant.staged_dtype), statistic.empty(self.code, self.lanes)
        self.watch = statistic.start_watch(self.code, self.lanes)
        length = self.taps + self.lanes
        self._suffixes = States(statistic, stage.claim(length * statistic.state_bytes), length)

    def _read(self, at: Value) -> State:
        cells = self.code.load(self._cells + at * self._element.size, self._element.stored, self.lanes)
        return self.statistic.kept(self.statistic.lift(cells, cells))

    def _scanned(self, state: State, direction: int) -> State:
        """Merge each lane with all those before it or, with a `direction` of -1, after it."""
        for step in (direction << power for power in range(self.lanes.bit_length() - 1)):
            # Every part of an empty state is zero, which is what `pick` gives for the lane past the end.
            sources = [lane - step if 0 <= lane - step < self.lanes else self.lanes for lane in range(self.lanes)]
            state = self.statistic.merge(state, [part.pick(sources) for part in state])
        return state

    def _spread(self, state: State, lane: int) -> State:
        return [part.pick([lane] * self.lanes) for part in state]

    def _merged(self, first: Value, count: Value) -> State:
        """Return the state of so many staged cells, in every lane."""
        total, statistic = Variables(self._empty), self.statistic

        def add(offset: Value, mask: Value) -> None:
            total.values = statistic.merge(total.values, statistic.only(mask, self._read(first + offset)))

        self.code.each_vector(count, self.lanes, add)
        return self._spread(self._scanned(total.values, -1), 0)

    def _runs(self, first: Value, length: int) -> State:
        """Return the state of a run of cells in each lane. Each lane's run starts one cell after the last lane's."""
        return self.statistic.merge_all([self._read(first + tap) for tap in range(length)])

    def _store_suffixes(self, first: Value, count: Value) -> None:
        """Store the state of each of a block's windows up to the end of the shared cells."""
        merge, last = self.statistic.merge, count - self.lanes
        shared = self._merged(first + count, self.taps - 1 - count)
        suffixes = Variables(merge(self._scanned(self._read(first + last), -1), shared))
        with self.code.loop(0, last, self.lanes) as from_end:
            self._suffixes.store(last - from_end, suffixes.values)
            suffixes.values = merge(suffixes.values, self._runs(first + last - from_end - self.lanes, self.lanes))
        self._suffixes.store(0, suffixes.values)

    def _each_vector(self, first: Value, count: Value, use: _Use) -> None:
        if taps := self.variant.summed_taps:
            with self.code.loop(0, count, self.lanes) as offset:
                use(offset, self._runs(first + offset, taps))
            return
        merge, prefixes = self.statistic.merge, Variables(self._scanned(self._read(first + self.taps - 1), 1))
        with self.code.loop(0, count, self.lanes) as offset:
            use(offset, merge(self._suffixes.load(offset, self.lanes), prefixes.values))
            # After the last vector this reads spare cells.
            prefixes.values = merge(prefixes.values, self._runs(first + offset + self.taps, self.lanes))

    def _pool_block(self, z: Value, y: Value, x: Value, count: Value) -> None:
        """Pool `count` windows from the place `x` in a row. They are whole vectors."""
        code, stage, width = self.code, self.stage, self.stage.sizes.axes[2]
        first, output = stage.windows_row(z, y) + x, stage.first[2] + x

        def keep(offset: Value, state: State, outputs: Value) -> None:
            place = [stage.first[0] + z, stage.first[1] + y, outputs]
            self.watch.see_result(state, code.constant(BIT, 1, self.lanes))
            finished = self.statistic.finish(state, Windows(stage.sizes.axes, place, False, stage.sizes.parameters))
            # Memory is idle meanwhile, so the next unit's cells are fetched.
            stage.prefetch(z, y, stage.lengths[2] + x + offset, rows_ahead=code.integer(0))
            self.results.keep([z, y, x + offset], *finished, fetches_ahead=False)

        if not self.variant.summed_taps:
            self._store_suffixes(first, count)
        if not self.statistic.reads_lengths:
            self._each_vector(first, count, lambda offset, state: keep(offset, state, output))
            return
        is_inside = (output >= width.before) & (output + count - width.before + self.taps - 1 <= width.size)
        with code.either(is_inside, likely=True) as (inside, at_an_end):
            with inside:  # These windows are all as long as the first.
                self._each_vector(first, count, lambda offset, state: keep(offset, state, output))
            with at_an_end:
                outputs = code.vector(I32, range(self.lanes)) + output
                self._each_vector(first, count, lambda offset, state: keep(offset, state, outputs + offset))

    def pool(self) -> None:
        code, lanes, (slices, rows, columns) = self.code, self.lanes, self.stage.outputs
        longest = code.integer(BUDGET) if self.variant.summed_taps else self.taps - 1
        with code.loop(0, slices) as z, code.loop(0, rows) as y:
            done = Variable(code.integer(0))
            with code.repeat_while(lambda: done.value < columns):
                code.return_if_stopped()
                count = ((columns - done.value).min(longest) & -lanes).max(lanes)
                self._pool_block(z, y, done.value.min(columns - count).max(0), count)  # The last vector steps back.
                done.value += count


def write_rolling_kernel(variant: RollingVariant, code: Code, numbers: Value, *arguments: Value) -> None:
    statistic, size = variant.statistic, variant.staged_dtype.itemsize
    with each_unit(variant.stage, code, numbers, arguments) as stage:
        results, staged = Results(stage, Lanes(variant.lanes, 1, stride=1)), stage.claim(stage.sizes.staged[0] * size)

        def put(cells: Cells) -> None:
            code.store(staged + cells.offset * size, cells.counted.select(cells.values, statistic.padding))

        stage.fill(2 * variant.lanes, put)
        roller = _Roller(variant, statistic, stage, results, staged)
        roller.pool()
        if statistic.takes_a_shortcut:
            with code.when(roller.watch.has_doubts(), likely=False):
                _Roller(variant, statistic.careful, stage, results, staged).pool()
        results.write_the_rest()


def _instructions(layout: Layout, variant: RollingVariant, block: int) -> float:
    lanes, statistic, width = variant.lanes, variant.statistic, layout.axes[2]
    merge, (slices, rows, columns) = statistic.merge_instructions(lanes), layout.sizes.unit
    columns, merges = min(columns, width.out), variant.summed_taps or 2 * lanes + 2
    merge += 0.5 + 2 * statistic.has_gaps  # Each cell is also read and lifted.
    for_a_row = math.ceil(columns / lanes) * (merges * merge + statistic.finish_instructions(lanes) / 2 + VECTOR)
    if not variant.summed_taps:
        blocks = math.ceil(columns / block) + (columns % lanes > 0)
        for_a_row += blocks * BLOCK + (blocks * width.kernel - columns) / lanes * 2 * merge
    return float(layout.units * slices * rows * for_a_row)


def rolling(problem: Problem, specialise: bool) -> Schedule | None:
    *others, width = problem.axes
    slides = width.stride == width.dilation == 1 and width.kernel > 1 and all(axis.kernel == 1 for axis in others)
    is_box = problem.footprint is None and can_stage(problem)
    # Sums of integers are exact, so the sweep slides them faster, by subtracting.
    is_float_mean = isinstance(problem.pooled_statistic, Mean) and problem.inputs["input"].dtype in FLOAT_DTYPES
    if not (specialise and slides and is_box and is_float_mean):
        return None
    statistic = statistic_of(problem)
    assert isinstance(statistic, Statistic)
    statistic = replace(statistic, long_chains=True)
    if statistic.dtype.itemsize < 8:  # Narrower floats are summed in float64, which they cannot overflow.
        statistic = statistic.careful
    layout = Layout(problem, statistic.dtype, joins_channels=False)
    variant = RollingVariant(layout.variant, statistic, 0)
    lanes = variant.lanes
    if width.kernel <= MOST_SUMMED_TAPS:
        variant = variant._replace(summed_taps=width.kernel)
    block = lanes if variant.summed_taps else (width.kernel - 1) // lanes * lanes
    layout.cut(BUDGET, lanes, row_overhead=8, columns_at_once=min(block, width.out))
    state_bytes = statistic.state_bytes + statistic.careful.state_bytes
    scratch_bytes = layout.sizes.staged[0] * variant.staged_dtype.itemsize + (width.kernel + lanes) * state_bytes
    if scratch_bytes > MOST_SCRATCH_BYTES:
        return None
    blueprint = Blueprint(write_rolling_kernel, variant)
    return layout.schedule(blueprint, 2 * lanes, scratch_bytes, _instructions(layout, variant, block))
