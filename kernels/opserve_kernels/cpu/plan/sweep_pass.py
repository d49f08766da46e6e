"""One planned pass of the sweep. Every choice has its reason."""

import math
from collections.abc import Sequence
from dataclasses import replace

from opserve_core.dtypes import FLOAT_DTYPES, Dtype, sum_dtype
from opserve_core.problem import Problem
from opserve_core.tensors import TensorSpec
from opserve_core.windows import Axis, is_uneven, taps_per_window
from opserve_kernels.runtime.buffers import CACHE_LINE, BufferPool
from opserve_kernels.runtime.threads import run_split

from ..emit.sweep.folds import Keys
from ..emit.sweep.rows import passes_for
from ..emit.sweep.variants import Buffer, Statistic, SweepSizes, SweepVariant
from ..jit.compiler import BoundKernel
from ..jit.machine import machine
from ..jit.packing import Packed, aligned_address_of
from .dimensions import Dimension, arranged

# Up to this overlap, reading each window's rows afresh takes less than sharing them does.
MOST_REREADS = 6
MOST_ROWS_AT_ONCE = 6
# A shuffle takes every n-th cell of `stride` vectors. Past this, taking them one by one is as good.
MOST_SHUFFLED_STRIDE = 8
# A float32 sum is kept as one while no term goes through more additions than this.
MOST_FLOAT32_ADDITIONS = 24
# Of states in a row of a unit. Several such rows are to stay in the first-level cache.
ROW_BYTES = 8 << 10
SUFFIX_BYTES = 4 << 20  # of a unit, unless its windows need more
# A unit reads again the cells that it shares with its neighbours, so it is this many windows across, or more.
LEAST_UNIT_WINDOWS = 4
UNIT_BYTES = 512 << 10  # of the source, unless its windows need more
# Whole vectors are read and written past a row's end.
SPARE_BYTES = 2 * CACHE_LINE * (MOST_SHUFFLED_STRIDE + 2)


def is_one_cell(axis: Axis) -> bool:
    return axis.kernel == axis.parts == 1 and not axis.before and not axis.overhang


def _step(axis: Axis) -> float:
    return axis.stride / axis.parts


def _span(axis: Axis) -> int:
    return axis.extent if axis.parts == 1 else axis.most_taps


def _even_piece(length: int, most: float) -> int:
    return math.ceil(length / math.ceil(length / max(1, most)))


def _pass_count(width: Axis) -> int:
    return len(passes_for(width.kernel, may_repeat=False))


def _builds_runs(width: Axis) -> bool:
    """Whether windows along a row are built from runs, or else scanned one by one."""
    if width.dilation > 1:
        return True
    if width.parts > 1 or width.kernel > 4 * width.size:
        return False
    return (width.stride <= MOST_SHUFFLED_STRIDE and width.out >= 4) or width.overlap > 4 * _pass_count(width)


def _sum_bits(dtype: Dtype, axes: Sequence[Axis]) -> int:
    """Rounded up to where the arithmetic changes, so that more windows share a kernel."""
    bits = (taps_per_window(axes) - 1).bit_length() + 8 * dtype.itemsize
    limits = (23, 32, 52) if dtype.itemsize < 4 else (52,)
    return 64 if dtype in FLOAT_DTYPES else next((most for most in limits if bits <= most), 64)


def constant_divisor(statistic: Statistic, problem: Problem) -> int:
    """That of a plain mean of unsigned integers, if its sums fit in 32 bits; else 0. It is compiled in."""
    taps, dtype = taps_per_window(problem.axes), problem.inputs["input"].dtype
    is_plain = statistic is Statistic.MEAN and problem.divisor.fixed == taps
    is_whole_row = problem.axes[2].out == 1  # then each size of input would compile a kernel
    fits = dtype in ("uint8", "uint16") and taps << 8 * dtype.itemsize <= 2**32
    return taps if is_plain and fits and not is_whole_row else 0


def _sums_fit_16_bits(statistic: Statistic, problem: Problem) -> bool:
    return 0 < constant_divisor(statistic, problem) << 8 * problem.inputs["input"].dtype.itemsize <= 2**16


def wide_state_bytes(statistic: Statistic, problem: Problem, positions: int) -> int:
    dtype = problem.inputs["input"].dtype
    if statistic is Statistic.MEAN:
        return 2 if _sums_fit_16_bits(statistic, problem) else 4 if _sum_bits(dtype, problem.axes) <= 32 else 8
    return Keys.bytes_for(dtype, positions)


def _sums_suit_float32(variant: SweepVariant, axes: Sequence[Axis]) -> bool:
    depth, height, width = axes
    if variant.dtype not in FLOAT_DTYPES or variant.reads_states or variant.writes_states:
        return False
    cells_at_once = max(1, machine().vector_bytes // 8 // variant.channels)
    along = 3 * _pass_count(width) if variant.run_taps else width.most_taps // (4 * cells_at_once) + 8
    down = 2 if variant.slides else depth.most_taps * height.most_taps  # sliding sums run in float64
    fits = (down + (width.most_taps if cells_at_once == 1 else along)) <= MOST_FLOAT32_ADDITIONS
    return fits and sum_dtype(variant.dtype).itemsize == 4


def _with_units(variant: SweepVariant, sizes: SweepSizes) -> tuple[SweepSizes, int]:
    """The sizes with its units and buffers, and how many buffers it takes."""
    depth, height, width = sizes.axes
    has_suffixes, in_place = variant.slides and not variant.can_subtract, not (variant.slides or variant.rows_at_once)
    suffixes = min(height.most_taps, math.ceil(height.size / height.dilation)) if has_suffixes else 0
    row_cells = min(ROW_BYTES, SUFFIX_BYTES / max(1, suffixes)) / variant.state_bytes / variant.channels
    shared_cells = max(0, _span(width) - _step(width))
    cells = max(row_cells - shared_cells, (LEAST_UNIT_WINDOWS - 1) * shared_cells)
    columns = _even_piece(width.out, min(row_cells, UNIT_BYTES / _span(width)) if in_place else cells / _step(width))
    spanned = math.ceil((columns - 1) * _step(width)) + _span(width) + 1
    real_cells = min(spanned, width.size)
    row_bytes = real_cells * variant.channels * variant.dtype.itemsize * min(depth.most_taps, depth.size)
    source_rows = max(UNIT_BYTES / row_bytes, 2 * LEAST_UNIT_WINDOWS * _span(height) * variant.slides)
    rows = _even_piece(height.out, source_rows / _step(height))

    buffered_cells = max(columns, 0 if in_place else spanned if variant.run_taps else real_cells)
    # Floats may fall back on keys, or run in float64.
    state_bytes = max(8, variant.wide_bytes) if variant.dtype in FLOAT_DTYPES else variant.state_bytes
    lines = math.ceil((buffered_cells * variant.channels * state_bytes + SPARE_BYTES) / CACHE_LINE)
    lines |= 1  # which spreads the buffers over the cache's sets
    return replace(sizes, unit_rows=rows, unit_columns=columns, buffer_bytes=lines * CACHE_LINE), len(Buffer) + suffixes


def _merges_in_a_plane(variant: SweepVariant, axes: Sequence[Axis]) -> float:
    depth, height, width = axes
    merged_rows = 3 * max(height.size, height.out) if variant.slides else height.overlap * height.size
    if variant.run_taps:
        along_a_row = _pass_count(width) * (width.out * width.stride + width.extent)
    else:
        along_a_row = math.ceil(width.overlap * width.size) + width.out
    return depth.overlap * depth.size * merged_rows * width.size + depth.out * height.out * along_a_row


def _spacings(width: Dimension, channels: int) -> list[int]:
    lengths = (width.axis.size, width.axis.out, width.axis.out)
    return [int(stride == channels or length == 1) for stride, length in zip(width.strides, lengths, strict=False)]


class SweepPass:
    """Over volumes: the source, the target and any indices. States travel in elements of their size."""

    def __init__(
        self,
        statistic: Statistic,
        problem: Problem,
        axes: Sequence[Axis],
        tensors: Sequence[TensorSpec],
        *,
        reads_states: bool = False,
        writes_states: bool = False,
    ) -> None:
        dtype, indices, is_mean = (
            problem.inputs["input"].dtype,
            problem.outputs.get("indices"),
            statistic is Statistic.MEAN,
        )
        counts_cells = is_mean and not writes_states and not problem.divisor.fixed
        counted = [axis.simplified() for axis in problem.axes] if counts_cells else axes
        dimensions, channels = arranged(axes, counted, tensors, with_indices=bool(indices) and not reads_states)
        depth, height, width = walked = tuple(dimension.axis for dimension in dimensions[2:])
        # Without indices, positions only break ties, and so may count in the order of the walk.
        positions = (
            tuple(along.positions for along in dimensions[2:4]) if indices else (height.size * width.size, width.size)
        )
        position_count = math.prod(axis.size for axis in (problem.axes if indices else walked))

        spacings, builds_runs = _spacings(dimensions[4], channels), _builds_runs(width)
        slides = height.overlap > MOST_REREADS and is_one_cell(depth)
        in_place = is_one_cell(depth) and is_one_cell(height) and spacings[0] and not builds_runs
        self.variant = SweepVariant(
            statistic=statistic,
            dtype=dtype,
            index_dtype=indices.dtype if indices else None,
            wide_bytes=wide_state_bytes(statistic, problem, position_count),
            sum_bits=_sum_bits(dtype, problem.axes) if is_mean else 0,
            reads_states=reads_states,
            writes_states=writes_states,
            channels=channels,
            source_spacing=spacings[0],
            target_spacing=spacings[1],
            index_spacing=spacings[-1],
            is_uneven=is_uneven(problem.axes),
            counts_cells=counts_cells,
            constant_divisor=constant_divisor(statistic, problem),
            slides=slides,
            rows_at_once=0 if slides or in_place else _even_piece(height.most_taps, MOST_ROWS_AT_ONCE),
            run_taps=width.kernel if builds_runs else 0,
            windows_differ=not builds_runs and bool(width.parts > 1 or width.before or width.overhang),
            dilation=width.dilation,
            stride=width.stride if builds_runs and width.stride <= MOST_SHUFFLED_STRIDE else 0,
        )
        if is_mean and _sums_suit_float32(self.variant, walked):
            self.variant = replace(self.variant, wide_bytes=4)

        source, target, *index_strides = (
            tuple(dimension.strides[at] * spec.dtype.itemsize for dimension in dimensions)
            for at, spec in enumerate(tensors)
        )
        sizes = SweepSizes(
            planes=tuple(dimension.axis.size for dimension in dimensions[:2]),
            axes=walked,
            counted_axes=tuple(dimension.counted for dimension in dimensions[2:]),
            attributes=tuple(problem.divisor),
            source=source,
            target=target,
            indices=index_strides[0] if index_strides else target,
            positions=positions,
            phases=height.dilation // math.gcd(height.dilation, height.stride),
        )
        sizes, buffers = _with_units(self.variant, sizes)
        self.scratch = TensorSpec([buffers * sizes.buffer_bytes + CACHE_LINE], "uint8")  # of each thread
        self._sizes, self.units = Packed(sizes), math.prod(sizes.grid())
        self.taps = math.ceil(math.prod(sizes.planes) * channels * _merges_in_a_plane(self.variant, walked))
        self._cost_bytes = sum(spec.nbytes for spec in tensors) + self.taps * self.variant.state_bytes // 8

    def run(self, kernel: BoundKernel, source: int, target: int, indices: int, buffers: BufferPool) -> None:
        def task(start: int, stop: int) -> None:
            scratch = buffers.empty(self.scratch)
            kernel(self._sizes.address, source, aligned_address_of(scratch), target, indices, start, stop)

        run_split(task, self.units, self._cost_bytes)
