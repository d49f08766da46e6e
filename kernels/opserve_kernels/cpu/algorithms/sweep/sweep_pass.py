"""This module plans one pass of the sweep: the cheapest way down the columns and along the rows, and its units."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace

from opserve_core.arrays.specs import TensorSpec
from opserve_core.geometry.windows import Axis, is_uneven
from opserve_core.operators.problem import Problem
from opserve_kernels.runtime.buffers import CACHE_LINE, BufferPool
from opserve_kernels.runtime.threads import run_split

from ...jit.compiler import BoundKernel
from ...jit.elements import Spacings
from ...jit.machine import machine
from ...jit.packing import Packed
from ...statistics.base import MOST_SHORT_CHAIN, MOST_SHORT_POSITIONS, Statistic
from ...windows import Parameters
from ..pieces import even_piece
from ..schedule import Blueprint
from ..states import lanes_for
from .cost import cost_of
from .dimensions import Dimension, arranged
from .kernel import write_sweep_kernel
from .rows import passes_for
from .variants import Along, Buffer, Down, Method, SweepSizes, SweepVariant

MOST_ROWS_AT_ONCE = 6
MOST_ROWS_TOGETHER = 25  # This counts a window's rows in all its slices.
MOST_WINDOWS_TOGETHER = 4
# A shuffle takes every n-th cell of `stride` vectors. Past this, taking them one by one is as good.
MOST_SHUFFLED_STRIDE = 8
# A unit uses this many bytes of rows at once, which are to stay in the first-level cache, or else the second.
LIVE_BYTES, LONG_LIVE_BYTES = 32 << 10, 128 << 10
SUFFIX_BYTES = 4 << 20  # A unit has this much, unless its windows need more.
# A unit reads again the cells that it shares with its neighbours, so it is this many windows across, or more.
LEAST_UNIT_WINDOWS = 4
UNIT_BYTES = 512 << 10  # A unit reads this much of the source, unless its windows need more.
# Whole vectors are read and written past a row's end.
SPARE_STATES = CACHE_LINE * (MOST_SHUFFLED_STRIDE + 2)
MOST_BLOCK_TAPS = 16
MOST_ROWS_IN_PLACE = 9
MOST_BLOCK_READS_IN_PLACE = 25  # Each vector of each row is read by code of its own, which takes time to compile.
# A scan of channels reads a window's cells by turns. No prefetcher follows several rows of longer cells than this.
MOST_CELL_BYTES_IN_PLACE = 2 * CACHE_LINE


def is_one_cell(axis: Axis) -> bool:
    return axis.kernel == 1 and _has_all_taps(axis)


def _step(axis: Axis) -> float:
    return axis.stride / axis.parts


def _has_all_taps(axis: Axis) -> bool:
    """Return whether no window reaches into padding."""
    return axis.parts == 1 and not axis.before and not axis.overhang


def _ways_along(width: Axis, cells_in_a_vector: int) -> Iterator[Along]:
    if width.dilation == 1:
        yield Along(windows_differ=not _has_all_taps(width))
        if _has_all_taps(width) and width.kernel == width.stride <= MOST_BLOCK_TAPS and cells_in_a_vector > 1:
            yield Along(block_taps=width.kernel)
    if width.parts == 1 and width.extent <= 4 * width.size:
        yield Along(width.kernel, width.dilation, width.stride if width.stride <= MOST_SHUFFLED_STRIDE else 0)


def _ways_down(depth: Axis, height: Axis, along: Along, adjoins: bool, cell_bytes: int) -> Iterator[Down]:
    most_rows = MOST_ROWS_IN_PLACE if cell_bytes <= MOST_CELL_BYTES_IN_PLACE else 1
    most_rows = min(most_rows, MOST_BLOCK_READS_IN_PLACE // max(1, along.block_taps))
    has_few_rows = _has_all_taps(depth) and _has_all_taps(height) and depth.kernel * height.kernel <= most_rows
    if has_few_rows and adjoins and not along.run_taps:
        yield Down(Method.IN_PLACE, height.kernel, depth.kernel)
    yield Down(Method.AFRESH, even_piece(height.most_taps, MOST_ROWS_AT_ONCE))
    if is_one_cell(depth) and height.overlap > 2:
        yield Down(Method.SLIDING)
    is_dense = adjoins and height.stride == height.dilation == depth.dilation == 1 and not is_uneven([depth, height])
    if is_dense and height.kernel > 1 and height.kernel * depth.kernel <= MOST_ROWS_TOGETHER:
        yield Down(Method.TOGETHER, height.kernel, depth.kernel, min(height.kernel, MOST_WINDOWS_TOGETHER))


def _longest_chain(variant: SweepVariant, axes: Sequence[Axis]) -> int:
    """Return the most merges that a cell goes through. Those of a sliding window are kept wide, and count as two."""
    depth, height, width = axes
    if variant.along.block_taps:
        along = 4
    elif variant.along.run_taps:
        along = 3 * len(passes_for(width.kernel, may_repeat=False))
    else:
        cells_at_once = machine().vector_bytes // 8 // variant.channels
        along = width.most_taps // (4 * cells_at_once) + 8 if cells_at_once > 1 else width.most_taps
    down = {Method.SLIDING: 2, Method.TOGETHER: 8}.get(variant.down.method, depth.most_taps * height.most_taps)
    return down + along


def _with_units(variant: SweepVariant, sizes: SweepSizes) -> SweepSizes:
    (depth, height, width), down = sizes.axes, variant.down
    slides, in_place = down.method is Method.SLIDING, down.method is Method.IN_PLACE
    has_suffixes = slides and not variant.statistic.can_subtract
    suffixes = min(height.most_taps, math.ceil(height.size / height.dilation)) if has_suffixes else 0
    cell_bytes = variant.statistic.state_bytes * variant.channels
    live_rows = 8 if slides or height.out == 1 else 4
    if down.windows > 1:
        live_rows = min(16, down.rows * down.slices + 2 * down.windows - 1)
    live_bytes = LONG_LIVE_BYTES if machine().needs_long_runs else LIVE_BYTES
    row_cells = min(live_bytes / live_rows, SUFFIX_BYTES / max(1, suffixes)) / cell_bytes
    shared_cells = max(0, width.span - _step(width))
    cells = max(row_cells - shared_cells, (LEAST_UNIT_WINDOWS - 1) * shared_cells)
    columns = even_piece(width.out, min(row_cells, UNIT_BYTES / width.span) if in_place else cells / _step(width))
    spanned = math.ceil((columns - 1) * _step(width)) + width.span + 1
    real_cells = min(spanned, width.size)
    row_bytes = real_cells * variant.channels * variant.statistic.dtype.itemsize * min(depth.most_taps, depth.size)
    source_rows = max(UNIT_BYTES / row_bytes, 2 * LEAST_UNIT_WINDOWS * height.span * slides)
    rows = math.ceil(even_piece(height.out, source_rows / _step(height)) / down.windows) * down.windows

    buffered_cells = max(columns, 0 if in_place else spanned if variant.along.run_taps else real_cells)
    lines = math.ceil((buffered_cells * variant.channels + SPARE_STATES) / CACHE_LINE) + variant.along.block_taps
    length = (lines | 1) * CACHE_LINE  # An odd number spreads the buffers over the cache's sets.
    buffers = Buffer.MERGED + down.windows + suffixes
    if height == Axis():  # What is prefetched as the next row is then the next unit.
        source, target = (
            (*steps[:3], steps[4] * int(columns * by), steps[4])
            for steps, by in ((sizes.source, _step(width)), (sizes.target, 1))
        )
        sizes = replace(sizes, source=source, target=target)
    return replace(sizes, unit_rows=rows, unit_columns=columns, buffer_length=length, buffers=buffers)


def _spacings(width: Dimension, channels: int) -> Spacings:
    lengths = (width.axis.size, width.axis.out, width.axis.out)
    adjoin = [int(stride == channels or length == 1) for stride, length in zip(width.strides, lengths, strict=False)]
    return Spacings(adjoin[0], adjoin[1], adjoin[-1])


def _scratch_bytes(variant: SweepVariant, sizes: SweepSizes) -> int:
    """Return each thread's scratch bytes. A sliding window's prefix comes before the buffers."""
    nbytes: int = (sizes.buffers + 1) * sizes.buffer_length * variant.widest_state_bytes + CACHE_LINE
    return nbytes


class SweepPass:
    """A pass goes over volumes: the source, the target and any indices. States travel in elements of their size."""

    def __init__(
        self, statistic: Statistic, problem: Problem, axes: Sequence[Axis], tensors: Sequence[TensorSpec]
    ) -> None:
        indices = problem.outputs.get("indices")
        reads_states, writes_states = (spec.dtype.names is not None for spec in tensors[:2])
        counted = (
            [axis.simplified() for axis in problem.axes] if statistic.reads_lengths and not writes_states else axes
        )
        dimensions, channels = arranged(axes, counted, tensors, with_indices=bool(indices) and not reads_states)
        depth, height, width = walked = tuple(dimension.axis for dimension in dimensions[2:])
        # Without indices, positions only break ties, and so may count in the order of the walk.
        positions = (
            [along.positions for along in dimensions[2:4]] if indices else [height.size * width.size, width.size]
        )
        if math.prod(axis.size for axis in walked) >= MOST_SHORT_POSITIONS and not (reads_states or writes_states):
            statistic = replace(statistic, long_positions=True)
        strides = list(zip(*(dimension.strides for dimension in dimensions), strict=True))
        sizes = SweepSizes(
            planes=tuple(dimension.axis.size for dimension in dimensions[:2]),
            axes=walked,
            counted_axes=tuple(dimension.counted for dimension in dimensions[2:]),
            parameters=Parameters.of(problem),
            source=strides[0],
            target=strides[1],
            indices=strides[-1],
            states_between=tensors[writes_states].size,
            positions=tuple(positions),
            phases=height.dilation // math.gcd(height.dilation, height.stride),
        )
        spacings = _spacings(dimensions[4], channels)

        def planned(along: Along, down: Down) -> tuple[float, SweepVariant, SweepSizes]:
            variant = SweepVariant(
                statistic=statistic,
                index_dtype=indices.dtype if indices else None,
                reads_states=reads_states,
                writes_states=writes_states,
                channels=channels,
                spacings=spacings,
                is_uneven=is_uneven(problem.axes),
                down=down,
                along=along,
            )
            if not statistic.picks_a_cell and _longest_chain(variant, walked) > MOST_SHORT_CHAIN:
                variant = replace(variant, statistic=replace(statistic, long_chains=True))
            cut = _with_units(variant, sizes)
            scratch = TensorSpec([_scratch_bytes(variant, cut)], "uint8")
            return cost_of(variant, cut, [*tensors, scratch]), variant, cut

        ways = [
            planned(along, down)
            for along in _ways_along(width, lanes_for(statistic) // channels)
            for down in _ways_down(depth, height, along, bool(spacings.source), channels * statistic.dtype.itemsize)
        ]
        self.cost, variant, sizes = min(ways, key=lambda way: way[0])
        self.blueprint, self.scratch_bytes = Blueprint(write_sweep_kernel, variant), _scratch_bytes(variant, sizes)
        self._sizes, self.units = Packed(sizes), math.prod(sizes.grid())

    def run(self, kernel: BoundKernel, source: int, target: int, indices: int, buffers: BufferPool) -> None:
        def task(start: int, stop: int) -> None:
            _held, scratch = buffers.scratch(self.scratch_bytes)
            kernel(self._sizes.address, source, scratch, target, indices, start, stop)

        run_split(task, self.units, self.cost)
