"""Ranks take any window of a statistic that sorts, in a time that grows with the window's side and not its area.

sort the unit's cells, and number them in that order
walk one window over the unit, to and fro:
    tell the statistic's tally which numbers leave it and which enter, and ask for the result

The footprint is only a few tables, so one kernel serves every shape.
"""

import math
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from typing import NamedTuple

import numpy as np

from opserve_core.arrays.dtypes import bits_dtype
from opserve_core.operators.problem import Problem
from opserve_kernels.runtime.buffers import CACHE_LINE

from ...jit.code import BIT, I32, Code, Operand, Value, Variable, Variables
from ...statistics import statistic_of
from ...statistics.ranked import SPARE_NUMBERS, Index, Numbering, Ranked, Tally
from ..schedule import Blueprint, Schedule
from .keys import Keys
from .layout import MOST_STAGED, MOST_WINDOW_ROWS, SPARE, Layout, can_stage
from .parameter import read_allowance, read_parameter, set_parameter
from .results import ONE_LANE, Results
from .shapes import Runs, faces_of, lengths_of, runs_of
from .stage import Stage, each_entry, each_unit
from .variants import StageVariant, Table

LANES = 16
BUDGET = 4096  # A unit stages about so many cells. More would spread a window's numbers, and lengthen the search.
MOST_CACHED_CELLS = 1 << 18  # A unit with more is large.
TALLY_CACHE_BYTES = 8 << 20  # It is a thread's share of the last level of cache.
DIGITS = 256
LEADING_BITS = 32  # Longer keys are first sorted by so many bits, from the highest in which they differ.
# These count instructions.
SORT = 20  # It is a cell's share of one pass of the sort.
CHANGE = 5  # A cell enters or leaves the window.
RUN = 6  # A run of such cells is started.
RESULT = 140
INDEXING = 3  # It is added to a change for each level of an index. The worst order needs that, so it is always counted.
CACHE_MISS = 80
FIRST_CREDIT = 4  # A unit starts with this allowance for each number, so that a few long searches build no index.
SEARCH_FACTOR = 2  # Each result's allowance for searching is this many times its other work.


class RanksVariant(NamedTuple):
    stage: StageVariant
    statistic: Ranked
    order: tuple[int, ...]  # It lists the axes, from the one along which the window moves most often.
    has_gaps: bool
    index_levels: int
    # A large unit's loops poll the stop flag. Its keys move with their offsets in the sort, as looking one up would
    # miss the cache.
    is_large: bool

    def each(self, code: Code, start: Operand, stop: Operand) -> AbstractContextManager[Value]:
        """Return a loop that may run over all of a unit's cells."""
        return code.stoppable_loop(start, stop) if self.is_large else code.loop(start, stop)


class _Integers(NamedTuple):
    """This is an array of 32-bit integers."""

    address: Value

    def at(self, place: Operand) -> Value:
        return self.address.code.load(self.address + place * 4, I32).as_count()

    def put(self, place: Operand, value: Value) -> None:
        self.address.code.store(self.address + place * 4, value.resized(I32))


class _CellList(NamedTuple):
    """A list of staged cells holds their offsets and, in a large unit, their keys."""

    stage: Stage
    keys: Keys
    offsets: _Integers
    moved_keys: Value | None = None

    def at(self, place: Operand) -> tuple[Value, Value]:
        """Return a cell's offset and its key."""
        offset = self.offsets.at(place)
        if self.moved_keys is None:
            return offset, self.keys.at(offset)
        return offset, self.stage.code.load(self.moved_keys + place * self.keys.size, self.stage.element.stored)

    def put(self, place: Operand, offset: Value, key: Value | None = None) -> None:
        """Put a cell at this place. With no `key`, its staged key is taken."""
        self.offsets.put(place, offset)
        if self.moved_keys is not None:
            key = self.keys.at(offset) if key is None else key
            self.stage.code.store(self.moved_keys + place * self.keys.size, key)


def _finish_by_insertion(variant: RanksVariant, cells: _CellList, count: Value) -> Value:
    """Sort cells that are nearly in order, and return true. Give up after as many moves as there are cells."""
    code, moves_left = cells.stage.code, Variable(count)
    with variant.each(code, 1, count) as at:
        (offset, key), place = cells.at(at), Variable(at)

        def must_move() -> Value:
            return (cells.at((place.value - 1).max(0))[1] > key) & (place.value > 0) & (moves_left.value > 0)

        with code.when(cells.at(at - 1)[1] > key, likely=False):
            with code.repeat_while(must_move):
                if variant.is_large:
                    code.return_if_stopped()
                cells.put(place.value, *cells.at(place.value - 1))
                place.value -= 1
                moves_left.value -= 1
            cells.put(place.value, offset, key)
    return moves_left.value > 0


def _sorted_cells(variant: RanksVariant, stage: Stage, keys: Keys, numbers: _Integers) -> tuple[_CellList, Value]:
    """Return the counted cells in the order of their keys, by a radix sort, and how many there are."""
    code, length = stage.code, stage.sizes.staged[0]
    # A cell's place in a list is never past its offset, so the first list can overwrite the keys as it reads them.
    order, spare = (Variables([stage.claim(4 * length), *[buffer] * variant.is_large]) for buffer in keys.buffers)

    def listed(addresses: Sequence[Value]) -> _CellList:
        return _CellList(stage, keys, _Integers(addresses[0]), *addresses[1:])

    listed(order.values).offsets.put(0, code.integer(0))  # It is read even if no cell counts.
    count, first_key = Variable(code.integer(0)), keys.at(stage.staged_row(0, 0))
    differing_bits = Variable(first_key ^ first_key)
    with code.loop(0, stage.lengths[0]) as z, code.loop(0, stage.lengths[1]) as y:
        row = stage.staged_row(z, y)
        with variant.each(code, row, row + stage.lengths[2]) as offset:
            listed(order.values).put(count.value, offset)
            is_counted = keys.count_at(offset) if variant.has_gaps else code.integer(1)
            count.value += is_counted.as_count()
            differing_bits.value |= keys.at(offset) ^ first_key
            if variant.has_gaps:
                numbers.put(offset, length + SPARE_NUMBERS - 1)

    places = _Integers(code.stack(4 * DIGITS))

    def sort_by_digit(shift: Value) -> None:
        code.return_if_stopped()
        source, target = order.values, spare.values
        unsorted, sorted_ = listed(source), listed(target)

        def digit_of(key: Value) -> Value:
            return (key ^ variant.statistic.lowest_key).as_count() >> shift & DIGITS - 1

        code.clear(places.address, code.integer(4 * DIGITS))
        with variant.each(code, 0, count.value) as at:
            places.put(digit := digit_of(unsorted.at(at)[1]), places.at(digit) + 1)
        total = Variable(code.integer(0))
        with code.loop(0, DIGITS) as digit:
            with_digit = places.at(digit)
            places.put(digit, total.value)
            total.value += with_digit
        with variant.each(code, 0, count.value) as at:
            offset, key = unsorted.at(at)
            place = places.at(digit := digit_of(key))
            sorted_.put(place, offset, key)
            places.put(digit, place + 1)
        order.values, spare.values = target, source

    def sort_from(lowest_bit: Operand) -> None:
        with (
            code.loop(lowest_bit, 8 * keys.size, 8) as shift,
            code.when(~(differing_bits.value.as_count() >> shift & DIGITS - 1).equals(0)),
        ):
            sort_by_digit(shift)

    if 8 * keys.size <= LEADING_BITS:
        sort_from(0)
    else:
        # The leading bits nearly always settle the order. If they leave too much to do, all bits are sorted by.
        lowest_bit = Variable((64 - LEADING_BITS - code.emit("ctlz", differing_bits.value, BIT(0))).max(0))
        with code.repeat_while(lambda: lowest_bit.value >= 0):
            sort_from(lowest_bit.value)
            is_sorted = _finish_by_insertion(variant, listed(order.values), count.value)
            lowest_bit.value = (is_sorted | lowest_bit.value.equals(0)).select(-1, 0)
    return listed(order.values), count.value


def _start_tally(
    variant: RanksVariant, stage: Stage, keys: Keys, numbers: _Integers, sizes_at: Value
) -> tuple[Tally, _CellList]:
    """Number the cells. Return an empty tally, and a list with one cell of each number."""
    code, statistic, length = stage.code, variant.statistic, stage.sizes.staged[0]
    cells, count = _sorted_cells(variant, stage, keys, numbers)
    given, nans = (Variable(code.integer(0)) for _ in range(2))
    previous = Variable(~cells.at(0)[1])
    with variant.each(code, 0, count) as at:
        offset, key = cells.at(at)
        given.value += (~key.equals(previous.value)).as_count() if statistic.tally.numbers_equals_alike else 1
        nans.value += key.equals(statistic.lowest_key).as_count()
        numbers.put(offset, given.value - 1)
        cells.put(given.value - 1, offset, key)
        previous.value = key
    memory, index = stage.claim((length + SPARE_NUMBERS) * statistic.tally.number_bytes), None
    code.clear(memory, (given.value + SPARE_NUMBERS // 2) * statistic.tally.number_bytes)
    if variant.index_levels:
        sizes = (statistic.tally.level_bytes(length + SPARE_NUMBERS, level) for level in range(variant.index_levels))
        index = Index(list(map(stage.claim, sizes)), read_allowance(sizes_at), first_credit=given.value * FIRST_CREDIT)
    parameter, numbering = read_parameter(statistic, sizes_at), Numbering(given.value, nans.value)
    return statistic.tally(statistic, parameter, numbering, memory, index), cells


def _pool(variant: RanksVariant, stage: Stage, sizes_at: Value) -> None:
    code, sizes, statistic = stage.code, stage.sizes, variant.statistic
    keys = Keys(stage, statistic, LANES, variant.has_gaps)
    numbers = _Integers(stage.claim(4 * sizes.staged[0]))
    tally, cells = _start_tally(variant, stage, keys, numbers, sizes_at)
    count = Variable(code.integer(0) if variant.has_gaps else sizes.taps)
    corner, place = Variable(stage.staged_row(0, 0)), [Variable(code.integer(0)) for _ in range(3)]
    results = Results(stage, ONE_LANE)

    @contextmanager
    def each_number(taps: Table) -> Iterator[Value]:
        window = _Integers(numbers.address + 4 * corner.value)
        with each_entry(taps, 2) as (first, end), code.loop(first, end, sizes.axes[2].dilation) as tap:
            yield window.at(tap)

    def change(taps: Table, by: int, *, polls: bool = False) -> None:
        with each_number(taps) as number:
            if polls:
                code.return_if_stopped()
            tally.change(number, by)
            if variant.has_gaps:
                count.value += (number < tally.numbering.numbers).as_count() * by

    def keep_result() -> None:
        _, key = cells.at(tally.result(count.value))
        results.keep([along.value for along in place], statistic.finish(key, count.value >= sizes.parameters.min_count))

    def move(axis: int, direction: Value) -> None:
        back, front = sizes.tables[1 + 2 * axis : 3 + 2 * axis]
        change(Table(*map((direction > 0).select, back, front)), -1)
        corner.value += direction * sizes.axes[axis].stride * (*sizes.staged[1:], 1)[axis]
        place[axis].value += direction
        change(entering := Table(*map((direction > 0).select, front, back)), 1)
        if tally.index:
            with code.when(tally.index.is_built.value, likely=False), each_number(entering) as number:
                tally.add_to_index(tally.index, number)

    fast, middle, slow = variant.order
    change(sizes.tables[0], 1, polls=variant.is_large)
    fast_direction, middle_direction = Variable(code.integer(1)), Variable(code.integer(1))
    with code.loop(0, stage.outputs[slow]) as plane:
        with code.when(plane > 0):
            move(slow, code.integer(1))
        with code.loop(0, stage.outputs[middle]) as line:
            with code.when(line > 0):
                move(middle, middle_direction.value)
            with code.loop(0, stage.outputs[fast]) as step:
                code.return_if_stopped()
                with code.when(step > 0, likely=True):
                    move(fast, fast_direction.value)
                keep_result()
            fast_direction.value *= -1
        middle_direction.value *= -1


def write_ranks_kernel(variant: RanksVariant, code: Code, numbers: Value, *arguments: Value) -> None:
    with each_unit(variant.stage, code, numbers, arguments) as stage:
        _pool(variant, stage, numbers)


def _instructions(layout: Layout, variant: RanksVariant, changes: float, step: float) -> float:
    """Count the instructions, where a step to the next output changes `changes` cells and takes `step`."""
    key_bytes, first_cells = variant.statistic.dtype.itemsize, layout.units * layout.sizes.taps
    sorting = layout.staged_elements * SORT * (1 + (key_bytes if variant.is_large else min(key_bytes, 4)))
    total: float = sorting + first_cells * CHANGE + layout.outputs * (step + INDEXING * changes * variant.index_levels)
    if variant.is_large:
        # Numbering a cell misses the cache. So do changes to the part of the tally that does not fit in it.
        missing_share = max(0, 1 - TALLY_CACHE_BYTES / (layout.sizes.staged[0] * variant.statistic.tally.number_bytes))
        total += CACHE_MISS * (layout.staged_elements + missing_share * (first_cells + layout.outputs * changes))
    return total


def _is_one_window(problem: Problem) -> bool:
    """Return whether a plane has one window, inside it. Its unit cannot grow, so it may fill all that can be staged."""
    rows = problem.axes[0].kernel * problem.axes[1].kernel
    fits = rows <= MOST_WINDOW_ROWS and math.prod(axis.extent for axis in problem.axes) <= MOST_STAGED
    return fits and all(axis.out == 1 and axis.extent <= axis.size for axis in problem.axes)


def ranks(problem: Problem, specialise: bool) -> Schedule | None:
    statistic = statistic_of(problem)
    if not (specialise and isinstance(statistic, Ranked) and (can_stage(problem) or _is_one_window(problem))):
        return None
    layout, key_bytes = Layout(problem, bits_dtype(statistic.dtype), joins_channels=False), statistic.dtype.itemsize
    layout.cut(BUDGET, LANES, row_overhead=4)
    axes, footprint, unit, staged = layout.axes, layout.footprint, layout.sizes.unit, layout.sizes.staged[0]
    backs = [faces_of(axes, footprint, place)[0] for place in range(3)]
    order = sorted(
        range(3), key=lambda at: (unit[at] == 1, CHANGE * lengths_of(backs[at]).sum() + RUN * len(backs[at]))
    )

    # These are averages over the steps, of which some turn to the next line.
    shares = [(1 - 1 / unit[order[0]], backs[order[0]]), (1 / unit[order[0]], backs[order[1]])]
    changes = 2 * sum(share * int(lengths_of(face).sum()) for share, face in shares)
    step = CHANGE * changes + 2 * RUN * sum(share * len(face) for share, face in shares) + RESULT

    tally, cells = statistic.tally, staged - SPARE
    most_numbers = min(cells, 256**key_bytes) if tally.numbers_equals_alike else cells
    levels = tally.index_levels(most_numbers, step)
    variant = RanksVariant(layout.variant, statistic, tuple(order), layout.has_gaps, levels, cells > MOST_CACHED_CELLS)
    set_parameter(layout, statistic.parameter_of(problem), allowance=int(step * SEARCH_FACTOR))

    def make_tables() -> list[Runs]:
        """List where each run starts and ends: for the whole window, and then for its two faces along each axis."""
        shapes = [runs_of(axes, footprint), *(face for place in range(3) for face in faces_of(axes, footprint, place))]
        return [np.column_stack([layout.offsets(runs[:, :3]), layout.offsets(runs[:, [0, 1, 3]])]) for runs in shapes]

    scratch_bytes = staged * (2 * key_bytes + 12) + (staged + SPARE_NUMBERS) * tally.number_bytes
    scratch_bytes += sum(tally.level_bytes(staged + SPARE_NUMBERS, level) + CACHE_LINE for level in range(levels))
    instructions = _instructions(layout, variant, changes, step)
    return layout.schedule(Blueprint(write_ranks_kernel, variant), LANES, scratch_bytes, instructions, make_tables)
