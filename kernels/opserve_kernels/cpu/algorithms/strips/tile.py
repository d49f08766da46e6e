"""This module reduces a strip whose window is compiled in.

Each source row is loaded once, and unfinished outputs stay in registers.

add the rows that the first window shares with the second
for each output row:
    for each row of its window that is not yet loaded:
        add it to this output, and to every later one whose window holds it
    finish this output
"""

from ...jit.code import BIT, Value, Variables
from ...statistics.base import State
from ...windows import window_start
from .reduction import Reduction
from .source_rows import SourceRow
from .strip import Strip


def _source_row(strip: Strip, blank: Value, front: Value, row: Value, behind: int, below: int) -> SourceRow:
    (depth, height, _), (deep, tall, _) = strip.walk.sizes.axes, strip.walk.variant.tiled.window
    z, y = front + behind, row * tall.stride - height.before + below
    real = row.code.constant(BIT, 1)
    if deep.may_pad(behind):
        real &= strip.walk.has_cell(depth, z)
    if tall.may_pad(below):
        real &= strip.walk.has_cell(height, y)
    return SourceRow(strip, blank, z, y, real)


def _prefetch_next_unit(strip: Strip) -> None:
    walk, cursors = strip.walk, strip.walk.variant.cursors
    for cursor in range(cursors):
        walk.code.prefetch(walk.cursor.value + walk.sizes.prefetch_bytes[0] // cursors * cursor)
    walk.cursor.value += walk.sizes.cursor_bytes


def reduce_as_tile(strip: Strip, blank: Value, reduction: Reduction) -> None:
    reduction.start_tile()
    walk = strip.walk
    deep, tall, _ = walk.variant.tiled.window
    front = window_start(walk.sizes.axes[0], strip.depth)
    # Rows are met before slices, so each slice's best is kept apart, to break ties in scan order at the end.
    slices = deep.kernel if walk.variant.breaks_ties else 1
    # A key says how many rows after the current one the output is, and which slice of its window this is.
    unfinished: dict[tuple[int, int], State] = {}

    def add_rows(row: Value, offsets: range) -> None:
        """Add these rows of output `row`'s window."""
        for below in offsets:
            in_window = {later: below - later * tall.stride for later in range(tall.extent if tall.carried_rows else 1)}
            tap_y_of = {later: tall.offsets.index(at) for later, at in in_window.items() if at in tall.offsets}
            for tap_z, behind in enumerate(deep.offsets if tap_y_of else ()):
                keys = {tap_y: (later, tap_z % slices) for later, tap_y in tap_y_of.items()}
                before = {tap_y: unfinished.get(key) for tap_y, key in keys.items()}
                after = reduction.add_row(before, _source_row(strip, blank, front, row, behind, below), tap_z)
                unfinished.update(zip(keys.values(), after, strict=True))

    add_rows(strip.rows[0], range(tall.carried_rows))
    registers = {key: Variables(state) for key, state in unfinished.items()}
    with walk.code.loop(*strip.rows) as row:
        unfinished = {key: state.values for key, state in registers.items()}
        if walk.variant.contiguous_units:
            _prefetch_next_unit(strip)
        add_rows(row, range(tall.carried_rows, tall.extent))
        reduction.finish_tile([unfinished[0, tap_z] for tap_z in range(slices)], row)
        for (later, tap_z), state in registers.items():
            state.values = unfinished[later + 1, tap_z]
