"""Small windows, for a statistic that sorts. The window is compiled in, as a sorting network.

for each vector of windows, a few rows at a time:
    if all of their cells count, and are ordinary: sort them together, sharing what they share
    else: sort each one's keys alone, with the cells that do not count last
"""

import functools
import math
from typing import NamedTuple

from opserve_core.arrays.dtypes import bits_dtype
from opserve_core.operators.problem import Problem

from ...jit.code import BIT, Code, Flags, Value
from ...jit.elements import Element
from ...jit.machine import machine
from ...statistics import statistic_of
from ...statistics.ranked import Ranked
from ..schedule import Blueprint, Schedule
from .layout import Layout, can_stage
from .results import Lanes, Results
from .shapes import runs_of
from .sorting import Sorter, Tap
from .stage import Cells, Stage, each_unit
from .variants import StageVariant

MOST_TAPS = 127  # a count must fit in a byte, and a larger network takes too long to compile
MOST_FOOTPRINT_TAPS = 81  # footprints are many, and the first call with each is to take under a second
MOST_TAPS_AT_ONCE = 250  # of the windows that are sorted together
MOST_TAPS_TO_OPTIMISE = 16
BUDGET_BYTES = 24 << 10


class NetworkVariant(NamedTuple):
    stage: StageVariant
    statistic: Ranked
    lanes: Lanes
    taps: tuple[Tap, ...]  # their columns count elements
    rows: int  # of windows, sorted together
    row_stride: int
    has_bare_padding: bool


class _Pooler:
    def __init__(self, variant: NetworkVariant, stage: Stage) -> None:
        self.code, self.variant, self.stage = stage.code, variant, stage
        self.statistic, self.lanes = variant.statistic, variant.lanes
        self.results, self._cells = Results(stage, self.lanes), stage.claim(0)
        need_keys = Flags(self.code, self.lanes.width, stage.element.size)

        def put(cells: Cells) -> None:
            need_keys.add(cells.counted & self.statistic.needs_its_key(cells.values))
            self.code.store(self._cells + cells.offset * stage.element.size, cells.values)

        stage.fill(self.lanes.width, put)
        self.is_ordinary = ~need_keys.any() & (stage.sizes.taps >= stage.sizes.parameters.min_count)

    def _column(self, offset: Value) -> Value:
        """The staged element at which the window of a row's result starts."""
        return offset * (self.lanes.stride or self.stage.sizes.axes[2].stride)

    def _bits_at(self, place: list[Value], tap: Tap) -> Value:
        (z, y, offset), (_, slice_step, row_step), element = place, self.stage.sizes.staged, self.stage.element
        at = self.stage.windows_row(z, y) + self._column(offset) + (slice_step * tap[0] + row_step * tap[1]) + tap[2]
        return self.lanes.picked(self.code.load(self._cells + at * element.size, element.stored, self.lanes.spanned))

    def is_on_cells(self, place: list[Value]) -> Value:
        """Whether the windows that are sorted together touch no padding that holds no cells."""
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
        sorter = Sorter(
            lambda tap: element.widen(self._bits_at(place, tap).cast("bitcast", element.stored)), element.greater
        )
        windows = [
            frozenset((behind, below + row * variant.row_stride, x) for behind, below, x in variant.taps)
            for row in range(variant.rows)
        ]
        for row, ranked in enumerate(
            sorter.ranks(windows, self.statistic.wanted_ranks(len(variant.taps), all_count=True))
        ):
            self.stage.prefetch(z, y + row, offset, rows_ahead=self.stage.lengths[1])  # the next unit
            result = element.narrow(self.statistic.pick(ranked, None), exact=True)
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
            before_end, before_start = (
                code.first_lanes(end * lanes.channels - first, lanes.spanned) for end in (high, low)
            )
            return lanes.picked(before_end & ~before_start)

        keys, counted = {}, code.constant(stage.element.stored, 0, lanes.width)
        for tap in self.variant.taps:
            bits = self._bits_at(place, tap)
            counts = ~statistic.is_missing(bits)
            if self.variant.has_bare_padding:
                counts &= is_cell(2, tap[2]) & (is_cell(0, tap[0]) & is_cell(1, tap[1]))
            keys[tap] = counts.select(statistic.key_of(bits), statistic.highest_key)
            counted += counts.cast("zext", counted.scalar)
        (ranked,) = Sorter(keys.__getitem__, Value.__gt__).ranks(
            [frozenset(keys)], statistic.wanted_ranks(len(keys), all_count=False)
        )
        has_enough = counted > (stage.sizes.parameters.min_count - 1).min(MOST_TAPS)
        self.results.keep(place, statistic.finish(statistic.pick(ranked, counted), has_enough))


def write_network_kernel(variant: NetworkVariant, code: Code, numbers: Value, *arguments: Value) -> None:
    may_need_keys = variant.has_bare_padding or variant.statistic.is_real or variant.statistic.nodata is not None
    with each_unit(variant.stage, code, numbers, arguments) as stage:
        pooler = _Pooler(variant, stage)
        with code.loop(0, stage.outputs[0]) as z, code.loop(0, stage.outputs[1], variant.rows) as first_row:
            code.return_if_stopped()
            y = first_row.min(stage.outputs[1] - variant.rows)
            with pooler.results.along_a_row() as (offset,):
                is_easy = pooler.is_ordinary & (pooler.is_on_cells([z, y, offset]) if variant.has_bare_padding else 1)
                with code.either(is_easy, likely=True) as (together, alone):
                    with together:
                        pooler.sort_together([z, y, offset])
                    with alone, code.loop(y, y + variant.rows) as row:
                        if may_need_keys:
                            pooler.sort_alone([z, row, offset])
        pooler.results.write_the_rest()


def _instructions(layout: Layout, variant: NetworkVariant) -> float:
    taps, statistic, lanes = len(variant.taps), variant.statistic, variant.lanes
    sorting = 0.5 * taps * math.log2(taps) ** 2 + taps * (2 * max(1, lanes.stride) + 4 * (not statistic.is_one_rank))
    sorting /= 2 if variant.rows > 1 and statistic.nodata is None else 1
    sorting *= 3 if statistic.dtype.itemsize == 8 else 1 + (machine().vector_bytes == 64)  # one unit compares 64 bytes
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
    blueprint = Blueprint(write_network_kernel, variant, is_tidy=count > MOST_TAPS_TO_OPTIMISE)
    return layout.schedule(blueprint, lanes.width, layout.sizes.staged[0] * size, _instructions(layout, variant))
