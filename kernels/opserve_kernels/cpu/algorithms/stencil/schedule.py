"""This module says which problems a stencil takes, how it cuts them, and what that costs."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np

from opserve_core.arrays.specs import Array
from opserve_core.geometry.windows import Axis
from opserve_core.operators.problem import Problem
from opserve_kernels.runtime.buffers import CACHE_LINE, BufferPool
from opserve_kernels.runtime.threads import get_num_threads, run_split

from ...jit.compiler import BoundKernel
from ...jit.machine import machine
from ...jit.packing import Packed, address_of
from ...statistics import statistic_of
from ...statistics.base import Statistic
from ...statistics.maximum import Maximum
from ...statistics.ranked import Ranked
from ..costs import nanoseconds
from ..pieces import even_piece
from ..schedule import Blueprint, Schedule
from ..staged.layout import Layout, can_stage
from ..states import lanes_for
from .kernel import write_stencil_kernel
from .variants import StencilSizes, StencilVariant

MOST_SIDE = 11  # Each column of a window is a read, so wider ones are faster when built from runs.
MOST_SORTED_TAPS = 9  # A kernel has up to three networks, and larger ones are slow to compile.
ROWS_AT_ONCE = 4
BAND_BYTES = 256 << 10  # A unit reads this much of the source, unless its windows need more.
# A unit reads again the rows that it shares with the one above, so it is this many windows tall, or more.
LEAST_BAND_WINDOWS = 32
MOST_BAND_ROWS = 256
HANDED_ON_BYTES = 64 << 10  # The steps along a span hand on this much.
# These costs count instructions.
CALL = 8_000  # A call takes scratch memory, in Python.
STEP = 60  # A few rows find their places.
EDGE_ROW = 12  # This copies a row of an edge.


def _statistic(problem: Problem) -> Statistic | Ranked | None:
    """Return the statistic, if a stencil has a step for it."""
    if problem.missing or problem.converts_to is not None or "indices" in problem.outputs:
        return None
    statistic = statistic_of(problem)
    if isinstance(statistic, Maximum):
        return replace(statistic, in_order=True)
    is_one_rank = isinstance(statistic, Ranked) and statistic.is_one_rank and not statistic.reads_parameter
    return statistic if is_one_rank and problem.taps_per_window <= MOST_SORTED_TAPS else None


def _is_small_and_dense(axis: Axis) -> bool:
    pads_little = max(axis.before, axis.overhang) < axis.kernel and axis.overhang <= axis.after
    return axis.stride == axis.dilation == 1 and 1 < axis.kernel <= MOST_SIDE and pads_little


def _whole(number: int, step: int) -> int:
    return -(-number // step) * step


def _instructions(variant: StencilVariant, sizes: StencilSizes) -> float:
    taps, older, size = sum(map(len, variant.window)), len(variant.window) - 1, variant.statistic.dtype.itemsize
    if isinstance(variant.statistic, Statistic):
        reads = len(frozenset[int]().union(*variant.window))
        along = sum(len(variant.parts_of(columns)) - 1 for columns in set(variant.window))
        down = 2 if len(set(variant.window)) == 1 else older
        for_a_vector = reads + along + down + 3 * older / variant.rows + 4
    else:
        for_a_vector = (0.7 * taps * math.log2(taps) + 3) * (3 if size == 8 else 1)  # Wide cells compare slowly.
    elements = sizes.width.out * variant.channels
    for_a_row = (elements / variant.lanes + 1) * for_a_vector + (elements / sizes.span + 3) * STEP / variant.rows
    for_a_row += 4 * variant.counts_cells * variant.edge / variant.lanes * for_a_vector
    *planes, bands = sizes.grid()
    rows: int = math.prod(planes) * (sizes.height.out + bands * (older + variant.rows // 2))
    return float(CALL + rows * (for_a_row + 2 * EDGE_ROW))


def stencil(problem: Problem, specialise: bool) -> Schedule | None:
    if not (specialise and (statistic := _statistic(problem)) and can_stage(problem)):
        return None
    layout, size = Layout(problem, statistic.dtype, joins_channels=True), statistic.dtype.itemsize
    (depth, height, width), channels = layout.axes, layout.channels
    is_picture = depth == Axis() and layout.sizes.planes[2] == 1 and all(layout.variant.spacings)
    if not (is_picture and _is_small_and_dense(height) and _is_small_and_dense(width)):
        return None
    lanes = lanes_for(statistic) if isinstance(statistic, Statistic) else machine().vector_bytes // size
    edge, elements = _whole(max(1, width.before, width.overhang) * channels, lanes), width.out * channels
    if elements < 2 * edge + lanes:
        return None
    footprint = np.ones((height.kernel, width.kernel)) if layout.footprint is None else layout.footprint[0]
    window = tuple(tuple(np.flatnonzero(row).tolist()) for row in footprint)
    counts_cells = layout.has_bare_padding and isinstance(statistic, Ranked)
    variant = StencilVariant(
        statistic, window, width.kernel, channels, problem.padding_mode, lanes, ROWS_AT_ONCE, edge, counts_cells
    )

    older = height.kernel - 1
    band = min(MOST_BAND_ROWS, max(BAND_BYTES // (elements * size), LEAST_BAND_WINDOWS * older))
    band = even_piece(height.out, band)
    span = _whole(even_piece(elements, HANDED_ON_BYTES // max(size, variant.handed_on_bytes)), lanes)
    padding_row = _whole(max(span, edge) * variant.handed_on_bytes, CACHE_LINE)
    edge_copy = padding_row + _whole((span + variant.edge_pitch) * size, CACHE_LINE)
    scratch_bytes = edge_copy + (band + older) * variant.edge_pitch * size + CACHE_LINE
    source, target = (
        tuple(strides[at] * size for at in (0, 1, 4)) for strides in (layout.sizes.source, layout.sizes.target)
    )
    sizes = StencilSizes(layout.sizes.planes[:2], height, width, source, target, band, span, padding_row, edge_copy)
    numbers, units = Packed(sizes), math.prod(sizes.grid())
    cost = nanoseconds(_instructions(variant, sizes), map(problem.volume, ("input", "output")))

    def run(kernels: Sequence[BoundKernel], tensors: Mapping[str, Array], buffers: BufferPool) -> None:
        source, target = address_of(tensors["input"]), address_of(tensors["output"])

        def task(start: int, stop: int) -> None:
            _held, scratch = buffers.scratch(scratch_bytes)
            kernels[0](numbers.address, source, scratch, target, 0, start, stop)

        run_split(task, units, cost)

    blueprint = Blueprint(write_stencil_kernel, variant)
    return Schedule([blueprint], run, cost, scratch_bytes * min(units, get_num_threads()))
