"""This module emits the kernel of both the general and the tile algorithm.

for each unit, and each of its strips:
    reduce it as a tile, if there is one and its loads stay inside the source
    otherwise, or if the tile failed, reduce it with the general code
"""

from typing import Any

from ...jit.code import BIT, Code, Value, Variable
from ...jit.machine import machine
from ...jit.packing import unpack
from ...windows import address_at, piece, window_start
from .general import reduce_generally, reduce_unevenly
from .pooling import PoolingReduction
from .reduction import Reduction
from .source_rows import blank_row, cells_read
from .strip import Columns, Strip, Walk
from .tall_filters import convolve_tall
from .tile import reduce_as_tile
from .variants import PaddingRule, WindowSizes, WindowVariant
from .weighted_sum import WeightedSum


def _bytes_reached(walk: Walk, axis: Any, stride: Value, first: Value, last: Value) -> tuple[Value, Value]:
    """Return the lowest and highest offsets of the real cells under outputs `first` to `last`."""
    cells = (window_start(axis, first), window_start(axis, last) + axis.extent - 1)
    if walk.variant.padding_mode:  # Padding can copy any cell.
        pads = (cells[0] < 0) | (cells[1] >= axis.size)
        cells = pads.select(0, cells[0]), pads.select(axis.size, cells[1])
    low, high = (cell.max(0).min(axis.size - 1) * stride for cell in cells)
    return low.min(high), low.max(high)


def _tile_offsets(walk: Walk, depth: Value, rows: tuple[Value, Value]) -> tuple[Value, Value]:
    """Return the range of strip offsets at which a tile's whole-vector loads stay inside the source's storage."""
    sizes = walk.sizes
    front, back = _bytes_reached(walk, sizes.axes[0], sizes.source[2], depth, depth)
    top, bottom = _bytes_reached(walk, sizes.axes[1], sizes.source[3], rows[0], rows[1] - 1)
    low, high = sizes.readable
    return low - front - top, high - back - bottom - cells_read(walk.variant) * walk.element.size


def _may_tile(strip: Strip, offsets: tuple[Value, Value]) -> Value:
    variant, columns = strip.walk.variant, strip.columns
    if variant.across_channels:
        # Only real pixels are read, so the danger is a last vector of channels that runs past the storage.
        stride: Value = strip.walk.sizes.source[4]
        _, right = _bytes_reached(strip.walk, columns.axis, stride, columns.first, columns.first)
        return strip.offset - columns.start * stride + right <= offsets[1]
    safe = (strip.offset >= offsets[0]) & (strip.offset <= offsets[1])
    return safe & ~columns.touch_padding if variant.tiled.inner_only else safe


def _stepped_back(walk: Walk, column: Value, cells: tuple[Value, Value]) -> Value:
    """Return where a strip starts. If masks are slow, a unit's last one overlaps the one before, and needs none."""
    if machine().masks_are_free or walk.variant.across_channels or walk.variant.for_weight_gradient:
        return column
    return column.min(cells[1] - walk.lanes).max(cells[0])


def _reduction(strip: Strip) -> Reduction:
    statistic = strip.walk.variant.statistic
    return PoolingReduction(strip, statistic) if statistic else WeightedSum(strip)


def _general_strip(strip: Strip) -> None:
    code, variant = strip.walk.code, strip.walk.variant
    if variant.is_uneven:
        reduce_unevenly(strip, _reduction(strip))
    elif variant.sums_at_once == 1:
        reduce_generally(strip, _reduction(strip))
    else:
        with code.either(strip.padding_rule_is(PaddingRule.ADDS_NOTHING), likely=False) as (masked, plain):
            with masked:
                reduce_generally(strip, _reduction(strip))
            with plain:
                convolve_tall(strip)


def _tiled_strip(strip: Strip, blank: Value, offsets: tuple[Value, Value]) -> None:
    code, reduction = strip.walk.code, _reduction(strip)
    unfinished = Variable(code.constant(BIT, 1))
    with code.when(_may_tile(strip, offsets) & reduction.tile_applies(), likely=True):
        reduce_as_tile(strip, blank, reduction)
        unfinished.value = reduction.tile_failed()
    with code.when(unfinished.value, likely=False):
        _general_strip(strip)


def write_window_kernel(variant: WindowVariant, code: Code, numbers: Value, *arguments: Value) -> None:
    """Emit the kernel, whose tensors are the source, the filters, the target, and the indices or a bias that is not
    packed.
    """
    *tensors, start, stop = arguments
    sizes = unpack(code, numbers, WindowSizes())
    walk = Walk(code, variant, sizes, tensors)
    blank = blank_row(walk) if variant.tile else None
    slices, height, width = sizes.axes
    streamed = [(output, output.stream) for output in walk.outputs if output.stream]
    with walk.units(start, stop) as (image, group, depth, band, span, copy):
        channels = piece(group, sizes.unit_channels, sizes.channels)
        rows = piece(band, sizes.unit_rows, height.out)
        cells = piece(span, sizes.unit_columns, width.out)
        unseen_slice = window_start(slices, depth) + (slices.extent - slices.stride).max(0)
        corner = [image, channels[0], unseen_slice, rows[0] * height.stride, cells[0]]
        walk.cursor.value = address_at(walk.source + sizes.prefetch_bytes[0], sizes.source, corner)
        for output, stream in streamed:
            first = output.address([image, channels[0], depth, rows[0], cells[0]])
            last = output.address([image, channels[1] - 1, depth, rows[1] - 1, cells[1] - 1])
            stream.begin(first, (last - first + output.element.size) * sizes.streams)
        offsets = _tile_offsets(walk, depth, rows) if variant.tile else None
        with code.loop(*cells, walk.strip_columns) as column:
            columns = Columns(walk, _stepped_back(walk, column, cells))
            with code.loop(*channels, walk.strip_channels) as channel:
                code.return_if_stopped()
                strip = Strip(walk, columns, image, channel, copy, depth, rows)
                if blank is None or offsets is None:
                    _general_strip(strip)
                else:
                    _tiled_strip(strip, blank, offsets)
        for _, stream in streamed:
            stream.end()
    for _, stream in streamed:
        stream.send_rest()
    if streamed:
        code.emit("fence", "seq_cst")  # Streaming stores are not ordered with the ones that announce them.
