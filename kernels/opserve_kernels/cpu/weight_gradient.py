"""The kernel for a convolution's weight and bias gradients.

A unit is summed in registers, and the units in float64, in their order.
"""

from .code import F64, Code, Value, Variable
from .packing import unpack
from .strips import Columns, Frame, Strip, piece, window_start
from .sweep import Sweep, Variant


def _add_to_total(frame: Frame, address: Value, sums: Value) -> None:
    addend = (sums if frame.variant.across_channels else sums.total()).resized(F64)
    frame.code.store(address, frame.code.load(address, F64, addend.lanes) + addend)


def _sum_strip(strip: Strip, taps: tuple[Value, Value, Value], sums: list[Variable], bias: Variable) -> None:
    frame, code = strip.frame, strip.frame.code
    depth, height, width = frame.sweep.axes
    z = window_start(depth, strip.depth) + taps[0] * depth.dilation
    offsets = [(taps[2] + at) * width.dilation for at in range(len(sums))]
    masks = [strip.live & strip.columns.inside(offset) for offset in offsets]
    with code.loop(*strip.rows) as row:
        y = window_start(height, row) + taps[1] * height.dilation
        target = frame.outputs[0]
        gradient = frame.element.read(target.address(strip.cell(row)), strip.live, target.step, target.pitch)
        code.prefetch(target.address(strip.cell(row)) + target.ahead)
        code.prefetch(strip.source_row(z, y) + frame.sweep.ahead[0])
        bias.value += gradient
        with code.either(z.within(depth.size) & y.within(height.size), likely=True) as (real, padding):
            with real:
                for total, offset, mask in zip(sums, offsets, masks, strict=True):
                    total.value = total.value.plus_product(gradient, strip.read(strip.source_row(z, y), offset, mask))
            with padding:
                for total in sums:
                    total.value = total.value.plus_product(gradient, 0)  # NaN if the gradient is not finite


def write_weight_gradient(variant: Variant, code: Code, numbers: Value, *arguments: Value) -> None:
    """Its tensors are the input, the float64 totals laid out as packed filters, and the output's gradient."""
    *tensors, start, stop = arguments
    sweep = unpack(code, numbers, Sweep())
    frame = Frame(code, variant, sweep, tensors)
    depth, height, width = sweep.axes
    with (
        frame.units(start, stop) as (images, group, z, band, span, copy),
        code.loop(*piece(group, sweep.group, sweep.channels), frame.channel_step) as channel,
        code.loop(0, depth.kernel) as tap_z,
        code.loop(0, height.kernel) as tap_y,
        code.loop(0, width.kernel, variant.at_once) as tap_x,
    ):
        bias, *sums = (Variable(frame.zeros()) for _ in range(variant.at_once + 1))
        rows = piece(band, sweep.band, height.out)
        with code.loop(*piece(span, sweep.span, width.out), frame.column_step) as column:
            code.return_if_stopped()
            columns = Columns(frame, column)
            with code.loop(*piece(images, sweep.images, sweep.batch)) as image:
                _sum_strip(Strip(frame, columns, image, channel, copy, z, rows), (tap_z, tap_y, tap_x), sums, bias)
        tap = (tap_z * height.kernel + tap_y) * width.kernel + tap_x
        for at, total in enumerate(sums):
            with code.when(tap_x + at < width.kernel):
                _add_to_total(frame, frame.filter_address(channel, copy, tap + at), total.value)
        with code.when(tap.equals(0)):
            taps = depth.kernel * height.kernel * width.kernel
            _add_to_total(frame, frame.filter_address(channel, copy, taps), bias.value)
