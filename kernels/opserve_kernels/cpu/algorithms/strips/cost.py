"""What a pass over strips costs."""

import math
from collections.abc import Sequence
from dataclasses import replace

from opserve_core.tensors import TensorSpec
from opserve_core.windows import taps_per_window

from ...jit.machine import machine
from ..costs import LOOP, access, nanoseconds
from .variants import WindowSizes, WindowVariant

# In instructions:
STRIP = 70  # finding its place and its masks
GENERAL_TAP = 18  # the same for one tap, without a tile
ROW = 3  # the addresses and prefetches of one that a tile reads, or that is written
COPIED_PADDING = 8  # looking for it under one tap, or along one axis
RUN_BYTES = 30  # their time is lost wherever a unit's next row starts
ALIASED_ROW_BYTES, ALIASING = (
    (2048, 4096),
    1.5,
)  # rows this far apart fall in the same few sets of the first-level cache
FAR_PIXEL_BYTES = 64 << 10  # as a stack's slices are. Each piece of one then starts on a new page
PIXELS_FOLLOWED = 64  # reading channels from so many pixels by turns takes twice as long


def cost_of(variant: WindowVariant, sizes: WindowSizes, tensors: Sequence[TensorSpec]) -> float:
    (depth, height, width), lanes, statistic = sizes.axes, variant.lanes, variant.statistic
    if statistic:
        statistic = replace(statistic, in_order=True) if variant.tile else replace(statistic.careful, long_chains=True)
    merge = statistic.merge_instructions(lanes) if statistic else variant.vectors
    live = sizes.channels if variant.across_channels else width.out
    strips = math.ceil(live / lanes)
    written = [(variant.dtype, variant.spacings.target), (variant.index_dtype, variant.spacings.indices)]
    finish = sum(access(dtype, lanes, spacing) + ROW for dtype, spacing in written if dtype)
    finish += access(variant.dtype, lanes, 1, masked=True) * (live % lanes > 0) / strips
    finish += statistic.finish_instructions(lanes) if statistic else 0
    converting: float = 0  # a tap of integers, to the type of their sum
    if variant.dtype.kind in "iu" and not variant.breaks_ties:
        converting = statistic.registers(lanes) if statistic else 2 * variant.vectors
    finish += 0 if statistic else 4 * converting
    if variant.tile:
        tall, wide = variant.tile.window[1:]
        registers = statistic.registers(lanes) if statistic else 0
        is_spilled = tall.carried_rows / tall.stride * registers > machine().registers * 2 / 3
        read = access(variant.dtype, lanes, 1 if variant.across_channels else width.stride) + 1
        read += (
            converting
            + (COPIED_PADDING if variant.padding_mode else variant.vectors)
            * sum(map(wide.may_pad, wide.offsets))
            / wide.kernel
        )
        source_row = (
            ROW * width.stride
            + COPIED_PADDING * bool(variant.padding_mode) * (1 + 2 * (depth.kernel > 1))
            + width.kernel * read
            + (width.kernel * merge if statistic else 0)
        )
        new_rows = min(height.kernel, tall.extent - tall.carried_rows)
        merges = height.kernel * (1 if statistic else width.kernel)
        row = depth.kernel * (new_rows * source_row + merges * (merge + 2 * registers * is_spilled)) + finish
        first_rows = depth.kernel * tall.carried_rows * (source_row + merges * merge / 2)
    else:
        has_own_columns = variant.is_uneven and not variant.across_channels
        read = access(variant.dtype, lanes, 0 if has_own_columns else variant.spacings.source, masked=True)
        real_taps = math.prod(min(axis.kernel, axis.size) for axis in (depth, height))
        real_taps *= min(width.kernel, width.size + lanes * width.stride)
        taps: float = real_taps if statistic else taps_per_window(sizes.axes)
        if variant.sums_at_once > 1 and not variant.padding_mode:  # it jumps over padding
            columns = width.overlap * width.size / width.out if variant.across_channels else width.kernel
            taps = height.overlap * height.size / height.out * columns
        tap = (GENERAL_TAP + read + converting) / variant.sums_at_once + merge
        row, first_rows = 2 * LOOP + taps / width.kernel * LOOP + taps * tap + finish, 0
    strips *= sizes.batch * sizes.multiplier * depth.out * (width.out if variant.across_channels else sizes.channels)
    instructions = strips * (math.ceil(height.out / sizes.unit_rows) * (STRIP + first_rows) + height.out * row)
    if not variant.across_channels and height.out > 1 and sizes.source[3] in ALIASED_ROW_BYTES:
        instructions *= ALIASING
    return nanoseconds(instructions, tensors, _scattering(variant, sizes))


def _scattering(variant: WindowVariant, sizes: WindowSizes) -> float:
    _, height, width = sizes.axes
    if variant.across_channels:
        new_pixels: int = min(height.kernel, height.stride) * min(width.kernel, width.stride)
        are_far_apart: bool = abs(sizes.source[3]) >= FAR_PIXEL_BYTES and sizes.unit_channels < sizes.channels
        return 1 + new_pixels / PIXELS_FOLLOWED + are_far_apart
    is_cut = sizes.unit_columns < width.out and height.out > 1
    run_bytes: int = sizes.unit_columns * width.stride * variant.dtype.itemsize
    return 1 + RUN_BYTES / run_bytes if is_cut else 1
