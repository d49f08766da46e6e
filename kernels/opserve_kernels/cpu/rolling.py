"""Tiles: strips whose window is compiled in.

Walking down, each source row is loaded once and fed to every output row whose window holds it; those unfinished rows
stay in registers. Loads are whole vectors, and padding is put in afterwards, so no masked load is needed. The caller
makes sure that what they read past a row's ends is still inside the tensor's storage.
"""

from collections.abc import Sequence
from typing import Any, Protocol, TypeAlias

from ..buffers import CACHE_LINE
from .code import BIT, Code, Value, Variable
from .machine import machine
from .strips import Frame, Strip, window_start
from .sweep import Taps, Variant

State: TypeAlias = list[Value]  # of one unfinished output row, within one slice of the window's depth


def _window(variant: Variant) -> tuple[Taps, Taps, Taps]:
    assert variant.window is not None
    return variant.window


def cells_read(variant: Variant) -> int:
    """How many neighbouring elements a tile reads: of a row or, across channels, of a pixel."""
    width = _window(variant)[2]
    if variant.across_channels:
        return variant.lanes
    return (width.extent - 1) // width.stride * width.stride + variant.lanes * width.stride


def carried_rows(height: Taps) -> int:
    """The rows that a window shares with the next. Sparse tall windows share too few to repay their registers."""
    return 0 if height.dilation > 1 and height.extent > 7 else max(0, height.extent - height.stride)


class Reducer(Protocol):
    def digest(self, taps: list[Value], z: Value, y: Value) -> list[Value]:
        """What the output rows need from one source row."""

    def feed(self, state: State | None, row: list[Value], tap_z: int, tap_y: int) -> State: ...

    def finish(self, row: Value, slices: Sequence[State]) -> None: ...


class Convolver:
    def __init__(self, strip: Strip) -> None:
        self.strip = strip
        depth, self.height, self.width = _window(strip.frame.variant)
        count = depth.kernel * self.height.kernel * self.width.kernel
        self.bias = strip.weight(count)
        # Weights that do not fit beside the sums are cheaper as memory operands than spilled.
        fits = count + depth.kernel * self.height.kernel + 2 * self.width.kernel < machine().registers
        self.weight = [strip.weight(tap) for tap in range(count)].__getitem__ if fits else strip.weight

    def digest(self, taps: list[Value], z: Value, y: Value) -> list[Value]:
        return taps

    def feed(self, state: State | None, row: list[Value], tap_z: int, tap_y: int) -> State:
        (total,) = state or [self.strip.frame.zeros() if tap_z else self.bias]
        for tap, value in enumerate(row, (tap_z * self.height.kernel + tap_y) * self.width.kernel):
            total = total.plus_product(value, self.weight(tap))
        return [total]

    def finish(self, row: Value, slices: Sequence[State]) -> None:
        total = sum((state[0] for state in slices[1:]), slices[0][0])
        self.strip.write(row, self.strip.frame.element.narrow(total))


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

    def digest(self, taps: list[Value], z: Value, y: Value) -> list[Value]:
        frame = self.frame
        for at in range(0, len(self.watched), 2):
            pair = self.watched[at : at + 2]
            self.saw_nan.value |= taps[pair[0]].either_nan(taps[pair[-1]])
        if not self.indexed:
            return self._fold([[tap] for tap in taps])
        offsets = (frame.code.constant(frame.position, offset, frame.lanes) for offset in self.window[2].offsets)
        best, offset = self._fold([list(pair) for pair in zip(taps, offsets, strict=True)])
        return [best, offset + self._row_index(z, y)]

    def _row_index(self, z: Value, y: Value) -> Any:
        _, height, width = self.frame.sweep.axes
        return (z * height.size + y) * width.size

    def feed(self, state: State | None, row: list[Value], tap_z: int, tap_y: int) -> State:
        return row if state is None else self._merge(state, row)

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


class RowLoader:
    """Loads the taps of one source row, with padding in place."""

    def __init__(self, strip: Strip, blank: Value) -> None:
        self.strip, self.blank = strip, blank
        self.width = _window(strip.frame.variant)[2]
        self.inside = {at: strip.columns.inside(at) for at in self.width.offsets if self.width.may_pad(at)}

    def load(self, address: Value, real: Value) -> list[Value]:
        frame, width = self.strip.frame, self.width
        code, element, lanes = frame.code, frame.element, frame.lanes
        if frame.variant.across_channels:
            pixels = [(address + frame.sweep.source[4] * at, real & self.inside.get(at, 1)) for at in width.offsets]
            for pixel, _ in pixels[-width.stride :]:
                self._prefetch(code, pixel, lanes)
            return [element.widen(code.load(ok.select(at, self.blank), element.stored, lanes)) for at, ok in pixels]
        self._prefetch(code, address, lanes * width.stride)
        address, taps = real.select(address, self.blank), []
        for offset in width.offsets:
            phase = offset % width.stride
            cells = code.load(address + (offset - phase) * element.size, element.stored, lanes * width.stride)
            tap = element.widen(cells.pick(range(phase, cells.lanes, width.stride)))
            taps.append(self.inside[offset].select(tap, frame.fill) if offset in self.inside else tap)
        return taps

    def _prefetch(self, code: Code, address: Value, cells: int) -> None:
        frame = self.strip.frame
        for line in range(0, cells * frame.element.size, CACHE_LINE):
            code.prefetch(address + frame.sweep.ahead[0] + line)


def blank_row(frame: Frame) -> Value:
    """The address of a row of padding."""
    return frame.code.buffer(frame.element.raw(frame.fill, cells_read(frame.variant)))


def roll(strip: Strip, blank: Value, reducer: Reducer) -> None:
    frame, code = strip.frame, strip.frame.code
    deep, tall, _ = _window(frame.variant)
    depth, height, _ = frame.sweep.axes
    loader, carried = RowLoader(strip, blank), carried_rows(tall)
    front = window_start(depth, strip.depth)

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
                digest = reducer.digest(loader.load(strip.source_row(z, y), real), z, y)
                for later in fed:
                    tap_y = (below - later * tall.stride) // tall.dilation
                    states[later, tap_z] = reducer.feed(states.get((later, tap_z)), digest, tap_z, tap_y)

    states: dict[tuple[int, int], State] = {}
    advance(states, strip.rows[0], range(carried))
    registers = {key: [Variable(value) for value in state] for key, state in states.items()}
    with code.loop(*strip.rows) as row:
        states = {key: [variable.value for variable in state] for key, state in registers.items()}
        advance(states, row, range(carried, tall.extent))
        reducer.finish(row, [states[0, tap_z] for tap_z in range(deep.kernel)])
        for (later, tap_z), state in registers.items():
            for variable, value in zip(state, states[later + 1, tap_z], strict=True):
                variable.value = value
