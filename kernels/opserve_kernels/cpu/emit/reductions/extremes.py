"""The extreme of a window, and where it is. The first of equals wins, but NaN beats all, and the last NaN wins.

A tile assumes that there is no NaN, which makes a merge one instruction, and fails if it sees one.
"""

from collections.abc import Sequence

from opserve_core.dtypes import FLOAT_DTYPES

from ...jit.code import BIT, Value, Variable
from ...jit.elements import Element
from ..source_rows import SourceRow
from ..strips import window_start
from ..variants import TileAxis, WindowVariant
from .base import Reduction, State, Tap


def _first_real(axis: TileAxis, start: Value) -> Value:
    if not axis.padded_before:
        return start
    return (start < 0).select((start + axis.kernel * axis.dilation) % axis.dilation, start)


class Maximum(Reduction):
    """A state is the best value and its position. A tile leaves the position out unless indices are wanted."""

    breaks_ties = True

    @staticmethod
    def padding(element: Element) -> float:
        return element.lowest

    @staticmethod
    def lane_bytes(variant: WindowVariant) -> int:
        stays_narrow = variant.dtype not in FLOAT_DTYPES and not variant.index_dtype
        return max(2, variant.dtype.itemsize) if stays_narrow else Reduction.lane_bytes(variant)

    def beats(self, value: Value, best: Value) -> Value:
        return self.element.greater(value, best)

    def start(self) -> State:
        walk = self.walk
        nowhere = self.code.constant(walk.position_type, -1, walk.lanes)
        return [self.code.constant(self.element.working, walk.padding, walk.lanes), nowhere]

    def add_tap(self, state: State, tap: Tap) -> State:
        best, position = state
        wins = self.beats(tap.value, best)
        if self.element.is_real:
            wins |= tap.value.either_nan(tap.value)
        # The first real tap holds the position until something beats the padding's value.
        is_first = tap.is_real & (position < 0)
        return [wins.select(tap.value, best), (wins | is_first).select(tap.position, position)]

    def finish(self, state: State, row: Value) -> None:
        self.strip.write(row, self.element.narrow(state[0], exact=True))
        if self.variant.index_dtype:
            self.strip.write_indices(row, state[1])

    def start_tile(self) -> None:
        self._saw_nan = Variable(self.code.constant(BIT, 0, self.walk.lanes))

    def tile_failed(self) -> Value:
        return self._saw_nan.value.any()

    def add_row(self, states: dict[int, State | None], row: SourceRow, tap_z: int) -> list[State]:
        best = self._best_in(row)
        return [best if state is None else self._merge(state, best) for state in states.values()]

    def finish_tile(self, slices: Sequence[State], row: Value) -> None:
        state, strip, window = self._merge_all(slices), self.strip, self.variant.tile_window
        if self.variant.index_dtype:
            best, position = state[0], state[1] + strip.columns.starts
            if any(axis.padded_before for axis in window):
                # Leading padding ties with a window that holds nothing but its value, and must not win.
                depth, height, _ = self.walk.sizes.axes
                starts = (window_start(depth, strip.depth), window_start(height, row), strip.columns.starts)
                z, y, x = map(_first_real, window, starts)
                position = best.equals(self.walk.padding).select(x + self.walk.row_position(z, y), position)
            state = [best, position]
        self.finish(state, row)

    def _merge(self, earlier: State, later: State) -> State:
        wins = self.beats(later[0], earlier[0])
        return [wins.select(new, old) for new, old in zip(later, earlier, strict=True)]

    def _merge_all(self, states: Sequence[State]) -> State:
        """A tree, not a chain: ties go to the earlier state either way, and a tree waits less."""
        half = len(states) // 2
        return self._merge(self._merge_all(states[:half]), self._merge_all(states[half:])) if half else states[0]

    def _best_in(self, row: SourceRow) -> State:
        offsets, walk = row.width.offsets, self.walk
        taps = [row.tap(offset) for offset in offsets]
        if self.element.is_real:
            self._watch_for_nan([taps[number] for number in self._covering_taps(row.width)])
        if not self.variant.index_dtype:
            return self._merge_all([[tap] for tap in taps])
        places = [self.code.constant(walk.position_type, offset, walk.lanes) for offset in offsets]
        best, offset = self._merge_all([[tap, place] for tap, place in zip(taps, places, strict=True)])
        return [best, offset + walk.row_position(row.z, row.y)]

    def _watch_for_nan(self, taps: Sequence[Value]) -> None:
        for at in range(0, len(taps), 2):
            pair = taps[at : at + 2]
            self._saw_nan.value |= pair[0].either_nan(pair[-1])

    def _covering_taps(self, width: TileAxis) -> list[int]:
        """A few taps whose lanes, between them, hold every cell that any tap does."""
        covered, chosen = set[int](), []
        for tap in (0, *reversed(range(1, width.kernel))):
            cells = {tap * width.dilation + lane * width.stride for lane in range(self.walk.strip_columns)}
            if not cells <= covered:
                covered |= cells
                chosen.append(tap)
        return chosen


class Minimum(Maximum):
    @staticmethod
    def padding(element: Element) -> float:
        return element.highest

    def beats(self, value: Value, best: Value) -> Value:
        return self.element.greater(best, value)
