"""The instructions that a pass over strips takes."""

import math
from dataclasses import replace

from opserve_core.windows import taps_per_window

from ..costs import LOOP, access
from .variants import WindowSizes, WindowVariant

STRIP = 100  # finding its place and its masks
GENERAL_TAP = 12  # the same for one tap, without a tile


def instructions(variant: WindowVariant, sizes: WindowSizes) -> float:
    (depth, height, width), lanes, statistic = sizes.axes, variant.lanes, variant.statistic
    if statistic:
        statistic = replace(statistic, in_order=True) if variant.tile else replace(statistic.careful, long_chains=True)
    merge = statistic.merge_instructions(lanes) if statistic else variant.vectors
    written = [(variant.dtype, variant.spacings.target), (variant.index_dtype, variant.spacings.indices)]
    finish = sum(access(dtype, lanes, spacing) + 4 for dtype, spacing in written if dtype)
    finish += statistic.finish_instructions(lanes) if statistic else 0
    if variant.tile:
        tall, wide = variant.tile.window[1:]
        read = access(variant.dtype, lanes, 1 if variant.across_channels else width.stride) + 1
        read += variant.vectors * sum(map(wide.may_pad, wide.offsets)) / wide.kernel
        source_row = 6 + width.kernel * read + (width.kernel * merge if statistic else 0)
        new_rows = min(height.kernel, tall.extent - tall.carried_rows)
        merges = height.kernel * (1 if statistic else width.kernel)
        row = depth.kernel * (new_rows * source_row + merges * merge) + finish
        first_rows = depth.kernel * tall.carried_rows * (source_row + merges * merge / 2)
    else:
        has_own_columns = variant.is_uneven and not variant.across_channels
        read = access(variant.dtype, lanes, 0 if has_own_columns else variant.spacings.source, masked=True)
        real_taps = math.prod(min(axis.kernel, axis.size) for axis in (depth, height))
        real_taps *= min(width.kernel, width.size + lanes * width.stride)
        taps = real_taps if statistic else taps_per_window(sizes.axes)
        tap = (GENERAL_TAP + read) / variant.sums_at_once + merge
        row, first_rows = 2 * LOOP + taps / width.kernel * LOOP + taps * tap + finish, 0
    if variant.across_channels:
        across = math.ceil(sizes.channels / lanes) * width.out
    else:
        across = sizes.channels * math.ceil(width.out / lanes)
    bands = math.ceil(height.out / sizes.unit_rows)
    total: float = (
        sizes.batch * sizes.multiplier * depth.out * across * (bands * (STRIP + first_rows) + height.out * row)
    )
    return total
