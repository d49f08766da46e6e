"""A strip whose window is compiled in. Each source row is loaded once, and unfinished outputs stay in registers.

add the rows that the first window shares with the second
for each output row:
    for each row of its window that is not yet loaded:
        add it to this output, and to every later one whose window holds it
    finish this output
"""

from typing import TypeAlias

from ...jit.code import BIT, Value, Variables
from ...statistics.base import State
from ...windows import window_start
from .reduction import Reduction
from .source_rows import SourceRow
from .strip import Strip

# By how many rows after the current one the output is, and by the slice of its window.
_Unfinished: TypeAlias = dict[tuple[int, int], State]


class _Tile:
    def __init__(self, strip: Strip, blank: Value, reduction: Reduction) -> None:
        self.strip, self.blank, self.reduction = strip, blank, reduction
        self.deep, self.tall, _ = strip.walk.variant.tiled.window
        self.front = window_start(strip.walk.sizes.axes[0], strip.depth)
        # Rows are met before slices, so each slice's best is kept apart, to break ties in scan order at the end.
        self.slices = self.deep.kernel if strip.walk.variant.breaks_ties else 1

    def _source_row(self, row: Value, behind: int, below: int) -> SourceRow:
        depth, height, _ = self.strip.walk.sizes.axes
        z, y = self.front + behind, row * self.tall.stride - height.before + below
        real = row.code.constant(BIT, 1)
        if self.deep.may_pad(behind):
            real &= self.strip.walk.has_cell(depth, z)
        if self.tall.may_pad(below):
            real &= self.strip.walk.has_cell(height, y)
        return SourceRow(self.strip, self.blank, z, y, real)

    def add_rows(self, unfinished: _Unfinished, row: Value, offsets: range) -> None:
        """Add these rows of output `row`'s window."""
        tall = self.tall
        for below in offsets:
            in_window = {later: below - later * tall.stride for later in range(tall.extent if tall.carried_rows else 1)}
            tap_y_of = {later: tall.offsets.index(at) for later, at in in_window.items() if at in tall.offsets}
            for tap_z, behind in enumerate(self.deep.offsets if tap_y_of else ()):
                keys = {tap_y: (later, tap_z % self.slices) for later, tap_y in tap_y_of.items()}
                before = {tap_y: unfinished.get(key) for tap_y, key in keys.items()}
                after = self.reduction.add_row(before, self._source_row(row, behind, below), tap_z)
                unfinished.update(zip(keys.values(), after, strict=True))


def _prefetch_next_unit(strip: Strip) -> None:
    walk, cursors = strip.walk, strip.walk.variant.cursors
    for cursor in range(cursors):
        walk.code.prefetch(walk.cursor.value + walk.sizes.prefetch_bytes[0] // cursors * cursor)
    walk.cursor.value += walk.sizes.cursor_bytes


def reduce_as_tile(strip: Strip, blank: Value, reduction: Reduction) -> None:
    reduction.start_tile()
    tile = _Tile(strip, blank, reduction)
    unfinished: _Unfinished = {}
    tile.add_rows(unfinished, strip.rows[0], range(tile.tall.carried_rows))
    registers = {key: Variables(state) for key, state in unfinished.items()}
    with strip.walk.code.loop(*strip.rows) as row:
        unfinished = {key: state.values for key, state in registers.items()}
        if strip.walk.variant.contiguous_units:
            _prefetch_next_unit(strip)
        tile.add_rows(unfinished, row, range(tile.tall.carried_rows, tile.tall.extent))
        reduction.finish_tile([unfinished[0, tap_z] for tap_z in range(tile.slices)], row)
        for (later, tap_z), state in registers.items():
            state.values = unfinished[later + 1, tap_z]
