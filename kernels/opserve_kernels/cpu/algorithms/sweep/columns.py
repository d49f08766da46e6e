"""This module goes down the columns, and merges the source rows of each output row's window into one row of states."""

import itertools
from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import replace
from typing import TypeAlias

from ...jit.code import BIT, Value, Variable
from ...jit.machine import machine
from ...statistics.base import State
from ...windows import window_start
from ..states import States
from .unit import RowReader, Unit
from .variants import Buffer, Method

FinishRow: TypeAlias = Callable[[Value, Value], None]  # It takes the output row, and the buffer that holds its states.


def read_in_place(unit: Unit, row: Value) -> RowReader:
    """Return a reader that merges a window's rows as it reads them. The windows must have no padding."""
    (depth, height, _), down = unit.sizes.axes, unit.variant.down
    front, top = window_start(depth, unit.depth), window_start(height, row)
    ahead = height.stride if unit.variant.along.block_taps else None  # A scan is only slowed by prefetching.
    rows = [
        unit.source_row(front + depth.dilation * z, top + height.dilation * y, ahead)
        for z in range(down.slices)
        for y in range(down.rows)
    ]
    return lambda offset, mask: unit.statistic.merge_all([read(offset, mask) for read in rows])


def _merge_one_window(unit: Unit, row: Value, merged: Value, at_once: int) -> None:
    code, statistic, target = unit.code, unit.statistic, merged + unit.indent
    depth, height, _ = unit.sizes.axes
    first, end = unit.taps_of(height, row)
    has_rows = Variable(code.constant(BIT, 0))

    def add_rows(z: Value, y: Value, count: int) -> None:
        ahead = height.dilation * count if machine().needs_rows_prefetched else None
        rows = [unit.source_row(z, y + height.dilation * at, ahead) for at in range(count)]

        def add(offset: Value, mask: Value) -> None:
            earlier = statistic.only(has_rows.value, unit.load(target + offset))
            state = statistic.merge_all([read(offset, mask) for read in rows])
            unit.buffers.store(target + offset, statistic.merge(earlier, state))

        code.return_if_stopped()
        unit.each_vector(unit.elements, add)
        has_rows.value = code.constant(BIT, 1)

    with code.loop(*unit.taps_of(depth, unit.depth), depth.dilation) as z:
        done = Variable(first)
        for count in dict.fromkeys([at_once, 1]):
            step = height.dilation * count
            with code.loop(done.value, end - step + height.dilation, step) as y:
                add_rows(z, y, count)
                done.value = y + step
    with code.when(~has_rows.value, likely=False):  # A gradient's window can be empty.
        unit.make_empty(target, target + unit.elements)


def _merge_together(unit: Unit, front: Value, top: Value) -> None:
    """Merge a few windows, each a row below the last. What all of them hold is merged once:

    rows       0  1 [2  3  4] 5  6
    window 0   <--- [ shared ]
    window 1      < [ shared ] >
    window 2        [ shared ] --->
    """
    code, statistic, (_, taps, slices, count) = unit.code, unit.statistic, unit.variant.down
    code.return_if_stopped()
    with code.loop(0, unit.elements, unit.lanes) as start:
        offset = start.min(unit.elements - unit.lanes)  # The last vector overlaps the one before, and needs no mask.

        def row(below: int) -> State:
            is_new = below >= taps - 1
            ahead = count if is_new else None
            reads = [unit.source_row(front + z, top + below, ahead, is_watched=is_new) for z in range(slices)]
            return statistic.merge_all([read(offset, unit.all_lanes) for read in reads])

        shared = statistic.merge_all([row(below) for below in range(count - 1, taps)])
        upper = list(itertools.accumulate(map(row, reversed(range(count - 1))), statistic.merge, initial=shared))
        lower = itertools.accumulate(map(row, range(taps, taps + count - 1)), statistic.merge)
        for at, state in enumerate([upper[-1], *map(statistic.merge, upper[-2::-1], lower)]):
            unit.buffers.store(unit.merged_row(at) + unit.indent + offset, state)


def merge_afresh(unit: Unit, finish_row: FinishRow) -> None:
    """Merge all the rows of each window, or of a few windows together where they have no padding."""
    code, down = unit.code, unit.variant.down
    depth, height, _ = unit.sizes.axes
    is_together, front = down.method is Method.TOGETHER, window_start(depth, unit.depth)
    if is_together and unit.statistic.takes_a_shortcut:  # From here on, only new rows are watched.
        with code.loop(*unit.taps_of(depth, unit.depth)) as z, code.loop(*unit.taps_of(height, unit.rows[0])) as y:
            unit.each_vector(unit.elements, unit.source_row(z, y))
    with code.loop(*unit.rows, down.windows) as first:
        end, top = (first + down.windows).min(unit.rows[1]), window_start(height, first)
        unmerged = Variable(first)
        if is_together:
            has_slices = (front >= 0) & (front + down.slices <= depth.size)
            has_rows = (top >= 0) & (top + down.rows + down.windows - 1 <= height.size)
            with code.when(has_slices & has_rows & (unit.elements >= unit.lanes), likely=True):
                _merge_together(unit, front, top)
                unmerged.value = end
        with code.loop(unmerged.value, end) as row:
            _merge_one_window(unit, row, unit.merged_row(row - first), 1 if is_together else down.rows)
        with code.loop(first, end) as row:
            finish_row(row, unit.merged_row(row - first))


def _each_phase(unit: Unit) -> AbstractContextManager[Value]:
    """Return the first output row of each set that shares source rows."""
    return unit.code.loop(unit.rows[0], (unit.rows[0] + unit.sizes.phases).min(unit.rows[1]))


def sum_running(unit: Unit, finish_row: FinishRow) -> None:
    """Add rows as they enter a window, and subtract them as they leave.

    It is for windows of integers that overlap, and have one slice.
    """
    code = unit.code
    depth, height, _ = unit.sizes.axes
    step, z = height.dilation, unit.taps_of(depth, unit.depth)[0]
    merged = unit.merged_row()
    sums = merged + unit.indent

    def update(entering: Value | None, leaving: Value | None) -> None:
        def change(offset: Value, mask: Value) -> None:
            state = unit.load(sums + offset)
            if entering is not None:
                state = unit.statistic.merge(state, unit.source_row(z, entering, step)(offset, mask))
            if leaving is not None:
                state = list(map(Value.__sub__, state, unit.source_row(z, leaving, step)(offset, mask)))
            unit.buffers.store(sums + offset, state)

        code.return_if_stopped()
        unit.each_vector(unit.elements, change)

    with _each_phase(unit) as first_row:
        unit.make_empty(sums, sums + unit.elements)
        top, bottom = (Variable(unit.taps_of(height, first_row)[0]) for _ in range(2))
        with code.loop(first_row, unit.rows[1], unit.sizes.phases) as row:
            first, end = unit.taps_of(height, row)
            with code.loop(0, (first - top.value).min(end - bottom.value), step):
                update(bottom.value, top.value)
                top.value, bottom.value = top.value + step, bottom.value + step
            with code.loop(bottom.value, end, step) as y:
                update(y, None)
                bottom.value = y + step
            with code.loop(top.value, first, step) as y:
                update(None, y)
                top.value = y + step
            finish_row(row, merged)


def merge_sliding(unit: Unit, finish_row: FinishRow) -> None:
    """Merge windows that overlap and have one slice, in three merges a cell however tall they are (van Herk's method).

    A window is cut at a pivot row. Above it, every suffix has been merged in advance. Below it, a prefix grows.
    When the window has passed the pivot, its end becomes the next one. Nothing is ever subtracted.
    """
    code, statistic = unit.code, unit.statistic
    depth, height, _ = unit.sizes.axes
    step, z, merged = height.dilation, unit.taps_of(depth, unit.depth)[0], unit.merged_row()
    running = replace(statistic, long_chains=True)
    prefix = States(running, unit.scratch, unit.sizes.buffer_length)

    def grow(has_rows: Value, y: Value | None, ahead: Value, use: Callable[[Value, State], None]) -> None:
        """Merge source row `y`, if there is one, into the prefix, and hand each of its vectors to `use`."""

        def body(offset: Value, mask: Value) -> None:
            state = running.only(has_rows, prefix.load(offset, unit.lanes))
            if y is not None:
                state = running.merge(state, unit.source_row(z, y, ahead)(offset, mask))
                prefix.store(offset, state)
            use(offset, statistic.kept(state))

        code.return_if_stopped()
        unit.each_vector(unit.elements, body)

    with _each_phase(unit) as first_row:
        top, pivot, next_row = (Variable(code.integer(0)) for _ in range(3))
        with code.loop(first_row, unit.rows[1], unit.sizes.phases) as row:
            first, end = unit.taps_of(height, row)
            with code.when(first >= pivot.value, likely=False):
                count = ((end - first).max(0) + step - 1) // step
                with code.loop(0, count) as turn:
                    tap = count - 1 - turn
                    kept = unit.buffer(tap + (Buffer.MERGED + 1))
                    grow(turn > 0, first + tap * step, 0 - step, lambda at, state: unit.buffers.store(kept + at, state))
                top.value = first
                pivot.value = next_row.value = first + count * step
            with code.loop(next_row.value, end - step, step) as y:
                grow(y > pivot.value, y, step, lambda at, state: None)
                next_row.value = y + step
            suffix = unit.buffer((first < end).select((first - top.value) // step + 1, 0) + Buffer.MERGED)

            def join(offset: Value, state: State) -> None:
                above = statistic.only(first < end, unit.load(suffix + offset))
                unit.buffers.store(merged + unit.indent + offset, statistic.merge(above, state))

            with code.either(next_row.value < end, likely=True) as (growing, complete):
                with growing:
                    grow(next_row.value > pivot.value, next_row.value, step, join)
                    next_row.value += step
                with complete:
                    grow(next_row.value > pivot.value, None, step, join)
            finish_row(row, merged)
