"""This module estimates what a pass over strips costs."""

import math
from collections.abc import Sequence
from dataclasses import replace

from opserve_core.arrays.specs import TensorSpec
from opserve_core.geometry.windows import taps_per_window

from ...jit.machine import machine
from ..costs import LOOP, access, nanoseconds
from .variants import WindowSizes, WindowVariant

# These costs count instructions.
STRIP = 70  # A strip finds its place and its masks.
GENERAL_TAP = 18  # Without a tile, each tap does the same.
ROW = 3  # A row that a tile reads, or that is written, needs addresses and prefetches.
COPIED_PADDING = 8  # Copied padding is looked for under one tap, or along one axis.
# These describe the memory.
RUN_BYTES = 30  # The time of this many bytes is lost wherever a unit's next row starts.
ALIASED_ROW_BYTES = (2048, 4096)  # Rows this far apart fall in the same few sets of the first-level cache.
ALIASING = 1.5  # Such rows are this much slower.
FAR_PIXEL_BYTES = 64 << 10  # A stack's slices are this far apart. Each piece of one then starts on a new page.
PIXELS_FOLLOWED = 64  # Reading channels from so many pixels by turns takes twice as long.


def _converting(variant: WindowVariant) -> float:
    """Count the instructions that convert a tap of integers to the type of their sum."""
    if variant.dtype.kind not in "iu" or variant.breaks_ties:
        return 0
    return variant.statistic.registers(variant.lanes) if variant.statistic else 2 * variant.vectors


def _tiled_rows(variant: WindowVariant, sizes: WindowSizes) -> tuple[float, float]:
    """Count the instructions for each output row, and for the rows that a strip starts with."""
    (depth, height, width), (_, tall, wide), lanes = sizes.axes, variant.tiled.window, variant.lanes
    read = access(variant.dtype, lanes, 1 if variant.across_channels else width.stride) + 1 + _converting(variant)
    padding = (COPIED_PADDING if variant.padding_mode else variant.vectors) * sum(map(wide.may_pad, wide.offsets))
    source_row = ROW * width.stride + width.kernel * read + padding
    if variant.padding_mode:
        source_row += COPIED_PADDING * (3 if depth.kernel > 1 else 1)
    if variant.statistic:
        statistic = replace(variant.statistic, in_order=True)
        merge, registers = statistic.merge_instructions(lanes), statistic.registers(lanes)
        is_spilled = tall.carried_rows / tall.stride * registers > machine().registers * 2 / 3
        source_row += width.kernel * merge
        merges = height.kernel * (merge + 2 * registers * is_spilled)
    else:
        merges = height.kernel * width.kernel * variant.vectors
    new_rows = min(height.kernel, tall.extent - tall.carried_rows)
    return depth.kernel * (new_rows * source_row + merges), depth.kernel * tall.carried_rows * (source_row + merges / 2)


def _general_row(variant: WindowVariant, sizes: WindowSizes) -> float:
    (depth, height, width), lanes = sizes.axes, variant.lanes
    merge: float = variant.vectors
    taps: float = taps_per_window(sizes.axes)
    if variant.statistic:
        merge = replace(variant.statistic.careful, long_chains=True).merge_instructions(lanes)
        taps = math.prod(min(axis.kernel, axis.size) for axis in (depth, height))
        taps *= min(width.kernel, width.size + lanes * width.stride)
    elif variant.sums_at_once > 1 and not variant.padding_mode:  # A tall filter jumps over padding.
        taps = min(height.kernel, height.size)
        taps *= min(width.kernel, width.size) if variant.across_channels else width.kernel
    has_own_columns = variant.is_uneven and not variant.across_channels
    read = access(variant.dtype, lanes, 0 if has_own_columns else variant.spacings.source, masked=True)
    tap = (GENERAL_TAP + read + _converting(variant)) / variant.sums_at_once + merge
    return float(LOOP * (2 + taps / width.kernel) + taps * tap)


def _finishing(variant: WindowVariant, live_lanes: int) -> float:
    """Count the instructions that finish one row of a strip. The last strip of `live_lanes` may need a mask."""
    lanes = variant.lanes
    written = [(variant.result_dtype, variant.spacings.target), (variant.index_dtype, variant.spacings.indices)]
    writing = sum(access(dtype, lanes, spacing) + ROW for dtype, spacing in written if dtype)
    if live_lanes % lanes:
        writing += access(variant.result_dtype, lanes, 1, masked=True) / math.ceil(live_lanes / lanes)
    return writing + (variant.statistic.finish_instructions(lanes) if variant.statistic else 4 * _converting(variant))


def _scattering(variant: WindowVariant, sizes: WindowSizes) -> float:
    _, height, width = sizes.axes
    if variant.across_channels:
        new_pixels: int = math.prod(
            axis.kernel if axis.out == 1 else min(axis.kernel, axis.stride) for axis in (height, width)
        )
        are_far_apart: bool = abs(sizes.source[3]) >= FAR_PIXEL_BYTES and sizes.unit_channels < sizes.channels
        return 1 + new_pixels / PIXELS_FOLLOWED + are_far_apart
    is_cut = sizes.unit_columns < width.out and height.out > 1
    run_bytes: int = sizes.unit_columns * width.stride * variant.dtype.itemsize
    return 1 + RUN_BYTES / run_bytes if is_cut else 1


def cost_of(variant: WindowVariant, sizes: WindowSizes, tensors: Sequence[TensorSpec]) -> float:
    depth, height, width = sizes.axes
    live_lanes, others = (sizes.channels, width.out) if variant.across_channels else (width.out, sizes.channels)
    strips = math.ceil(live_lanes / variant.lanes) * others * depth.out * sizes.multiplier * sizes.batch
    row, first_rows = _tiled_rows(variant, sizes) if variant.tile else (_general_row(variant, sizes), 0)
    starting = math.ceil(height.out / sizes.unit_rows) * (STRIP + first_rows)
    instructions = strips * (starting + height.out * (row + _finishing(variant, live_lanes)))
    if not variant.across_channels and height.out > 1 and sizes.source[3] in ALIASED_ROW_BYTES:
        instructions *= ALIASING
    return nanoseconds(instructions, tensors, _scattering(variant, sizes))
