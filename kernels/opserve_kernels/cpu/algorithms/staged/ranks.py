"""Any window, for a statistic that sorts. Its time grows with a window's side, and not with its area.

sort the unit's cells, and number them in that order
walk one window over the unit, to and fro:
    tell the statistic's tally which numbers leave it and which enter, and ask for the result

The footprint is only a few tables, so one kernel serves every shape.
"""

from typing import NamedTuple

import numpy as np

from opserve_core.arrays.dtypes import bits_dtype
from opserve_core.operators.problem import Problem

from ...jit.code import I32, Code, Operand, Value, Variable
from ...statistics import statistic_of
from ...statistics.ranked import Ranked, Tally
from ..schedule import Blueprint, Schedule
from .keys import Keys
from .layout import Layout, can_stage
from .results import ONE_LANE, Results
from .shapes import Runs, faces_of, lengths_of, runs_of
from .stage import Stage, each_entry, each_unit
from .variants import StageVariant, Table

LANES = 16
BUDGET = 4096  # staged cells. More would spread a window's numbers thinly, and lengthen the search
SPARE_NUMBERS = 128
DIGITS = 256
# In instructions:
SORT = 20  # a cell's share of one pass
CHANGE = 5  # a cell enters or leaves
RUN = 6  # starting on a run of those
RESULT = 140


class RanksVariant(NamedTuple):
    stage: StageVariant
    statistic: Ranked
    order: tuple[int, ...]  # of the axes, from the one along which the window moves most often
    has_gaps: bool


class _Integers(NamedTuple):
    """An array of them, with 32 bits each."""

    address: Value

    def at(self, place: Operand) -> Value:
        return self.address.code.load(self.address + place * 4, I32).as_count()

    def put(self, place: Operand, value: Value) -> None:
        self.address.code.store(self.address + place * 4, value.resized(I32))


def _sorted_cells(variant: RanksVariant, stage: Stage, keys: Keys, numbers: _Integers) -> tuple[_Integers, Value]:
    """The offsets of the counted cells in the order of their keys, by a radix sort, and how many there are."""
    code, length = stage.code, stage.sizes.staged[0]
    order, spare = (Variable(stage.claim(4 * length)) for _ in range(2))
    _Integers(order.value).put(0, code.integer(0))  # which is read even if no cell counts
    count, first_key = Variable(code.integer(0)), keys.at(stage.staged_row(0, 0))
    differing_bits = Variable(first_key ^ first_key)
    with code.loop(0, stage.lengths[0]) as z, code.loop(0, stage.lengths[1]) as y:
        row = stage.staged_row(z, y)
        with code.loop(row, row + stage.lengths[2]) as offset:
            _Integers(order.value).put(count.value, offset)
            is_counted = keys.count_at(offset) if variant.has_gaps else code.integer(1)
            count.value += is_counted.as_count()
            differing_bits.value |= keys.at(offset) ^ first_key
            if variant.has_gaps:
                numbers.put(offset, length + SPARE_NUMBERS - 1)

    places = _Integers(code.stack(4 * DIGITS))
    with (
        code.loop(0, 8 * keys.size, 8) as shift,
        code.when(~(differing_bits.value.as_count() >> shift & 255).equals(0)),
    ):
        code.return_if_stopped()
        unsorted, sorted_ = _Integers(order.value), _Integers(spare.value)

        def digit_of(offset: Value) -> Value:
            return (keys.at(offset) ^ variant.statistic.lowest_key).as_count() >> shift & DIGITS - 1

        code.clear(places.address, code.integer(4 * DIGITS))
        with code.loop(0, count.value) as at:
            places.put(digit := digit_of(unsorted.at(at)), places.at(digit) + 1)
        total = Variable(code.integer(0))
        with code.loop(0, DIGITS) as digit:
            with_digit = places.at(digit)
            places.put(digit, total.value)
            total.value += with_digit
        with code.loop(0, count.value) as at:
            place = places.at(digit := digit_of(offset := unsorted.at(at)))
            sorted_.put(place, offset)
            places.put(digit, place + 1)
        order.value, spare.value = sorted_.address, unsorted.address
    return _Integers(order.value), count.value


def _start_tally(variant: RanksVariant, stage: Stage, keys: Keys, numbers: _Integers) -> tuple[Tally, _Integers]:
    """Number the cells. Gives an empty tally, and for each number the offset of a cell that has it."""
    code, statistic = stage.code, variant.statistic
    order, count = _sorted_cells(variant, stage, keys, numbers)
    given, nans = (Variable(code.integer(0)) for _ in range(2))
    previous = Variable(~keys.at(order.at(0)))
    with code.loop(0, count) as at:
        key = keys.at(offset := order.at(at))
        given.value += (~key.equals(previous.value)).as_count() if statistic.tally.numbers_equals_alike else 1
        nans.value += key.equals(statistic.lowest_key).as_count()
        numbers.put(offset, given.value - 1)
        order.put(given.value - 1, offset)
        previous.value = key
    memory = stage.claim((stage.sizes.staged[0] + SPARE_NUMBERS) * statistic.tally.number_bytes)
    code.clear(memory, (given.value + SPARE_NUMBERS // 2) * statistic.tally.number_bytes)
    return statistic.tally(statistic, memory, given.value, nans.value), order


def _pool(variant: RanksVariant, stage: Stage) -> None:
    code, sizes, statistic = stage.code, stage.sizes, variant.statistic
    keys = Keys(stage, statistic, LANES, variant.has_gaps)
    numbers = _Integers(stage.claim(4 * sizes.staged[0]))
    tally, cell_with = _start_tally(variant, stage, keys, numbers)
    count = Variable(code.integer(0) if variant.has_gaps else sizes.taps)
    corner, place = Variable(stage.staged_row(0, 0)), [Variable(code.integer(0)) for _ in range(3)]
    results = Results(stage, ONE_LANE)

    def change(taps: Table, by: int) -> None:
        window = _Integers(numbers.address + 4 * corner.value)
        with each_entry(taps, 2) as (first, end), code.loop(first, end, sizes.axes[2].dilation) as tap:
            tally.change(number := window.at(tap), by)
            if variant.has_gaps:
                count.value += (number < tally.numbers).as_count() * by

    def keep_result() -> None:
        key = keys.at(cell_with.at(tally.result(count.value)))
        results.keep([along.value for along in place], statistic.finish(key, count.value >= sizes.parameters.min_count))

    def move(axis: int, direction: Value) -> None:
        back, front = sizes.tables[1 + 2 * axis : 3 + 2 * axis]
        change(Table(*map((direction > 0).select, back, front)), -1)
        corner.value += direction * sizes.axes[axis].stride * (*sizes.staged[1:], 1)[axis]
        place[axis].value += direction
        change(Table(*map((direction > 0).select, front, back)), 1)

    fast, middle, slow = variant.order
    change(sizes.tables[0], 1)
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
        _pool(variant, stage)


def _instructions(layout: Layout, faces: list[Runs], order: tuple[int, ...], key_bytes: int) -> float:
    """`faces` has one for each axis."""
    moves = [2 * (CHANGE * int(lengths_of(faces[place]).sum()) + RUN * len(faces[place])) for place in order]
    turns = 1 / layout.sizes.unit[order[0]]
    sorting = layout.staged_elements * SORT * (1 + min(key_bytes, 4)) + layout.units * layout.sizes.taps * CHANGE
    total: float = sorting + layout.outputs * ((1 - turns) * moves[0] + turns * moves[1] + RESULT)
    return total


def ranks(problem: Problem, specialise: bool) -> Schedule | None:
    statistic = statistic_of(problem)
    if not (specialise and isinstance(statistic, Ranked) and can_stage(problem)):
        return None
    layout, key_bytes = Layout(problem, bits_dtype(statistic.dtype), joins_channels=False), statistic.dtype.itemsize
    layout.cut(BUDGET, LANES, row_overhead=4)
    axes, footprint, unit, staged = layout.axes, layout.footprint, layout.sizes.unit, layout.sizes.staged[0]
    backs = [faces_of(axes, footprint, place)[0] for place in range(3)]
    order = sorted(
        range(3), key=lambda at: (unit[at] == 1, CHANGE * lengths_of(backs[at]).sum() + RUN * len(backs[at]))
    )

    def make_tables() -> list[Runs]:
        """The whole window, and then its two faces along each axis: the offsets at which each run starts and ends."""
        shapes = [runs_of(axes, footprint), *(face for place in range(3) for face in faces_of(axes, footprint, place))]
        return [np.column_stack([layout.offsets(runs[:, :3]), layout.offsets(runs[:, [0, 1, 3]])]) for runs in shapes]

    blueprint = Blueprint(write_ranks_kernel, RanksVariant(layout.variant, statistic, tuple(order), layout.has_gaps))
    scratch_bytes = staged * (2 * key_bytes + 12) + (staged + SPARE_NUMBERS) * statistic.tally.number_bytes
    return layout.schedule(
        blueprint, LANES, scratch_bytes, _instructions(layout, backs, tuple(order), key_bytes), make_tables
    )
