"""This module reduces a strip whose window is known only at run time.

It takes any strides, and reads nothing outside the tensor.

for each output row:
    for each tap of the window: add it
    finish the output
"""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

from ...jit.code import Value, Variable, Variables
from ...windows import real_bounds, window_start
from .reduction import Reduction, Tap
from .strip import Strip


@contextmanager
def _each_tap(axis: Any, lowest: Value, highest: Value, with_padding: bool) -> Iterator[tuple[Value, Value]]:
    """Yield the number and offset of every tap, or of those that are real in a window starting from `lowest` to
    `highest`.
    """
    code = lowest.code
    if with_padding:
        with code.loop(0, axis.kernel) as number:
            yield number, number * axis.dilation
        return
    first = Variable(code.unify(0)[0])
    with code.when(highest < 0, likely=False):
        first.value = (axis.dilation - 1 - highest) // axis.dilation * axis.dilation
    with code.loop(first.value, axis.extent.min(axis.size - lowest), axis.dilation) as offset:
        yield offset // axis.dilation, offset


def reduce_generally(strip: Strip, reduction: Reduction) -> None:
    walk, columns, code = strip.walk, strip.columns, strip.walk.code
    depth, height, width = axes = walk.sizes.axes
    front = window_start(depth, strip.depth)
    with code.loop(*strip.rows) as row:
        top = window_start(height, row)
        starts = [(front, front), (top, top), (columns.start, window_start(width, columns.last))]
        state = Variables(reduction.start())
        with ExitStack() as loops:
            order = (0, 1, 2) if walk.variant.breaks_ties else (1, 0, 2)  # A tile meets rows before slices.
            taps = {at: loops.enter_context(_each_tap(axes[at], *starts[at], walk.variant.is_weighted)) for at in order}
            (tap_z, behind), (tap_y, below), (tap_x, offset) = taps[0], taps[1], taps[2]
            code.return_if_stopped()
            z, y = front + behind, top + below
            is_real = strip.live & columns.inside(offset)
            if walk.variant.is_weighted:
                is_real &= walk.has_cell(depth, z) & walk.has_cell(height, y)
            tap = Tap(
                value=strip.read(strip.source_row(z, y), offset, is_real),
                is_real=is_real,
                position=columns.starts + (walk.row_position(z, y) + offset),
                number=(tap_z * height.kernel + tap_y) * width.kernel + tap_x,
            )
            state.values = reduction.add_tap(state.values, tap)
        reduction.finish(state.values, row)


def reduce_unevenly(strip: Strip, reduction: Reduction) -> None:
    """Reduce a strip of uneven windows, where each lane's window has its own length."""
    walk, code = strip.walk, strip.walk.code
    depth, height, width = walk.sizes.axes
    starts, ends = real_bounds(width, strip.columns.outputs)
    widest = (ends - starts).reduced("smax")
    slices = real_bounds(depth, strip.depth)
    with code.loop(*strip.rows) as row:
        state = Variables(reduction.start())
        rows = real_bounds(height, row)
        with code.loop(*slices) as z, code.loop(*rows) as y, code.loop(0, widest) as offset:
            code.return_if_stopped()
            x = starts + offset
            is_real = strip.live & (x < ends)
            value = strip.read_columns(strip.source_row(z, y), x, is_real)
            position = x + walk.row_position(z, y)
            state.values = reduction.add_tap(state.values, Tap(value, is_real, position, number=offset))
        reduction.finish(state.values, row)
