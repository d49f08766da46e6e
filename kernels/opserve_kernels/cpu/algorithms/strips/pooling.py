"""This module computes any statistic on a strip. A tile takes its shortcut, and the general code is careful."""

from collections.abc import Sequence
from dataclasses import replace

from ...jit.code import Value
from ...statistics.base import State, Statistic
from ...windows import Windows, window_start
from .reduction import Reduction, Tap
from .source_rows import SourceRow
from .strip import Strip
from .variants import TileAxis


def _first_real(axis: TileAxis, start: Value) -> Value:
    if not axis.padded_before:
        return start
    return (start < 0).select((start + axis.kernel * axis.dilation) % axis.dilation, start)


class PoolingReduction(Reduction):
    def __init__(self, strip: Strip, statistic: Statistic) -> None:
        super().__init__(strip)
        self._tiled = replace(statistic, in_order=True, long_positions=self.variant.long_positions)
        # Going by positions keeps the empty state, with which it starts, from winning a tie.
        self._general = replace(self._tiled, in_order=not statistic.with_indices, long_chains=True, is_careful=True)

    def start(self) -> State:
        return self._general.empty(self.code, self.walk.lanes)

    def add_tap(self, state: State, tap: Tap) -> State:
        lifted = self._general.lift(tap.value, tap.position.resized(self.walk.position_type).spread(self.walk.lanes))
        return self._general.merge(
            state, self._general.only(tap.is_real, lifted) if self._general.needs_masks else lifted
        )

    def finish(self, state: State, row: Value) -> None:
        self._write(self._general, state, row)

    def _write(self, statistic: Statistic, state: State, row: Value) -> None:
        strip, sizes = self.strip, self.walk.sizes
        windows = Windows(
            sizes.axes, (strip.depth, row, strip.columns.outputs), self.variant.is_uneven, sizes.parameters
        )
        strip.write(row, *statistic.finish(state, windows))

    def start_tile(self) -> None:
        self._watch = self._tiled.start_watch(self.code, self.walk.lanes)

    def tile_failed(self) -> Value:
        return self._watch.has_doubts()

    def _moved(self, state: State, distance: Value) -> State:
        """Move a state's positions. They start as constants, and are moved only once their states are merged."""
        return [*state[:-1], state[-1] + distance] if self._tiled.has_positions else state

    def add_row(self, states: dict[int, State | None], row: SourceRow, tap_z: int) -> list[State]:
        offsets, walk, statistic = row.width.offsets, self.walk, self._tiled
        taps = [row.tap(offset) for offset in offsets]
        self._watch.see_cells([taps[number] for number in self._covering_taps(row.width)])
        places = [self.code.constant(walk.position_type, offset, walk.lanes) for offset in offsets]
        merged = self._moved(
            statistic.merge_all(list(map(statistic.lift, taps, places))), walk.row_position(row.z, row.y)
        )
        return [merged if state is None else statistic.merge(state, merged) for state in states.values()]

    def finish_tile(self, slices: Sequence[State], row: Value) -> None:
        walk, strip, statistic, window = self.walk, self.strip, self._tiled, self.variant.tiled.window
        state = self._moved(statistic.merge_all(slices), strip.columns.starts)
        if statistic.has_positions and not statistic.has_gaps and any(axis.padded_before for axis in window):
            # Leading padding ties with a window that holds nothing but its value, so the first real tap goes ahead.
            depth, height, _ = walk.sizes.axes
            starts = (window_start(depth, strip.depth), window_start(height, row), strip.columns.starts)
            z, y, x = map(_first_real, window, starts)
            first = (x + walk.row_position(z, y)).resized(walk.position_type).spread(walk.lanes)
            state = statistic.merge([*statistic.empty(self.code, walk.lanes)[:-1], first], state)
        self._watch.see_result(state, strip.live)
        self._write(statistic, state, row)

    def _covering_taps(self, width: TileAxis) -> list[int]:
        """Return a few taps whose lanes, between them, hold every cell that any tap does."""
        covered, chosen = set[int](), []
        for tap in (0, *reversed(range(1, width.kernel))):
            cells = {tap * width.dilation + lane * width.stride for lane in range(self.walk.strip_columns)}
            if not cells <= covered:
                covered |= cells
                chosen.append(tap)
        return chosen
