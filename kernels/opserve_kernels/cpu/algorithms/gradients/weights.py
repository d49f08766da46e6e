"""This module emits the kernel for a convolution's weight and bias gradients.

    for each unit, channel and few taps:
        for each output of the unit: sums[tap] += gradient * the input under that tap
        totals[tap] += sums[tap]

A unit is summed in registers, and the units in float64, in their order.
"""

from ...jit.code import F64, Code, Value, Variable
from ...jit.packing import unpack
from ...windows import piece, window_start
from ..strips.strip import Columns, Strip, Walk
from ..strips.variants import WindowSizes, WindowVariant


def _add_to_total(walk: Walk, address: Value, sums: Value) -> None:
    addend = (sums if walk.variant.across_channels else sums.total()).resized(F64)
    walk.code.store(address, walk.code.load(address, F64, addend.lanes) + addend)


def _sum_strip(strip: Strip, taps: tuple[Value, Value, Value], sums: list[Variable], bias: Variable) -> None:
    walk, code = strip.walk, strip.walk.code
    depth, height, width = walk.sizes.axes
    z = window_start(depth, strip.depth) + taps[0] * depth.dilation
    offsets = [(taps[2] + at) * width.dilation for at in range(len(sums))]
    masks = [strip.live & strip.columns.inside(offset) for offset in offsets]
    with code.loop(*strip.rows) as row:
        y = window_start(height, row) + taps[1] * height.dilation
        target = walk.outputs[0]
        gradient = walk.element.read(target.address(strip.cell(row)), strip.live, target.spacing, target.pitch)
        code.prefetch(target.address(strip.cell(row)) + target.prefetch_bytes)
        code.prefetch(strip.source_row(z, y) + walk.sizes.prefetch_bytes[0])
        bias.value += gradient
        with code.either(walk.has_cell(depth, z) & walk.has_cell(height, y), likely=True) as (real, padding):
            with real:
                for total, offset, mask in zip(sums, offsets, masks, strict=True):
                    total.value = total.value.plus_product(gradient, strip.read(strip.source_row(z, y), offset, mask))
            with padding:
                for total in sums:
                    total.value = total.value.plus_product(gradient, 0)  # NaN if the gradient is not finite


def write_weight_gradient(variant: WindowVariant, code: Code, numbers: Value, *arguments: Value) -> None:
    """Emit the kernel, whose tensors are the input, the float64 totals laid out as packed filters, and the output's
    gradient.
    """
    *tensors, start, stop = arguments
    sizes = unpack(code, numbers, WindowSizes())
    walk = Walk(code, variant, sizes, tensors)
    depth, height, width = sizes.axes
    with (
        walk.units(start, stop) as (images, group, z, band, span, copy),
        code.loop(*piece(group, sizes.unit_channels, sizes.channels), walk.strip_channels) as channel,
        code.loop(0, depth.kernel) as tap_z,
        code.loop(0, height.kernel) as tap_y,
        code.loop(0, width.kernel, variant.sums_at_once) as tap_x,
    ):
        bias, *sums = (Variable(walk.zeros()) for _ in range(variant.sums_at_once + 1))
        rows = piece(band, sizes.unit_rows, height.out)
        with code.loop(*piece(span, sizes.unit_columns, width.out), walk.strip_columns) as column:
            code.return_if_stopped()
            columns = Columns(walk, column)
            with code.loop(*piece(images, sizes.unit_images, sizes.batch)) as image:
                _sum_strip(Strip(walk, columns, image, channel, copy, z, rows), (tap_z, tap_y, tap_x), sums, bias)
        tap = (tap_z * height.kernel + tap_y) * width.kernel + tap_x
        for at, total in enumerate(sums):
            with code.when(tap_x + at < width.kernel):
                _add_to_total(walk, walk.filter_address(channel, copy, tap + at), total.value)
        with code.when(tap.equals(0)):
            _add_to_total(walk, walk.filter_address(channel, copy, walk.taps), bias.value)
