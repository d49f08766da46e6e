"""Strips whose window is known only at run time. They take any strides, and read nothing outside the tensor."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from .code import Code, Value, Variable
from .strips import Strip, window_start
from .sweep import PaddingRule

_TAPS_A_TURN = 4


@contextmanager
def _real_taps(code: Code, axis: Any, lowest: Value, highest: Value) -> Iterator[Value]:
    """Offsets of the taps that are real for some window starting from `lowest` to `highest`."""
    first = Variable(code.unify(0)[0])
    with code.when(highest < 0, likely=False):
        first.value = (axis.dilation - 1 - highest) // axis.dilation * axis.dilation
    with code.loop(first.value, axis.extent.min(axis.size - lowest), axis.dilation) as offset:
        yield offset


def pool_strip(strip: Strip) -> None:
    frame, columns = strip.frame, strip.columns
    code, element = frame.code, frame.element
    depth, height, width = frame.sweep.axes
    front = window_start(depth, strip.depth)
    with code.loop(*strip.rows) as row:
        top = window_start(height, row)
        best = Variable(code.constant(element.working, element.lowest, frame.lanes))
        where = Variable(code.constant(frame.position, -1, frame.lanes))
        with (
            _real_taps(code, depth, front, front) as down,
            _real_taps(code, height, top, top) as below,
            _real_taps(code, width, columns.start, window_start(width, columns.last)) as offset,
        ):
            code.return_if_stopped()
            z, y = front + down, top + below
            real = strip.live & columns.inside(offset)
            value = strip.read(strip.source_row(z, y), offset, real)
            wins = element.greater(value, best.value)
            if element.is_real:
                wins |= value.either_nan(value)
            best.value = wins.select(value, best.value)
            # The first real tap holds the index until something beats the lowest value.
            flat = columns.starts + ((z * height.size + y) * width.size + offset)
            where.value = (wins | (real & (where.value < 0))).select(flat, where.value)
        strip.write(row, element.narrow(best.value, exact=True))
        if frame.variant.index_dtype:
            strip.write_indices(row, where.value)


def conv_strip(strip: Strip) -> None:
    """Sums in the same order as the tiles, so a plane's result does not depend on where in the batch it is."""
    frame, code = strip.frame, strip.frame.code
    depth, height, width = frame.sweep.axes
    bias = strip.weight(depth.kernel * height.kernel * width.kernel)
    with code.loop(*strip.rows) as row:
        total = Variable(bias)
        with code.loop(0, height.kernel) as tap_y, code.loop(0, depth.kernel) as tap_z:
            z = window_start(depth, strip.depth) + tap_z * depth.dilation
            y = window_start(height, row) + tap_y * height.dilation
            live = strip.live & (z.within(depth.size) & y.within(height.size))
            with code.loop(0, width.kernel) as tap_x:
                code.return_if_stopped()
                offset = tap_x * width.dilation
                real = live & strip.columns.inside(offset)
                value = strip.read(strip.source_row(z, y), offset, real)
                weight = strip.weight((tap_z * height.kernel + tap_y) * width.kernel + tap_x)
                counts = real | ~frame.padding_rule.equals(int(PaddingRule.ADDS_NOTHING))
                total.value = total.value.plus_product(value, counts.select(weight, 0))
        strip.write(row, frame.element.narrow(total.value))


def tall_conv_strip(strip: Strip) -> None:
    """For large 2d filters at vertical stride and dilation 1. The band is `at_once` rows.

    Going down a column of taps, those rows' source cells slide through registers, so two loads feed every row.
    """
    frame, columns, code, count = strip.frame, strip.columns, strip.frame.code, strip.frame.variant.at_once
    _, height, width = frame.sweep.axes
    first, end = strip.rows
    top = window_start(height, first)
    sums = [Variable(strip.weight(height.kernel * width.kernel)) for _ in range(count)]
    may_skip = frame.padding_rule.equals(int(PaddingRule.EITHER))
    highest = may_skip.select((1 - count - top).max(0), 0)
    lowest = may_skip.select((height.size - top).min(height.kernel), height.kernel)
    with code.loop(0, width.kernel) as tap_x:
        code.return_if_stopped()
        offset = tap_x * width.dilation
        real = strip.live & columns.inside(offset)

        def cell(below: Value) -> Value:
            y = top + below
            return strip.read(strip.source_row(strip.depth, y), offset, real & y.within(height.size))

        with code.when(real.any() | ~may_skip):
            carried = [Variable(cell(highest + at)) for at in range(count - 1)]
            # Several taps a turn, since each turn ends by moving the carried cells to other registers.
            rest = highest + ((lowest - highest).max(0) & -_TAPS_A_TURN)
            for start, stop, step in ((highest, rest, _TAPS_A_TURN), (rest, lowest, 1)):
                with code.loop(start, stop, step) as tap_y:
                    cells = [variable.value for variable in carried]
                    for at in range(step):
                        cells.append(cell(tap_y + at + count - 1))
                        weight = strip.weight((tap_y + at) * width.kernel + tap_x)
                        for total, value in zip(sums, cells[at:], strict=True):
                            total.value = total.value.plus_product(value, weight)
                    for variable, value in zip(carried, cells[step:], strict=True):
                        variable.value = value
    for at, total in enumerate(sums):
        with code.when(first + at < end, likely=True):
            strip.write(first + at, frame.element.narrow(total.value))
