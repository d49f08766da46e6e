"""This module emits the kernel for a convolution's input gradient at large strides.

Its lanes are the taps of a filter's row.

for each plane of the input:
    sums = 0
    for each filter of that channel, and each of its outputs:
        sums[the output's window] += gradient * filter
"""

from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from opserve_core.arrays.dtypes import sum_dtype
from opserve_core.geometry.windows import Axis

from ...jit.code import I64, Code, Value
from ...jit.elements import Element
from ...jit.machine import machine
from ...jit.packing import unpack
from ...windows import address_at, window_start


class SpreadVariant(NamedTuple):
    dtype: np.dtype[Any]
    dilated: bool  # This says whether the window is dilated along the width.


@dataclass(frozen=True)
class SpreadSizes:
    channels: Any = 0  # These are the input's channels.
    multiplier: Any = 0
    axes: tuple[Any, ...] = (Axis(),) * 3
    gradient_strides: tuple[Any, ...] = (0,) * 5  # These count bytes.


def _add_row(variant: SpreadVariant, width: Any, row: Value, start: Value, taps: Value, gradient: Value) -> None:
    """Add one row of a filter, times the gradient, to the cells from column `start` on."""
    code = row.code
    summed = Element(code, sum_dtype(variant.dtype))
    lane = code.vector(I64, range(machine().vector_bytes // summed.size))
    spacing, pitch = 0 if variant.dilated else 1, width.dilation * summed.size
    with code.loop(0, width.kernel, lane.lanes) as tap:
        code.return_if_stopped()
        column = start + tap * width.dilation
        real = (lane < width.kernel - tap) & (lane * width.dilation + column).within(width.size)
        weights = summed.read(taps + tap * summed.size, real, 1, pitch)
        cells = row + column * summed.size
        summed.write(
            cells, real, spacing, pitch, summed.read(cells, real, spacing, pitch).plus_product(weights, gradient)
        )


def write_spread_kernel(variant: SpreadVariant, code: Code, numbers: Value, *arguments: Value) -> None:
    """Emit the kernel, whose tensors are the output's gradient, the weight and the sums.

    The last two are dense, and of the sums' type.
    """
    gradients, weight, sums, _, start, stop = arguments
    sizes = unpack(code, numbers, SpreadSizes())
    depth, height, width = sizes.axes
    element, cell_bytes = Element(code, variant.dtype), sum_dtype(variant.dtype).itemsize
    row_bytes, filter_row_bytes = width.size * cell_bytes, width.kernel * cell_bytes
    plane_bytes = depth.size * height.size * row_bytes
    outputs = [sizes.multiplier, depth.out, height.out, width.out]
    with code.loop(start, stop) as plane_number:
        image, channel = plane_number // sizes.channels, plane_number % sizes.channels
        plane = sums + plane_number * plane_bytes
        code.clear(plane, plane_bytes)
        count = sizes.multiplier * depth.out * height.out * width.out
        with code.odometer(code.constant(I64, 0), count, outputs) as (copy, *output):
            filter_number = channel * sizes.multiplier + copy
            address = address_at(gradients, sizes.gradient_strides, [image, filter_number, *output])
            gradient = element.widen(code.load(address, element.stored))
            front, top, left = map(window_start, sizes.axes, output)
            with code.loop(0, depth.kernel) as tap_z, code.loop(0, height.kernel) as tap_y:
                code.return_if_stopped()
                z, y = front + tap_z * depth.dilation, top + tap_y * height.dilation
                with code.when(z.within(depth.size) & y.within(height.size)):
                    filter_row = (filter_number * depth.kernel + tap_z) * height.kernel + tap_y
                    row, taps = plane + (z * height.size + y) * row_bytes, weight + filter_row * filter_row_bytes
                    _add_row(variant, width, row, left, taps, gradient)
