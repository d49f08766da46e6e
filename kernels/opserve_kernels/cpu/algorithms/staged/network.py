"""A sorting network takes small windows of a statistic that sorts. The window is compiled in.

for each vector of windows, a few rows at a time:
    if all of their cells count, and are ordinary: sort them together, sharing what they share
    else: sort each one's keys alone, with the cells that do not count last
"""

import functools
import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from opserve_core.arrays.dtypes import bits_dtype
from opserve_core.operators.problem import Problem

from ...jit.code import BIT, I16, Code, Flags, Value, Variable
from ...jit.elements import Element
from ...jit.machine import machine
from ...statistics import statistic_of
from ...statistics.ranked import Ranked
from ..schedule import Blueprint, Schedule
from .layout import Layout, can_stage
from .parameter import read_parameter, set_parameter
from .results import Lanes, Results
from .shapes import runs_of
from .sorting import Sorter, Tap, comparisons_for, sorted_by_table
from .stage import Cells, Stage, each_entry, each_unit
from .variants import StageVariant

MOST_TAPS = 127  # A count must fit in a byte.
MOST_FOOTPRINT_TAPS = 81  # Each footprint has a kernel of its own, so those must compile more quickly.
MOST_TAPS_AT_ONCE = 250  # The windows that are sorted together have at most so many.
MOST_TAPS_TO_OPTIMISE = 16
# LLVM's time to compile strided reads grows far faster than their number. Past so many vectors, a loop does them.
MOST_UNROLLED_VECTORS = 160
# A kernel has a second network, for keys. With more taps that is a loop, or the two would take too long to compile.
MOST_UNROLLED_MEDIAN_KEYS, MOST_UNROLLED_KEYS = 81, 64
MOST_UNPOLLED_ELEMENTS = 1 << 16  # A longer row polls the stop flag at each vector.
BUDGET_BYTES = 24 << 10


class NetworkVariant(NamedTuple):
    stage: StageVariant
    statistic: Ranked
    lanes: Lanes
    taps: tuple[Tap, ...]  # Their columns count elements.
    rows: int  # So many rows of windows are sorted together.
    row_stride: int
    has_bare_padding: bool
    has_long_rows: bool = False

    def windows(self, rows: int) -> list[frozenset[Tap]]:
        """Return the taps of so many windows, each a row below the last, counted from the first one's corner."""
        return [frozenset((z, y + row * self.row_stride, x) for z, y, x in self.taps) for row in range(rows)]

    def taps_of(self, rows: int) -> list[Tap]:
        """Return the taps of those windows in order, with each tap once."""
        return sorted(frozenset[Tap]().union(*self.windows(rows)))

    @property
    def gathers(self) -> bool:
        """Return whether a loop first copies each tap's lanes side by side, so that the network has no strided read."""
        return self.lanes.stride > 2 and len(self.taps_of(self.rows)) * self.lanes.stride > MOST_UNROLLED_VECTORS

    @property
    def sorts_keys_by_table(self) -> bool:
        sorts_half = self.statistic.is_one_rank and not self.statistic.reads_parameter
        return len(self.taps) > (MOST_UNROLLED_MEDIAN_KEYS if sorts_half else MOST_UNROLLED_KEYS)

    @property
    def may_need_keys(self) -> bool:
        return self.has_bare_padding or self.statistic.is_real or self.statistic.nodata is not None


class _Pooler:
    def __init__(self, variant: NetworkVariant, stage: Stage, parameter: Value | None) -> None:
        self.code, self.variant, self.stage, self.parameter = stage.code, variant, stage, parameter
        self.statistic, self.lanes = variant.statistic, variant.lanes
        self.results, self._cells = Results(stage, self.lanes), stage.claim(0)
        need_keys = Flags(self.code, self.lanes.width, stage.element.size)

        def put(cells: Cells) -> None:
            need_keys.add(cells.counted & self.statistic.needs_its_key(cells.values))
            self.code.store(self._cells + cells.offset * stage.element.size, cells.values)

        stage.fill(self.lanes.width, put)
        self.is_ordinary = ~need_keys.any() & (stage.sizes.taps >= stage.sizes.parameters.min_count)

    def _column(self, offset: Value) -> Value:
        """Return the staged element at which the window of a row's result starts."""
        return offset * (self.lanes.stride or self.stage.sizes.axes[2].stride)

    def _bits_at(self, place: list[Value], tap: Tap) -> Value:
        (z, y, offset), (_, slice_step, row_step), element = place, self.stage.sizes.staged, self.stage.element
        at = self.stage.windows_row(z, y) + self._column(offset) + (slice_step * tap[0] + row_step * tap[1]) + tap[2]
        return self.lanes.picked(self.code.load(self._cells + at * element.size, element.stored, self.lanes.spanned))

    def _reader(self, place: list[Value], rows: int) -> Callable[[Tap], Value]:
        """Return a function that reads a tap of the windows at this place, and in so many rows from there."""
        if not self.variant.gathers:
            return functools.partial(self._bits_at, place)
        code, stage, lanes, element = self.code, self.stage, self.lanes, self.stage.element
        taps, vector_bytes = self.variant.taps_of(rows), lanes.width * element.size
        corner = self._cells + (stage.windows_row(place[0], place[1]) + self._column(place[2])) * element.size
        gathered = code.stack(len(taps) * vector_bytes)
        end = Variable(gathered)
        with each_entry(stage.sizes.tables[rows > 1]) as (offset,):
            spanned = code.load(corner + offset * element.size, element.stored, lanes.spanned)
            code.store(end.value, lanes.picked(spanned))
            end.value += vector_bytes
        return lambda tap: code.load(gathered + taps.index(tap) * vector_bytes, element.stored, lanes.width)

    def is_on_cells(self, place: list[Value]) -> Value:
        """Return whether the windows that are sorted together touch no padding that holds no cells."""
        (z, y, offset), stage, lanes = place, self.stage, self.lanes
        last_column = ((offset + lanes.elements - 1) // lanes.channels).min(stage.outputs[2] - 1)
        ends = (z, z), (y, y + self.variant.rows - 1), (offset // lanes.channels, last_column)
        is_on_cells = self.code.constant(BIT, 1)
        for axis, corner, (first, last) in zip(stage.sizes.axes, stage.corner, ends, strict=True):
            low, high = stage.cells_between(axis)
            is_on_cells &= (corner + first * axis.stride >= low) & (corner + last * axis.stride + axis.extent <= high)
        return is_on_cells

    def sort_together(self, place: list[Value]) -> None:
        (z, y, offset), variant, element = place, self.variant, Element(self.code, self.statistic.dtype)
        read, windows = self._reader(place, variant.rows), variant.windows(variant.rows)
        sorter = Sorter(lambda tap: element.widen(read(tap).cast("bitcast", element.stored)), element.greater)
        for row, ranked in enumerate(
            sorter.ranks(windows, self.statistic.wanted_ranks(len(variant.taps), all_count=True))
        ):
            self.stage.prefetch(
                z, y + row, offset, rows_ahead=self.stage.lengths[1]
            )  # These cells are the next unit's.
            result = element.narrow(self.statistic.pick(ranked, None, self.parameter), exact=True)
            self.results.keep([z, y + row, offset], result.cast("bitcast", self.stage.element.stored))

    def sort_alone(self, place: list[Value]) -> None:
        code, stage, statistic, lanes = self.code, self.stage, self.statistic, self.lanes

        @functools.cache
        def is_cell(at: int, distance: int) -> Value:
            low, high = stage.cells_between(stage.sizes.axes[at])
            if at < 2:
                start: Value = stage.corner[at] + place[at] * stage.sizes.axes[at].stride
                return (start + distance - low).within(high - low)
            first = stage.corner[2] * lanes.channels + self._column(place[2]) + distance
            if self.variant.gathers:
                starts = lanes.picked(code.vector(I16, range(lanes.spanned)))
                start, end = ((edge * lanes.channels - first).max(0).min(lanes.spanned) for edge in (low, high))
                return (starts >= start) & (starts < end)
            before_end, before_start = (
                code.first_lanes(end * lanes.channels - first, lanes.spanned) for end in (high, low)
            )
            return lanes.picked(before_end & ~before_start)

        keys, counted = {}, code.constant(stage.element.stored, 0, lanes.width)
        read = self._reader(place, rows=1)
        for tap in self.variant.taps:
            bits = read(tap)
            counts = ~statistic.is_missing(bits)
            if self.variant.has_bare_padding:
                counts &= is_cell(2, tap[2]) & (is_cell(0, tap[0]) & is_cell(1, tap[1]))
            keys[tap] = counts.select(statistic.key_of(bits), statistic.highest_key)
            counted += counts.cast("zext", counted.scalar)
        wanted = statistic.wanted_ranks(len(keys), all_count=False)
        if self.variant.sorts_keys_by_table:
            ranked = sorted_by_table(list(keys.values()), stage.sizes.tables[2])[wanted.start : wanted.stop]
        else:
            (ranked,) = Sorter(keys.__getitem__, Value.__gt__).ranks([frozenset(keys)], wanted)
        has_enough = counted > (stage.sizes.parameters.min_count - 1).min(MOST_TAPS)
        self.results.keep(place, statistic.finish(statistic.pick(ranked, counted, self.parameter), has_enough))


def write_network_kernel(variant: NetworkVariant, code: Code, numbers: Value, *arguments: Value) -> None:
    parameter = read_parameter(variant.statistic, numbers)
    with each_unit(variant.stage, code, numbers, arguments) as stage:
        pooler = _Pooler(variant, stage, parameter)
        with code.loop(0, stage.outputs[0]) as z, code.loop(0, stage.outputs[1], variant.rows) as first_row:
            code.return_if_stopped()
            y = first_row.min(stage.outputs[1] - variant.rows)
            with pooler.results.along_a_row() as (offset,):
                if variant.has_long_rows:
                    code.return_if_stopped()
                is_easy = pooler.is_ordinary & (pooler.is_on_cells([z, y, offset]) if variant.has_bare_padding else 1)
                with code.either(is_easy, likely=True) as (together, alone):
                    with together:
                        pooler.sort_together([z, y, offset])
                    with alone, code.loop(y, y + variant.rows) as row:
                        if variant.may_need_keys:
                            pooler.sort_alone([z, row, offset])
        pooler.results.write_the_rest()


def _instructions(layout: Layout, variant: NetworkVariant) -> float:
    taps, statistic, lanes = len(variant.taps), variant.statistic, variant.lanes
    sorting = 0.5 * taps * math.log2(taps) ** 2 + taps * (2 * max(1, lanes.stride) + 4 * (not statistic.is_one_rank))
    sorting *= 1.3 if statistic.reads_parameter else 1  # Every rank is sorted.
    sorting /= 2 if variant.rows > 1 and statistic.nodata is None else 1
    # Processors compare 64-bit integers slowly, and have only one unit that compares vectors of 64 bytes.
    sorting *= 3 if statistic.dtype.itemsize == 8 else 1 + (machine().vector_bytes == 64)
    row_length = layout.axes[2].out * layout.channels
    return sorting * layout.outputs / row_length * math.ceil(row_length / lanes.elements)


def network(problem: Problem, specialise: bool) -> Schedule | None:
    statistic, count = statistic_of(problem), problem.taps_per_window
    most_taps = MOST_TAPS if problem.footprint is None else MOST_FOOTPRINT_TAPS
    if not (specialise and isinstance(statistic, Ranked) and count <= most_taps and can_stage(problem)):
        return None
    layout, size = Layout(problem, bits_dtype(statistic.dtype), joins_channels=True), statistic.dtype.itemsize
    (depth, height, width), lanes = layout.axes, layout.lanes(max(4, machine().vector_bytes // size))
    taps = tuple(
        (z * depth.dilation, y * height.dilation, x * width.dilation * layout.channels)
        for z, y, first, end in runs_of(layout.axes, layout.footprint).tolist()
        for x in range(first, end)
    )
    most_rows = (
        min(height.out, MOST_TAPS_AT_ONCE // count) if height.stride < height.kernel and height.dilation == 1 else 1
    )
    rows = next(rows for rows in (8, 4, 2, 1) if rows <= most_rows)
    stage, row_stride = layout.variant._replace(rows_at_once=rows), height.stride if rows > 1 else 0
    variant = NetworkVariant(stage, statistic, lanes, taps, rows, row_stride, layout.has_bare_padding)
    columns = max(1, lanes.elements // layout.channels)
    layout.cut(
        BUDGET_BYTES // size, lanes.width, row_overhead=8 * lanes.width, rows_at_once=rows, columns_at_once=columns
    )
    set_parameter(layout, statistic.parameter_of(problem))
    variant = variant._replace(has_long_rows=layout.sizes.results[2] > MOST_UNPOLLED_ELEMENTS)

    def make_tables() -> list[NDArray[np.int64]]:
        """List the offsets to gather for one window, those for windows that are sorted together, and comparisons."""
        steps, unused = [*layout.sizes.staged[1:], 1], np.empty(0, np.int64)
        offsets = [np.array(variant.taps_of(windows)) @ steps if variant.gathers else unused for windows in (1, rows)]
        return [*offsets, comparisons_for(count) if variant.sorts_keys_by_table and variant.may_need_keys else unused]

    blueprint = Blueprint(write_network_kernel, variant, is_tidy=count > MOST_TAPS_TO_OPTIMISE)
    instructions = _instructions(layout, variant)
    return layout.schedule(blueprint, lanes.width, layout.sizes.staged[0] * size, instructions, make_tables)
