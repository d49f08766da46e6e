"""Down the columns: merging the source rows of each output row's window into one row of states."""

import functools
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager

from ...jit.code import I64, Value, Variable
from .unit import RowReader, Unit
from .variants import Buffer


def _real_part(unit: Unit, buffer: Value) -> Value:
    return buffer + (unit.left - unit.origin) * (unit.variant.channels * unit.fold.state_bytes)


def _accumulate(unit: Unit, target: Value, onto: Value, rows: Sequence[RowReader]) -> None:
    def merge(offset: Value, mask: Value) -> None:
        states = unit.fold.merge_all([row(offset, mask) for row in rows])
        unit.store(target, offset, unit.fold.merge(unit.load(onto, offset), states))

    unit.code.return_if_stopped()
    unit.each_vector(unit.elements, merge)


def _each_phase(unit: Unit) -> AbstractContextManager[Value]:
    """The first output row of each set that shares source rows."""
    return unit.code.loop(unit.rows[0], (unit.rows[0] + unit.sizes.phases).min(unit.rows[1]))


def merge_afresh(unit: Unit, finish_row: Callable[[Value, Value], None]) -> None:
    """Each window reads all its rows. `finish_row` takes the output row and the buffer."""
    code, at_once = unit.code, unit.variant.rows_at_once
    depth, height, _ = unit.sizes.axes
    empty, merged = unit.buffer(Buffer.EMPTY), unit.buffer(Buffer.MERGED)
    target, slices = _real_part(unit, merged), unit.taps_of(depth, unit.depth)
    with code.loop(*unit.rows) as row:
        onto = Variable(empty)
        first, end = unit.taps_of(height, row)
        with code.loop(*slices, depth.dilation) as z:
            done = Variable(first)
            for count in dict.fromkeys([at_once, 1]):
                step = height.dilation * count
                with code.loop(done.value, end - step + height.dilation, step) as y:
                    rows = [unit.source_row(z, y + height.dilation * at, step) for at in range(count)]
                    _accumulate(unit, target, onto.value, rows)
                    onto.value, done.value = target, y + step
        finish_row(row, onto.value.equals(empty).select(empty, merged))


def sum_running(unit: Unit, finish_row: Callable[[Value, Value], None]) -> None:
    """For windows of integers that overlap, and have one slice: add rows as they enter, subtract them as they leave."""
    code = unit.code
    depth, height, _ = unit.sizes.axes
    step, z = height.dilation, unit.taps_of(depth, unit.depth)[0]
    merged = unit.buffer(Buffer.MERGED)
    sums = _real_part(unit, merged)

    def update(entering: Value | None, leaving: Value | None) -> None:
        def change(offset: Value, mask: Value) -> None:
            total = unit.load(sums, offset)
            total += 0 if entering is None else unit.source_row(z, entering, step)(offset, mask)
            total -= 0 if leaving is None else unit.source_row(z, leaving, step)(offset, mask)
            unit.store(sums, offset, total)

        code.return_if_stopped()
        unit.each_vector(unit.elements, change)

    with _each_phase(unit) as first_row:
        code.clear(sums, unit.elements.max(0) * unit.fold.state_bytes)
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


def merge_sliding(unit: Unit, finish_row: Callable[[Value, Value], None]) -> None:
    """For windows that overlap, and have one slice: three merges a cell, however tall they are (van Herk's method).

    A window is cut at a pivot row. Above it, every suffix has been merged in advance. Below it, a prefix grows.
    When the window has passed the pivot, its end becomes the next one. Nothing is ever subtracted.
    """
    code, fold = unit.code, unit.fold
    depth, height, _ = unit.sizes.axes
    step, z = height.dilation, unit.taps_of(depth, unit.depth)[0]
    empty, merged, prefix = map(unit.buffer, (Buffer.EMPTY, Buffer.MERGED, Buffer.PREFIX))
    target = _real_part(unit, merged)
    running_bytes = fold.state_bytes if fold.running_state == fold.state else 8

    def running(buffer: Value, offset: Value) -> Value:
        return code.load(buffer + offset * running_bytes, fold.running_state, unit.lanes)

    def grow(onto: Value, y: Value | None, ahead: Value, use: Callable[[Value, Value], None] | None) -> None:
        """Merge source row `y`, if there is one, into the prefix, and hand each of its vectors to `use`."""

        def body(offset: Value, mask: Value) -> None:
            states = running(onto, offset)
            if y is not None:
                states = fold.merge(states, unit.source_row(z, y, ahead)(offset, mask))
                code.store(prefix + offset * running_bytes, states)
            if use:
                use(offset, states.resized(fold.state))

        code.return_if_stopped()
        unit.each_vector(unit.elements, body)

    with _each_phase(unit) as first_row:
        top, pivot, next_row = (Variable(code.constant(I64, 0)) for _ in range(3))
        grown = Variable(empty)
        with code.loop(first_row, unit.rows[1], unit.sizes.phases) as row:
            first, end = unit.taps_of(height, row)
            with code.when(first >= pivot.value, likely=False):
                count = ((end - first).max(0) + step - 1) // step
                with code.loop(0, count) as turn:
                    tap = count - 1 - turn
                    keep = functools.partial(unit.store, unit.buffer(tap + len(Buffer)))
                    grow(turn.equals(0).select(empty, prefix), first + tap * step, 0 - step, keep)
                top.value, grown.value = first, empty
                pivot.value = next_row.value = first + count * step
            with code.loop(next_row.value, end - step, step) as y:
                grow(grown.value, y, step, None)
                grown.value, next_row.value = prefix, y + step
            suffix = (first < end).select(unit.buffer((first - top.value) // step + len(Buffer)), empty)

            def join(offset: Value, states: Value) -> None:
                unit.store(target, offset, fold.merge(unit.load(suffix, offset), states))

            with code.either(next_row.value < end, likely=True) as (growing, complete):
                with growing:
                    grow(grown.value, next_row.value, step, join)
                    grown.value, next_row.value = prefix, next_row.value + step
                with complete:
                    grow(grown.value, None, step, join)
            finish_row(row, merged)
