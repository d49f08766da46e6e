"""A sorting network takes small windows of a statistic that sorts. The window is compiled in.

for each vector of windows, a few rows at a time:
    if all of their cells count, and are ordinary: sort them together, sharing what they share
    else: sort each one's keys alone, with the cells that do not count last
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from opserve_core.arrays.dtypes import bits_dtype
from opserve_core.operators.problem import Problem

from ...jit.code import BIT, I16, Code, Flags, Operand, Value, Variable
from ...jit.elements import Element
from ...jit.machine import machine
from ...statistics import statistic_of
from ...statistics.ranked import Ranked
from ...statistics.stored import StoredVectors, Vectors
from ..schedule import Blueprint, Schedule
from .layout import Layout, can_stage
from .parameter import read_parameter, set_parameter
from .results import Lanes, Results
from .shapes import runs_of
from .sorting import Sorter, Tap, comparisons_for, sort_by_table
from .stage import Cells, Stage, each_unit
from .variants import StageVariant

MOST_TAPS = 127  # A count must fit in a byte.
MOST_FOOTPRINT_TAPS = 81  # Each footprint has a kernel of its own, so those must compile more quickly.
MOST_TAPS_AT_ONCE = 250  # The windows that are sorted together have at most so many.
MOST_TAPS_TO_OPTIMISE = 16
# LLVM's time to compile strided reads grows far faster than their number. Past so many vectors, a loop does them.
MOST_UNROLLED_VECTORS, MOST_UNROLLED_MASKS = 150, 40
# A window with more taps is large: loops make its keys and pick its result, so that it compiles in about a second.
MOST_UNROLLED_TAPS = 64
# A kernel has a second network, for keys. If that must sort all of more taps than this, it is a loop too.
MOST_UNROLLED_KEYS = 81
MOST_UNPOLLED_ELEMENTS = 1 << 16  # A longer row polls the stop flag at each vector.
BUDGET_BYTES = 24 << 10
ALL_OFFSETS, TAPS, COMPARISONS = range(3)  # These are the places of the kernel's tables.


class NetworkVariant(NamedTuple):
    stage: StageVariant
    statistic: Ranked
    lanes: Lanes
    taps: tuple[Tap, ...]  # Their columns count elements.
    rows: int  # So many rows of windows are sorted together.
    row_stride: int
    has_bare_padding: bool
    has_long_rows: bool = False

    @property
    def windows(self) -> list[frozenset[Tap]]:
        """Return the taps of the windows that are sorted together, counted from the first one's corner."""
        return [frozenset((z, y + row * self.row_stride, x) for z, y, x in self.taps) for row in range(self.rows)]

    @property
    def all_taps(self) -> list[Tap]:
        """Return the taps of those windows in order, with each tap once."""
        return sorted(frozenset[Tap]().union(*self.windows))

    @property
    def is_large(self) -> bool:
        return len(self.taps) > MOST_UNROLLED_TAPS

    @property
    def gathers(self) -> bool:
        """Return whether a loop first copies each tap's lanes side by side, so that the network has no strided read."""
        return self.lanes.stride > 1 and len(self.all_taps) * (self.lanes.stride - 0.5) > MOST_UNROLLED_VECTORS

    @property
    def gathers_keys(self) -> bool:
        """Return whether a loop makes the keys. Unrolled, each column would have a strided mask of its own."""
        masks = len({x for _, _, x in self.taps}) if self.has_bare_padding and self.lanes.stride > 1 else 0
        return self.gathers or self.is_large or masks * self.lanes.stride > MOST_UNROLLED_MASKS

    @property
    def sorts_keys_by_table(self) -> bool:
        sorts_half = self.statistic.is_one_rank and not self.statistic.reads_parameter
        return self.may_need_keys and not sorts_half and len(self.taps) > MOST_UNROLLED_KEYS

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

    def _bits_at(self, place: list[Value], tap: Sequence[Any]) -> Value:
        (z, y, offset), (_, slice_step, row_step), element = place, self.stage.sizes.staged, self.stage.element
        at = self.stage.windows_row(z, y) + self._column(offset) + (slice_step * tap[0] + row_step * tap[1]) + tap[2]
        return self.lanes.picked(self.code.load(self._cells + at * element.size, element.stored, self.lanes.spanned))

    def _reader(self, place: list[Value]) -> Callable[[Tap], Value]:
        """Return a function that reads a tap of the windows that are sorted together at this place."""
        if not self.variant.gathers:
            return functools.partial(self._bits_at, place)
        code, stage, lanes, element = self.code, self.stage, self.lanes, self.stage.element
        corner = self._cells + (stage.windows_row(place[0], place[1]) + self._column(place[2])) * element.size
        taps = self.variant.all_taps
        gathered = StoredVectors.empty(element, lanes.width, len(taps))
        with code.loop(0, len(taps)) as at:
            offset = code.load(stage.sizes.tables[ALL_OFFSETS].address + 8 * at)
            gathered[at] = lanes.picked(code.load(corner + offset * element.size, element.stored, lanes.spanned))
        return lambda tap: gathered[taps.index(tap)]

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
        (z, y, offset), variant, statistic = place, self.variant, self.statistic
        element, read = Element(self.code, statistic.dtype), self._reader(place)
        # Half types take twice the registers as numbers that they do as keys, and so twice the code.
        as_keys = element.is_half and variant.is_large
        if as_keys:
            sorter = Sorter(lambda tap: statistic.key_of(read(tap)), Value.__gt__)
        else:
            sorter = Sorter(lambda tap: element.widen(read(tap).cast("bitcast", element.stored)), element.greater)
        wanted = statistic.wanted_ranks(len(variant.taps), all_count=True)
        for row, ranked in enumerate(sorter.ranks(variant.windows, wanted)):
            self.stage.prefetch(z, y + row, offset, rows_ahead=self.stage.lengths[1])  # These are the next unit's.
            picks_in_a_loop = variant.sorts_keys_by_table and not statistic.is_one_rank
            vectors = StoredVectors.of(self.stage.element, ranked) if picks_in_a_loop else ranked
            picked = statistic.pick(vectors, None, self.parameter)
            result = (
                statistic.finish(picked, self.code.constant(BIT, 1)) if as_keys else element.narrow(picked, exact=True)
            )
            self.results.keep([z, y + row, offset], result.cast("bitcast", self.stage.element.stored))

    def _is_cell(self, place: list[Value], at: int, distance: Operand) -> Value:
        """Return whether the windows have a cell, and not bare padding, at this distance along axis `at`."""
        code, stage, lanes = self.code, self.stage, self.lanes
        low, high = stage.cells_between(stage.sizes.axes[at])
        if at < 2:
            start: Value = stage.corner[at] + place[at] * stage.sizes.axes[at].stride
            return (start + distance - low).within(high - low)
        first = stage.corner[2] * lanes.channels + self._column(place[2]) + distance
        if self.variant.gathers_keys:
            starts = lanes.picked(code.vector(I16, range(lanes.spanned)))
            start, end = ((edge * lanes.channels - first).max(0).min(lanes.spanned) for edge in (low, high))
            return (starts >= start) & (starts < end)
        before_end, before_start = (
            code.first_lanes(end * lanes.channels - first, lanes.spanned) for end in (high, low)
        )
        return lanes.picked(before_end & ~before_start)

    def _keys(self, place: list[Value]) -> tuple[Vectors, Value]:
        """Return a key for each tap of the windows at this place, and how many of them count."""
        code, statistic, taps = self.code, self.statistic, self.variant.taps
        is_cell = functools.cache(functools.partial(self._is_cell, place))

        def key_at(tap: Sequence[Any], counted: Value) -> tuple[Value, Value]:
            bits = self._bits_at(place, tap)
            counts = ~statistic.is_missing(bits)
            if self.variant.has_bare_padding:
                counts &= is_cell(2, tap[2]) & (is_cell(0, tap[0]) & is_cell(1, tap[1]))
            key = counts.select(statistic.key_of(bits), statistic.highest_key)
            return key, counted + counts.cast("zext", counted.scalar)

        counted = code.constant(self.stage.element.stored, 0, self.lanes.width)
        if not self.variant.gathers_keys:
            keys = []
            for tap in taps:
                key, counted = key_at(tap, counted)
                keys.append(key)
            return keys, counted
        stored, total = StoredVectors.empty(self.stage.element, self.lanes.width, len(taps)), Variable(counted)
        with code.loop(0, len(taps)) as at:
            listed = [code.load(self.stage.sizes.tables[TAPS].address + 8 * (3 * at + axis)) for axis in range(3)]
            stored[at], total.value = key_at(listed, total.value)
        return stored, total.value

    def sort_alone(self, place: list[Value]) -> None:
        stage, statistic, taps = self.stage, self.statistic, self.variant.taps
        (keys, counted), wanted = self._keys(place), statistic.wanted_ranks(len(taps), all_count=False)
        if self.variant.sorts_keys_by_table:
            assert isinstance(keys, StoredVectors)
            sort_by_table(keys, stage.sizes.tables[COMPARISONS])
            ranked: Vectors = keys
        else:
            (in_order,) = Sorter(lambda tap: keys[taps.index(tap)], Value.__gt__).ranks([frozenset(taps)], wanted)
            ranked = StoredVectors.of(stage.element, in_order) if self.variant.is_large else in_order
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
    if statistic.reads_parameter:
        sorting *= 1.3  # Every rank is sorted.
    sorting /= 2 if variant.rows > 1 and statistic.nodata is None else 1
    # Some processors compare vectors of 64 bytes on one unit, and narrower ones have no minimum of 64-bit integers.
    if machine().vector_bytes == 64 or (statistic.dtype.itemsize == 8 and not statistic.is_real):
        sorting *= 2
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
        """Return the tables of the kernel's loops. Those that it does not read are empty."""
        tables = [np.empty(0, np.int64)] * 3
        if variant.gathers:
            tables[ALL_OFFSETS] = np.array(variant.all_taps) @ [*layout.sizes.staged[1:], 1]
        if variant.may_need_keys and variant.gathers_keys:
            tables[TAPS] = np.array(taps)
        if variant.sorts_keys_by_table:
            tables[COMPARISONS] = comparisons_for(count)
        return tables

    blueprint = Blueprint(write_network_kernel, variant, is_tidy=count > MOST_TAPS_TO_OPTIMISE)
    instructions = _instructions(layout, variant)
    return layout.schedule(blueprint, lanes.width, layout.sizes.staged[0] * size, instructions, make_tables)
