"""This module cuts a pass into units for the threads, and says what each unit prefetches."""

import math
from collections.abc import Sequence
from dataclasses import replace

from opserve_core.geometry.windows import Axis

from ..pieces import even_piece
from .streaming import STAGE_BYTES
from .variants import WindowSizes, WindowVariant

# A unit has this many source bytes. It stays in the first-level cache while the next is prefetched into the second.
UNIT_BYTES = 8 << 10
# With `contiguous_units`, a unit has all the outputs that a stage holds, so each prefetch cursor has its own page.
CONTIGUOUS_UNIT_CELLS = STAGE_BYTES // 8
# A unit of channels-last memory has this many channels. More would push a window's rows out of the second-level cache.
MOST_UNIT_CHANNELS = 512
# A unit loads again the rows that it shares with the one above, so it is about this many windows tall, or more.
LEAST_UNIT_WINDOWS = 4
# Past this many bytes read and written, outputs would not stay in the last-level cache anyway, and so bypass it.
STREAMING_BYTES = 24 << 20


def least_rows(height: Axis) -> int:
    return min(height.out, LEAST_UNIT_WINDOWS * math.ceil(min(height.extent, 64) / height.stride))


def _with_units(variant: WindowVariant, sizes: WindowSizes) -> WindowSizes:
    depth, height, width = sizes.axes
    cells = UNIT_BYTES // variant.dtype.itemsize // (height.stride * width.stride)
    if variant.for_weight_gradient:
        cells *= 16 if variant.across_channels else 2  # Each unit ends by adding its sums to the totals.
    # Small planes stay in the cache with all their channels, and are then read in one run.
    fits_whole = sizes.channels * height.size * width.size * variant.dtype.itemsize <= 32 * UNIT_BYTES
    channels = sizes.channels if fits_whole else min(sizes.channels, MOST_UNIT_CHANNELS)
    columns = width.out
    if variant.contiguous_units:
        cells = CONTIGUOUS_UNIT_CELLS
    elif not variant.across_channels:
        strips = max(1, cells // least_rows(height) // variant.lanes)
        columns = min(columns, strips * variant.lanes)
    rows = even_piece(height.out, max(least_rows(height), cells // (channels if variant.across_channels else columns)))
    if variant.for_weight_gradient:
        if variant.across_channels:
            columns = min(columns, max(1, cells // rows // channels))
        else:
            channels = 1
        images = max(1, cells // (rows * columns * channels))
        return replace(sizes, unit_images=images, unit_channels=channels, unit_rows=rows, unit_columns=columns)
    if not variant.across_channels:
        # Scattered stores need several channels to fill whole cache lines before moving on.
        least_channels = 1 if variant.spacings.target else 16
        channels = max(least_channels, cells // (height.out * width.out) if depth == Axis() else 1)
    if variant.sums_at_once > 1:
        rows = variant.sums_at_once
    return replace(sizes, unit_channels=channels, unit_rows=rows, unit_columns=columns)


def _to_next_unit(variant: WindowVariant, sizes: WindowSizes, strides: Sequence[int], steps: Sequence[int]) -> int:
    _, height, width = sizes.axes
    if variant.across_channels:
        return strides[4] * steps[2]
    if sizes.unit_columns < width.out:
        return int(sizes.unit_columns * strides[4] * steps[2])
    if sizes.unit_rows < height.out:
        return int(sizes.unit_rows * strides[3] * steps[1])
    return strides[2] * steps[0] or int(sizes.unit_channels * strides[1])


def with_units_and_prefetching(variant: WindowVariant, sizes: WindowSizes, moved_bytes: int) -> WindowSizes:
    """Return the sizes, with their units and their prefetching.

    Strips walk across rows, which hardware does not foresee, so each fetches its own place in the next unit. With
    `contiguous_units` a few cursors run straight through that unit instead, and the hardware runs ahead of those.
    """
    sizes = _with_units(variant, sizes)
    streams = variant.can_stream and moved_bytes >= STREAMING_BYTES
    source = _to_next_unit(variant, sizes, sizes.source, [axis.stride for axis in sizes.axes])
    written = (sizes.target, sizes.indices)
    outputs = [0 if streams else _to_next_unit(variant, sizes, strides, (1, 1, 1)) for strides in written]
    ahead = tuple(distance if abs(distance) < 2**40 else 0 for distance in (source, *outputs))
    rows = sizes.unit_channels * sizes.unit_rows * math.ceil(sizes.unit_columns / variant.lanes)
    return replace(
        sizes, streams=int(streams), prefetch_bytes=ahead, cursor_bytes=math.ceil(ahead[0] / variant.cursors / rows)
    )
