"""This module convolves a strip with a large 2d filter, at a vertical stride and dilation of 1.

    for each column of the filter:
        for each tap down that column:
            load one more source cell and the weight; add a product to each of the strip's few rows

The rows' source cells slide through registers, so two loads feed every row.
"""

from ...jit.code import Value, Variable, Variables
from ...windows import window_start
from .strip import Strip
from .variants import PaddingRule

_TAPS_A_TURN = 4


def convolve_tall(strip: Strip) -> None:
    walk, columns = strip.walk, strip.columns
    code, count = walk.code, walk.variant.sums_at_once
    _, height, width = walk.sizes.axes
    first, end = strip.rows
    top = window_start(height, first)
    sums = [Variable(strip.bias()) for _ in range(count)]
    may_skip = strip.padding_rule_is(PaddingRule.EITHER) & int(not walk.variant.padding_mode)
    first_tap = may_skip.select((1 - count - top).max(0), 0)
    end_tap = may_skip.select((height.size - top).min(height.kernel), height.kernel)
    with code.loop(0, width.kernel) as tap_x:
        code.return_if_stopped()
        offset = tap_x * width.dilation
        real = strip.live & columns.inside(offset)

        def cell(below: Value) -> Value:
            y = top + below
            return strip.read(strip.source_row(strip.depth, y), offset, real & walk.has_cell(height, y))

        with code.when(real.any() | ~may_skip):
            carried = Variables(cell(first_tap + at) for at in range(count - 1))
            # A turn takes several taps, since it ends by moving the carried cells to other registers.
            rest = first_tap + ((end_tap - first_tap).max(0) & -_TAPS_A_TURN)
            for start, stop, step in ((first_tap, rest, _TAPS_A_TURN), (rest, end_tap, 1)):
                with code.loop(start, stop, step) as tap_y:
                    cells = carried.values
                    for at in range(step):
                        cells.append(cell(tap_y + at + count - 1))
                        weight = strip.weight((tap_y + at) * width.kernel + tap_x)
                        for total, value in zip(sums, cells[at:], strict=True):
                            total.value = total.value.plus_product(value, weight)
                    carried.values = cells[step:]
    for at, total in enumerate(sums):
        with code.when(first + at < end, likely=True):
            strip.write_sums(first + at, total.value)
