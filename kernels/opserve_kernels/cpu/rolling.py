"""Tiles: strips whose window is compiled in.

Walking down, each source row is loaded once and fed to every output row whose window holds it; those unfinished rows
stay in registers. Loads are whole vectors, and padding is put in afterwards, so no masked load is needed. The caller
makes sure that what they read past a row's ends is still inside the tensor's storage.
"""

import math
from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any, Protocol, TypeAlias

from ..buffers import CACHE_LINE
from ..tensors import sum_dtype
from .code import BIT, Value, Variable
from .machine import machine
from .strips import Frame, Strip, window_start
from .sweep import Taps, Variant

State: TypeAlias = list[Value]  # of one unfinished output row


def _window(variant: Variant) -> tuple[Taps, Taps, Taps]:
    assert variant.window is not None
    return variant.window


def cells_read(variant: Variant) -> int:
    """How many neighbouring elements a tile reads: of a row or, across channels, of a pixel."""
    width = _window(variant)[2]
    if variant.across_channels:
        return variant.lanes
    return (width.extent - 1) // width.stride * width.stride + variant.lanes * width.stride


def vector_count(variant: Variant) -> int:
    """How many registers a strip's lanes take."""
    return math.ceil(variant.lanes * sum_dtype(variant.dtype).itemsize / machine().vector_bytes)


def carried_rows(height: Taps) -> int:
    """The rows that a window shares with the next. Sparse tall windows share too few to repay their registers."""
    return 0 if height.dilation > 1 and height.extent > 7 else max(0, height.extent - height.stride)


class SourceRow:
    """One row under a strip, whose taps are loaded on demand with padding in place."""

    def __init__(self, strip: Strip, blank: Value, z: Value, y: Value, real: Value) -> None:
        self.strip, self.blank, self.z, self.y, self.real = strip, blank, z, y, real
        frame = strip.frame
        self.width, self.address = _window(frame.variant)[2], strip.source_row(z, y)
        if frame.variant.across_channels:
            unseen = [self._pixel(offset) for offset in self.width.offsets[-self.width.stride :]]
        elif frame.variant.ordered:
            unseen = []
        else:
            unseen = [self.address + frame.lanes * frame.element.size * at for at in range(self.width.stride)]
        for address in unseen:
            for line in range(0, frame.lanes * frame.element.size, CACHE_LINE):
                frame.code.prefetch(address + frame.sweep.ahead[0] + line)

    def _pixel(self, offset: int) -> Value:
        stride: Value = self.strip.frame.sweep.source[4]
        return self.address + stride * offset

    def inside(self, offset: int) -> Value:
        """Whether a tap is inside the row: for each lane, or for all if they are channels."""
        return self.strip.columns.inside(offset) if self.width.may_pad(offset) else self.real.code.constant(BIT, 1)

    def tap(self, offset: int) -> Value:
        frame, width = self.strip.frame, self.width
        code, element = frame.code, frame.element
        if frame.variant.across_channels:
            address = (self.real & self.inside(offset)).select(self._pixel(offset), self.blank)
            return element.widen(code.load(address, element.stored, frame.lanes))
        phase = offset % width.stride
        address = self.real.select(self.address, self.blank) + (offset - phase) * element.size
        cells = code.load(address, element.stored, frame.lanes * width.stride)
        return self.inside(offset).select(
            element.widen(cells.pick(range(phase, cells.lanes, width.stride))), frame.fill
        )


class Reducer(Protocol):
    def feed(self, row: SourceRow, tap_z: int, states: dict[int, State | None]) -> list[State]:
        """Add a source row to the output rows that hold it, each given by which row of its window this is."""

    def finish(self, row: Value, slices: Sequence[State]) -> None: ...


class Convolver:
    def __init__(self, strip: Strip) -> None:
        self.strip, self.variant = strip, strip.frame.variant
        depth, self.height, self.width = _window(self.variant)
        self.taps = depth.kernel * self.height.kernel * self.width.kernel
        # Loads, not multiply-adds, bound a large window, so every register that the sums leave free holds a weight.
        vectors = vector_count(self.variant)
        unfinished = math.ceil(carried_rows(self.height) / self.height.stride) + 1
        free = machine().registers - (unfinished + 1) * vectors - 1
        held = min(self.taps, free // vectors if self.variant.across_channels else free)
        self.held = [strip.weight(tap) for tap in range(held)]

    def _unless_padding(self, real: Value) -> AbstractContextManager[object]:
        return real.code.when(real) if self.variant.skips_padding and not real.lanes else nullcontext()

    def feed(self, row: SourceRow, tap_z: int, states: dict[int, State | None]) -> list[State]:
        bias = self.strip.weight(self.taps)
        totals = {tap_y: Variable(state[0] if state else bias) for tap_y, state in states.items()}
        with self._unless_padding(row.real):
            for tap_x, offset in enumerate(self.width.offsets):
                with self._unless_padding(row.inside(offset)):
                    value = row.tap(offset)
                    for tap_y, total in totals.items():
                        tap = (tap_z * self.height.kernel + tap_y) * self.width.kernel + tap_x
                        weight = self.held[tap] if tap < len(self.held) else self.strip.weight(tap)
                        total.value = total.value.plus_product(value, weight)
        return [[total.value] for total in totals.values()]

    def finish(self, row: Value, slices: Sequence[State]) -> None:
        self.strip.write(row, self.strip.frame.element.narrow(slices[0][0]))


class Maximiser:
    """Assumes there is no NaN, which makes a merge one instruction, and notes in `saw_nan` when that was wrong."""

    def __init__(self, strip: Strip) -> None:
        self.strip, self.frame = strip, strip.frame
        self.window = _window(self.frame.variant)
        self.indexed = self.frame.variant.index_dtype is not None
        self.saw_nan = Variable(self.frame.code.constant(BIT, 0, self.frame.lanes))
        self.watched = self._covering_taps() if self.frame.element.is_real else []

    def _covering_taps(self) -> list[int]:
        """A few taps whose lanes, between them, hold every cell that any tap does."""
        width, covered, chosen = self.window[2], set[int](), []
        for tap in (0, *reversed(range(1, width.kernel))):
            cells = {tap * width.dilation + lane * width.stride for lane in range(self.frame.column_step)}
            if not cells <= covered:
                covered |= cells
                chosen.append(tap)
        return chosen

    def _merge(self, earlier: State, later: State) -> State:
        wins = self.frame.element.greater(later[0], earlier[0])
        return [wins.select(new, old) for new, old in zip(later, earlier, strict=True)]

    def _fold(self, states: Sequence[State]) -> State:
        """A tree, not a chain: ties go to the earlier state either way, and a tree waits less."""
        half = len(states) // 2
        return self._merge(self._fold(states[:half]), self._fold(states[half:])) if half else states[0]

    def _best_in(self, row: SourceRow) -> State:
        frame, taps = self.frame, [row.tap(offset) for offset in self.window[2].offsets]
        for at in range(0, len(self.watched), 2):
            pair = self.watched[at : at + 2]
            self.saw_nan.value |= taps[pair[0]].either_nan(taps[pair[-1]])
        if not self.indexed:
            return self._fold([[tap] for tap in taps])
        offsets = (frame.code.constant(frame.position, offset, frame.lanes) for offset in self.window[2].offsets)
        best, offset = self._fold([list(pair) for pair in zip(taps, offsets, strict=True)])
        return [best, offset + self._row_index(row.z, row.y)]

    def _row_index(self, z: Value, y: Value) -> Any:
        _, height, width = self.frame.sweep.axes
        return (z * height.size + y) * width.size

    def feed(self, row: SourceRow, tap_z: int, states: dict[int, State | None]) -> list[State]:
        best = self._best_in(row)
        return [best if state is None else self._merge(state, best) for state in states.values()]

    def finish(self, row: Value, slices: Sequence[State]) -> None:
        strip, element = self.strip, self.frame.element
        best, *where = self._fold(slices)
        strip.write(row, element.narrow(best, exact=True))
        if not self.indexed:
            return
        flat = where[0] + strip.columns.starts
        if any(taps.lead for taps in self.window):
            # Leading padding ties with a window of nothing but the lowest value, and must not win.
            depth, height, _ = self.frame.sweep.axes
            starts = (window_start(depth, strip.depth), window_start(height, row), strip.columns.starts)
            z, y, x = map(_first_real, self.window, starts)
            flat = best.equals(element.lowest).select(x + self._row_index(z, y), flat)
        strip.write_indices(row, flat)


def _first_real(taps: Taps, start: Value) -> Value:
    return (start < 0).select((start + taps.kernel * taps.dilation) % taps.dilation, start) if taps.lead else start


def blank_row(frame: Frame) -> Value:
    """The address of a row of padding."""
    cells = cells_read(frame.variant)
    address = frame.code.stack(cells * frame.element.size)
    frame.code.store(address, frame.element.raw(frame.fill, cells))
    return address


def roll(strip: Strip, blank: Value, reducer: Reducer) -> None:
    frame, code = strip.frame, strip.frame.code
    deep, tall, _ = _window(frame.variant)
    depth, height, _ = frame.sweep.axes
    carried = carried_rows(tall)
    front = window_start(depth, strip.depth)
    # Rows are met before slices, so pooling keeps each slice's best apart, to break ties in scan order at the end.
    slices = deep.kernel if frame.variant.job == "pool" else 1

    def advance(states: dict[tuple[int, int], State], row: Value, offsets: range) -> None:
        """Feed rows `offsets` of output `row`'s window to it and to the outputs after it."""
        for below in offsets:
            fed = [
                later for later in range(tall.extent if carried else 1) if below - later * tall.stride in tall.offsets
            ]
            for tap_z, down in enumerate(deep.offsets if fed else ()):
                z, y = front + down, row * tall.stride - height.before + below
                real = code.constant(BIT, 1)
                if deep.may_pad(down):
                    real &= z.within(depth.size)
                if tall.may_pad(below):
                    real &= y.within(height.size)
                before = {tall.offsets.index(below - at * tall.stride): states.get((at, tap_z % slices)) for at in fed}
                after = reducer.feed(SourceRow(strip, blank, z, y, real), tap_z, before)
                states.update(zip(((at, tap_z % slices) for at in fed), after, strict=True))

    states: dict[tuple[int, int], State] = {}
    advance(states, strip.rows[0], range(carried))
    registers = {key: [Variable(value) for value in state] for key, state in states.items()}
    with code.loop(*strip.rows) as row:
        states = {key: [variable.value for variable in state] for key, state in registers.items()}
        if frame.variant.ordered:
            for at in range(frame.variant.cursors):
                code.prefetch(frame.cursor.value + frame.sweep.ahead[0] // frame.variant.cursors * at)
            frame.cursor.value += frame.sweep.pace
        advance(states, row, range(carried, tall.extent))
        reducer.finish(row, [states[0, tap_z] for tap_z in range(slices)])
        for (later, tap_z), state in registers.items():
            for variable, value in zip(state, states[later + 1, tap_z], strict=True):
                variable.value = value
