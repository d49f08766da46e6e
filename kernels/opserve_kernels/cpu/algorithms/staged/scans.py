"""This algorithm slides a box of standard deviations, by van Herk's method: three merges a cell along each axis.

A deviation's state fills four registers, so it must stay in them. Each lane therefore walks a line of its own:

    down the columns    a vector's lanes are neighbouring columns
    along the rows      they are neighbouring rows or, if the window has one row, stretches of that row

Squares of vectors are transposed between the two. Cells are staged as float64, with NaN where no cell counts.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from opserve_core.geometry.windows import kept_axis
from opserve_core.operators.problem import Problem
from opserve_core.statistics import deviation
from opserve_kernels.runtime.buffers import CACHE_LINE

from ...jit.code import F64, I32, Code, Value, Variables
from ...jit.machine import machine
from ...statistics import statistic_of
from ...statistics.base import State, Statistic
from ...statistics.deviation import Deviation
from ...statistics.gaps import Gaps
from ...windows import Windows
from ..schedule import Blueprint, Schedule
from ..states import States
from .layout import Layout, can_stage
from .results import Lanes, Results
from .stage import Cells, Stage, each_unit
from .variants import StageSizes, StageVariant

CELL_BYTES = 8
CELLS_PER_LINE = CACHE_LINE // CELL_BYTES
LEAST_ROWS = 24  # A unit has about this many rows, or those of one window.
STATES_BYTES = 256 << 10  # The states between the two axes are to stay in the second-level cache.
LINE_CELLS = 256  # A stretch has about this many cells, which stay in the first-level cache, or those of one window.
MOST_SCRATCH_BYTES = 256 << 20
# These costs count instructions.
BLOCK = 30  # A block of windows starts two loops.
LINE = 60
FULL_MERGE, ANY_MERGE = 7, 30  # A vector joins a block's sums, where there are no gaps, and where there may be.
FINISH = 12  # This is what a root takes beside the merge that it overlaps.
TRANSPOSE = 3


# This gives the state at a place along a line. It may be promised, by `is_full`, that no lane is empty there.
_Read: TypeAlias = Callable[..., State]
_Use: TypeAlias = Callable[[Value, State], None]  # This takes a window's place along a line, and its state.
_Fetch: TypeAlias = Callable[[Value], None]  # This prefetches a share of the memory that comes next.
_Place: TypeAlias = tuple[Value, Value]  # This is a row of the unit, and an element in it.
_Merge: TypeAlias = Callable[[State, State], State]


class _Block(NamedTuple):
    """A block is the windows from `first` to `end` along a line. There are at most as many as each has taps."""

    first: Value
    end: Value
    taps: Value
    read: _Read
    use: _Use


class ScansVariant(NamedTuple):
    stage: StageVariant
    statistic: Statistic  # It is a deviation, which may be wrapped to leave holes out.
    has_gaps: bool  # Some taps do not count.
    goes_down: bool
    goes_along: bool

    @property
    def deviation(self) -> Deviation:
        deviation = self.statistic.inner if isinstance(self.statistic, Gaps) else self.statistic
        assert isinstance(deviation, Deviation)
        return deviation

    @property
    def lanes(self) -> int:
        return machine().vector_bytes // CELL_BYTES


def _transposed(vectors: Sequence[Value]) -> list[Value]:
    """Transpose a square of vectors, by swapping ever larger corners between pairs of them."""
    square, lanes = list(vectors), len(vectors)
    for bit in (1 << power for power in range(lanes.bit_length() - 1)):
        for at in (at for at in range(lanes) if not at & bit):
            pair = square[at].joined(square[at + bit])
            square[at] = pair.pick(lanes + lane - bit if lane & bit else lane for lane in range(lanes))
            square[at + bit] = pair.pick(lanes + lane if lane & bit else lane + bit for lane in range(lanes))
    return square


def _spread_out(cells: Any) -> Any:
    """Round a length up to an odd number of cache lines, so that rows of that length use all the cache's sets."""
    return ((cells + CELLS_PER_LINE - 1) // CELLS_PER_LINE | 1) * CELLS_PER_LINE


def _line_length(sizes: StageSizes, variant: ScansVariant) -> Any:
    """Return the most elements along a line, with the spare ones that are read or written past its end."""
    return sizes.staged[2] + variant.lanes + variant.stage.channels


def _buffer_lengths(sizes: StageSizes, variant: ScansVariant) -> list[Any]:
    """Return how many states fit in each buffer: a block's suffixes, a column, and the transposed lines."""
    lanes, (_, height, width), rows = variant.lanes, sizes.axes, sizes.unit[1]
    groups = (rows + lanes - 1) // lanes if variant.goes_down else 1
    lines = groups * _line_length(sizes, variant) * int(variant.goes_along)
    return [_spread_out(vectors * lanes) for vectors in (height.kernel + width.kernel, rows, lines)]


class _Scanner:
    """A scanner pools one unit."""

    def __init__(self, variant: ScansVariant, stage: Stage) -> None:
        self.variant, self.stage, self.code = variant, stage, stage.code
        self.deviation, self.lanes, self.channels = variant.deviation, variant.lanes, variant.stage.channels
        self.results = Results(stage, Lanes(self.lanes, self.channels, stride=1))
        self._cells = stage.claim(stage.sizes.staged[0] * CELL_BYTES)
        lengths = _buffer_lengths(stage.sizes, variant)
        self._suffixes, self._column, lines = (
            States(self.deviation, stage.claim(length * self.deviation.state_bytes), length) for length in lengths
        )
        # A line holds cells alone, or whole states. Without gaps, those all have the same count, which is left out.
        self._lines = lines.last_parts(len(lines.parts) - (not variant.has_gaps) if variant.goes_down else 1)
        self._line_results = stage.claim(lengths[2] * CELL_BYTES)

    def put(self, cells: Cells) -> None:
        """Stage cells. A NaN that counts becomes an infinity, which gives NaN as well."""
        statistic, values = self.variant.statistic, self.deviation.lift(cells.values, cells.values)[1]
        if self.variant.has_gaps:
            is_hole = statistic.without_missing(cells.values)[1] if isinstance(statistic, Gaps) else 0
            values = (~cells.counted | is_hole).select(math.nan, values.either_nan(values).select(math.inf, values))
        self.code.store(self._cells + cells.offset * CELL_BYTES, values)

    def _staged(self, at: Value) -> Value:
        return self.code.load(self._cells + at * CELL_BYTES, F64, self.lanes)

    def _lifted(self, cells: Value, is_full: bool) -> State:
        state, may_be_empty = Deviation.alone(cells), self.variant.has_gaps and not is_full
        return self.deviation.only(~cells.either_nan(cells), state) if may_be_empty else state

    def _finished(self, state: State) -> Value:
        count = [state[0].cast("fptosi", I32)] if isinstance(self.variant.statistic, Gaps) else []
        windows = Windows(self.stage.sizes.axes, (), False, self.stage.sizes.parameters)
        return self.variant.statistic.finish([*count, *state], windows)[0]

    def _slide_block(self, block: _Block, empty: State, add: _Merge, join: _Merge) -> None:
        """Make each window of a block by joining a suffix of the block's first window to a prefix of what follows."""
        code, (first, end, taps, read, use) = self.code, block
        buffer = self._suffixes.last_parts(len(empty))
        suffix = Variables(empty)
        with code.loop(1, taps + 1) as length:
            suffix.values = add(suffix.values, read(first + taps - length))
            buffer.store((taps - length) * self.lanes, suffix.values)
        prefix = Variables(empty)
        with code.loop(first, end) as at:
            use(at, join(buffer.load((at - first) * self.lanes, self.lanes), prefix.values))
            prefix.values = add(prefix.values, read(at + taps))  # After the last window this reads a spare cell.

    def _slide_any_block(self, block: _Block) -> None:
        merge = self.deviation.merge
        self._slide_block(block, self.deviation.empty(self.code, self.lanes), merge, merge)

    def _slide_full_block(self, block: _Block) -> None:
        """Slide windows that have no gaps. They all hold the first one's last cell, so all can share its origin."""
        count, origin, *_ = block.read(block.first + block.taps - 1)
        count, deviation = count * block.taps.cast("sitofp", F64), self.deviation

        def added(first: State, second: State) -> State:
            return [one + other for one, other in zip(first, second, strict=True)]

        self._slide_block(
            block,
            empty=deviation.empty(self.code, self.lanes)[2:],
            add=lambda sums, state: added(sums, deviation.sums_from(origin, state)),
            join=lambda suffix, prefix: [count, origin, *added(suffix, prefix)],
        )

    def _slide(self, count: Value, taps: Value, read: _Read, use: _Use) -> None:
        """Hand `use` the place and the state of so many windows along a line. They go in blocks of `taps`."""
        code = self.code
        code.return_if_stopped()
        with code.loop(0, count, taps) as first:
            block = _Block(first, (first + taps).min(count), taps, read, use)
            # The cells' values never choose the way, so that a hole changes no bit of another window.
            if isinstance(self.variant.statistic, Gaps):
                self._slide_any_block(block)
            elif not self.variant.has_gaps:
                self._slide_full_block(block)
            else:
                is_inside = ((read(first)[0] > 0) & (read(block.end + taps - 2)[0] > 0)).all()
                with code.either(is_inside, likely=True) as (inside, at_an_edge):
                    with inside:
                        self._slide_full_block(block._replace(read=lambda at: read(at, is_full=True)))
                    with at_an_edge:
                        self._slide_any_block(block)

    def _go_down(self, z: Value, offset: Value, use: _Use) -> None:
        stage = self.stage

        def read(y: Value, is_full: bool = False) -> State:
            return self._lifted(self._staged(stage.staged_row(z, y) + offset), is_full)

        self._slide(stage.outputs[1], stage.sizes.axes[1].kernel, read, use)

    def _store_transposed(self, at: Value, rows: Sequence[State]) -> None:
        """Store a vector from each of the lanes' lines, as the next few places along all of them."""
        for (_, address), square in zip(self._lines.parts, zip(*rows, strict=True), strict=True):
            for step, vector in enumerate(_transposed(square)):
                self.code.store(address + (at + step) * self.lanes * CELL_BYTES, vector)

    def _go_along(self, z: Value, starts: Sequence[_Place], cells: Value, read: _Read, fetch: _Fetch) -> None:
        """Finish a line of so many cells in each lane. `read` takes an element's number, and so does `fetch`."""
        code, lanes, channels, result = self.code, self.lanes, self.channels, self.results.element

        def result_at(element: Value) -> Value:
            return self._line_results + element * lanes * result.size

        def keep(element: Value, state: State) -> None:
            fetch(element)  # Memory is idle while the roots are taken.
            code.store(result_at(element), self._finished(state))

        with code.loop(0, channels) as channel:
            self._slide(
                cells,
                self.stage.sizes.axes[2].kernel,
                lambda x, is_full=False: read(x * channels + channel, is_full),
                lambda x, state: keep(x * channels + channel, state),
            )
        with code.loop(0, cells * channels, lanes) as turn:
            offset = turn.min(cells * channels - lanes).max(0)  # The last square steps back, and needs no mask.
            square = [code.load(result_at(offset + at), result.stored, lanes) for at in range(lanes)]
            for (y, first), vector in zip(starts, _transposed(square), strict=True):
                self.results.keep([z, y, first + offset], vector, fetches_ahead=False)

    def _pool_down(self, z: Value) -> None:
        with self.results.along_a_row() as (offset,):

            def keep(y: Value, state: State) -> None:
                self.stage.prefetch(z, y, offset, rows_ahead=self.stage.lengths[1])
                self.results.keep([z, y, offset], self._finished(state))

            self._go_down(z, offset, keep)

    def _pool_along(self, z: Value, y: Value) -> None:
        """Pool one row, as a stretch for each lane. The last stretches step back, so that all are equally long."""
        code, stage, lanes, channels, columns = self.code, self.stage, self.lanes, self.channels, self.stage.outputs[2]
        stretch = ((columns + lanes - 1) // lanes).max(lanes).min(columns)
        firsts = [(stretch * lane).min(columns - stretch) * channels for lane in range(lanes)]
        with code.loop(0, (stretch + stage.sizes.axes[2].kernel - 1) * channels, lanes) as offset:
            row = stage.staged_row(z, y) + offset
            self._store_transposed(offset, [[self._staged(row + first)] for first in firsts])

        def read(element: Value, is_full: bool) -> State:
            return self._lifted(self._lines.load(element * lanes, lanes)[0], is_full)

        def fetch(element: Value) -> None:
            stage.prefetch(z, y, stage.lengths[2] * channels + element * lanes, rows_ahead=code.integer(0))
            self.results.prefetch([z, y, element * lanes])

        self._go_along(z, [(y, first) for first in firsts], stretch, read, fetch)

    def _pool_down_and_along(self, z: Value) -> None:
        """Go down each vector of columns, and transpose it into each group of rows' lines. Then go along those."""
        code, stage, lanes, (_, rows, columns) = self.code, self.stage, self.lanes, self.stage.outputs
        column = self._column.last_parts(len(self._lines.parts))
        line_length = _line_length(stage.sizes, self.variant)

        def rows_from(top: Value) -> list[Value]:
            return [(top + lane).min(rows - 1) for lane in range(lanes)]

        with code.loop(0, stage.lengths[2] * self.channels, lanes) as offset:
            self._go_down(z, offset, lambda y, state: column.store(y * lanes, state[-len(column.parts) :]))
            with code.loop(0, rows, lanes) as top:
                states = [column.load(y * lanes, lanes) for y in rows_from(top)]
                self._store_transposed(top // lanes * line_length + offset, states)
        with code.loop(0, rows, lanes) as top:

            def read(element: Value, is_full: bool) -> State:
                state = self._lines.load((top // lanes * line_length + element) * lanes, lanes)
                whole_count = stage.sizes.axes[1].kernel.cast("sitofp", F64).spread(lanes)
                return state if self.variant.has_gaps else [whole_count, *state]

            def fetch(element: Value) -> None:
                y = top + element % lanes
                stage.prefetch(z, y, element, rows_ahead=stage.lengths[1])
                self.results.prefetch([z, y, element])

            self._go_along(z, [(y, code.integer(0)) for y in rows_from(top)], columns, read, fetch)

    def pool_slice(self, z: Value) -> None:
        if not self.variant.goes_along:
            self._pool_down(z)
        elif self.variant.goes_down:
            self._pool_down_and_along(z)
        else:
            with self.code.loop(0, self.stage.outputs[1]) as y:
                self._pool_along(z, y)


def write_scans_kernel(variant: ScansVariant, code: Code, numbers: Value, *arguments: Value) -> None:
    with each_unit(variant.stage, code, numbers, arguments) as stage:
        scanner = _Scanner(variant, stage)
        stage.fill(2 * variant.lanes, scanner.put)
        with code.loop(0, stage.outputs[0]) as z:
            scanner.pool_slice(z)
        scanner.results.write_the_rest()


def _cut(layout: Layout, variant: ScansVariant) -> None:
    """Choose a unit whose lines end where a block of windows does, since part of a block costs much of a whole one."""
    lanes, channels, (_, height, width) = variant.lanes, layout.channels, layout.axes
    rows = math.ceil(LEAST_ROWS / height.kernel) * height.kernel if variant.goes_down else 1
    if variant.goes_down and variant.goes_along:
        rows = max(lanes, rows - rows % lanes)
        cells = STATES_BYTES / (variant.deviation.state_bytes * rows * channels)
        columns = max(2, int(cells / width.kernel) - 1) * width.kernel
    elif variant.goes_along:
        columns = lanes * math.ceil(LINE_CELLS / channels / width.kernel) * width.kernel
    else:
        columns = LINE_CELLS
    layout.cut(0, lanes, row_overhead=0, rows_at_once=min(rows, height.out), columns_at_once=min(columns, width.out))
    staged, in_a_slice, pitch = layout.sizes.staged
    wider = _spread_out(pitch)
    # Each part is scaled by the rows that it has, and one more row is for the spare cells that a scan reads.
    layout.sizes = replace(layout.sizes, staged=((staged // pitch + 2) * wider, in_a_slice // pitch * wider, wider))


def _instructions(layout: Layout, variant: ScansVariant) -> float:
    lanes, channels, (_, height, width) = variant.lanes, layout.channels, layout.axes
    slices, rows, columns = layout.sizes.unit
    merge = ANY_MERGE if isinstance(variant.statistic, Gaps) else FULL_MERGE

    def scan(count: float, taps: int) -> float:
        return LINE + math.ceil(count / taps) * (BLOCK + taps * merge) + count * merge

    total = rows * math.ceil(columns * channels / lanes) * FINISH
    if variant.goes_down:
        total += math.ceil((columns + width.kernel - 1) * channels / lanes) * scan(rows, height.kernel)
    if variant.goes_along:
        lines, cells = (math.ceil(rows / lanes), columns) if variant.goes_down else (rows, max(lanes, columns / lanes))
        transposed = (cells + width.kernel) * (3 if variant.goes_down else 1) + cells
        total += lines * channels * (scan(cells, width.kernel) + TRANSPOSE * transposed)
    return float(layout.units * slices * total)


def scans(problem: Problem, specialise: bool) -> Schedule | None:
    statistic, is_box = statistic_of(problem), problem.footprint is None and can_stage(problem)
    if not (specialise and is_box and isinstance(problem.statistic, deviation.Deviation)):
        return None
    assert isinstance(statistic, Statistic)
    layout = Layout(problem, statistic.dtype, joins_channels=True)
    depth, *plane = layout.axes
    variant = ScansVariant(layout.variant, statistic, layout.has_gaps, plane[0].kernel > 1, plane[1].kernel > 1)
    # The states of integers are exact sums, which other algorithms slide faster, or have an origin of 64 bits.
    has_float_states = set(variant.deviation.parts) == {np.dtype(float)}
    slides = depth == kept_axis(depth.size) and all(axis.stride == axis.dilation == 1 for axis in plane)
    if not (has_float_states and slides and (variant.goes_down or variant.goes_along)):
        return None
    _cut(layout, variant)
    lengths = _buffer_lengths(layout.sizes, variant)
    scratch_bytes = (layout.sizes.staged[0] + lengths[2]) * CELL_BYTES + sum(lengths) * variant.deviation.state_bytes
    if scratch_bytes > MOST_SCRATCH_BYTES:
        return None
    blueprint = Blueprint(write_scans_kernel, variant)
    return layout.schedule(blueprint, variant.lanes, scratch_bytes, _instructions(layout, variant))
