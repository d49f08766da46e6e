"""The pooling and convolution kernels: the loops over strips, and the choice between tile and general code."""

from typing import Any

from . import general, rolling
from .code import BIT, Code, Value, Variable
from .packing import unpack
from .strips import Columns, Frame, Strip, address_at, piece, window_start
from .sweep import PaddingRule, Sweep, Variant


def _bytes_reached(axis: Any, stride: Value, first: Value, last: Value) -> tuple[Value, Value]:
    """The lowest and highest offsets of the real cells under outputs `first` to `last`."""
    cells = (window_start(axis, first), window_start(axis, last) + axis.extent - 1)
    low, high = (cell.max(0).min(axis.size - 1) * stride for cell in cells)
    return low.min(high), low.max(high)


def _tile_offsets(frame: Frame, depth: Value, rows: tuple[Value, Value]) -> tuple[Value, Value]:
    """The range of strip offsets at which a tile's whole-vector loads stay inside the source's storage."""
    sweep = frame.sweep
    front, back = _bytes_reached(sweep.axes[0], sweep.source[2], depth, depth)
    top, bottom = _bytes_reached(sweep.axes[1], sweep.source[3], rows[0], rows[1] - 1)
    low, high = sweep.readable
    return low - front - top, high - back - bottom - rolling.cells_read(frame.variant) * frame.element.size


def _may_tile(strip: Strip, offsets: tuple[Value, Value]) -> Value:
    variant, columns = strip.frame.variant, strip.columns
    if variant.across_channels:
        # Only real pixels are read, so the danger is a last vector of channels that runs past the storage.
        stride: Value = strip.frame.sweep.source[4]
        _, right = _bytes_reached(columns.axis, stride, columns.first, columns.first)
        return strip.offset - columns.start * stride + right <= offsets[1]
    safe = (strip.offset >= offsets[0]) & (strip.offset <= offsets[1])
    if variant.inner_only:
        end = window_start(columns.axis, columns.last) + columns.axis.extent
        safe &= (columns.start >= 0) & (end <= columns.axis.size)
    return safe


def _must_mask_weights(strip: Strip) -> Value:
    return strip.frame.padding_rule.equals(int(PaddingRule.ADDS_NOTHING))


def _general_strip(strip: Strip) -> None:
    variant = strip.frame.variant
    if variant.job == "pool":
        general.pool_strip(strip)
    elif variant.at_once > 1:
        with strip.frame.code.either(_must_mask_weights(strip), likely=False) as (masked, plain):
            with masked:
                general.conv_strip(strip)
            with plain:
                general.tall_conv_strip(strip)
    else:
        general.conv_strip(strip)


def _tiled_strip(strip: Strip, blank: Value, offsets: tuple[Value, Value]) -> None:
    code = strip.frame.code
    unfinished = Variable(code.constant(BIT, 1))
    usable = _may_tile(strip, offsets)
    if strip.frame.variant.skips_padding:
        usable &= strip.frame.padding_rule.equals(int(PaddingRule.EITHER))
    elif strip.frame.variant.job == "conv":
        usable &= ~_must_mask_weights(strip)
    with code.when(usable, likely=True):
        if strip.frame.variant.job == "pool":
            maximiser = rolling.Maximiser(strip)
            rolling.roll(strip, blank, maximiser)
            unfinished.value = maximiser.saw_nan.value.any()
        else:
            rolling.roll(strip, blank, rolling.Convolver(strip))
            unfinished.value = code.constant(BIT, 0)
    with code.when(unfinished.value, likely=False):
        _general_strip(strip)


def write_window_kernel(variant: Variant, code: Code, numbers: Value, *arguments: Value) -> None:
    """Its tensors are the source, the packed filters, the target and the indices."""
    *tensors, start, stop = arguments
    sweep = unpack(code, numbers, Sweep())
    frame = Frame(code, variant, sweep, tensors)
    blank = rolling.blank_row(frame) if variant.window else None
    slices, height, width = sweep.axes
    streamed = [(output, output.stream) for output in frame.outputs if output.stream]
    with frame.units(start, stop) as (image, group, depth, band, span, copy):
        channels, rows = piece(group, sweep.group, sweep.channels), piece(band, sweep.band, height.out)
        cells = piece(span, sweep.span, width.out)
        unseen_slice = window_start(slices, depth) + (slices.extent - slices.stride).max(0)
        corner = [image, channels[0], unseen_slice, rows[0] * height.stride, cells[0]]
        frame.cursor.value = address_at(frame.source + sweep.ahead[0], sweep.source, corner)
        for output, stream in streamed:
            first = output.address([image, channels[0], depth, rows[0], cells[0]])
            last = output.address([image, channels[1] - 1, depth, rows[1] - 1, cells[1] - 1])
            stream.begin(first, (last - first + output.element.size) * sweep.streams)
        offsets = _tile_offsets(frame, depth, rows) if variant.window else None
        with code.loop(*cells, frame.column_step) as column:
            columns = Columns(frame, column)
            with code.loop(*channels, frame.channel_step) as channel:
                code.return_if_stopped()
                strip = Strip(frame, columns, image, channel, copy, depth, rows)
                if blank is None or offsets is None:
                    _general_strip(strip)
                else:
                    _tiled_strip(strip, blank, offsets)
        for _, stream in streamed:
            stream.end()
    for _, stream in streamed:
        stream.send_rest()
    if streamed:
        code.emit("fence", "seq_cst")  # streaming stores are not ordered with the ones that announce them
