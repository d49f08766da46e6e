"""This module goes along a row, and turns a row of states into a row of results."""

import functools
from collections.abc import Callable, Sequence
from typing import NamedTuple, TypeAlias

from ...jit.code import BIT, Value, Variables
from ...jit.machine import machine
from ...statistics.base import State
from .unit import RowReader, Unit
from .variants import Buffer, SweepVariant

_GROWTH = 4  # A pass merges this many runs. More would wait for loads, and fewer for stores.

# This reads the states of so many windows, of which the first starts at this offset.
_WindowReader: TypeAlias = Callable[[Value, int], State]


class _Pass(NamedTuple):
    """A pass makes a run of taps from the shorter runs of the pass before and from single taps, which are listed by
    where they start.
    """

    length: int
    runs: list[int]
    taps: list[int]


def passes_for(taps: int, may_repeat: bool) -> list[_Pass]:
    if taps <= _GROWTH + (1 if may_repeat else 3):
        return [_Pass(taps, [], list(range(taps)))]
    if may_repeat:
        shorter = -(-taps // _GROWTH)
        last = _Pass(taps, [min(start, taps - shorter) for start in range(0, taps, shorter)], [])
    else:
        shorter = taps // _GROWTH
        last = _Pass(taps, list(range(0, _GROWTH * shorter, shorter)), list(range(_GROWTH * shorter, taps)))
    return [*passes_for(shorter, may_repeat), last]


def _picked(state: State, lanes: list[int]) -> State:
    return [part.pick(lanes) for part in state]


def _merged_run(unit: Unit, merged: Value, one_pass: _Pass, offset: Value, lanes: int) -> State:
    step = unit.variant.along.dilation * unit.variant.channels
    states = [unit.load(unit.buffer(Buffer.RUNS) + offset + start * step, lanes) for start in one_pass.runs]
    states += [unit.load(merged + offset + start * step, lanes) for start in one_pass.taps]
    return unit.statistic.merge_all(states)


def _output_elements(unit: Unit) -> Value:
    return (unit.columns[1] - unit.columns[0]) * unit.variant.channels


def _write_results(unit: Unit, row: Value) -> None:
    results = unit.buffer(Buffer.RESULTS)
    unit.each_vector(_output_elements(unit), lambda at, mask: unit.write(row, at, mask, unit.load(results + at)))


def pad_merged_rows(unit: Unit) -> None:
    """Write the padding into the buffers, from which runs read it."""
    width = unit.sizes.axes[2]
    length = ((unit.columns[1] - 1 - unit.columns[0]) * width.stride + width.extent) * unit.variant.channels
    with unit.code.loop(0, unit.variant.down.windows) as window:
        merged = unit.merged_row(window)
        unit.make_empty(merged, merged + unit.indent.min(length))
        unit.make_empty(merged + (unit.indent + unit.elements).max(0), merged + length)


def _build_runs(unit: Unit, merged: Value, starts: Value) -> _WindowReader:
    """Build the runs, and return a reader of windows.

    Each pass makes runs four times as long, in the first-level cache.
    """
    taps, dilation = unit.variant.along[:2]
    *earlier, last = passes_for(taps, unit.statistic.may_repeat)
    for one_pass in earlier:
        cells = starts + (taps - one_pass.length) * dilation
        unit.code.return_if_stopped()
        with unit.code.loop(0, cells * unit.variant.channels, unit.lanes) as offset:
            run = _merged_run(unit, merged, one_pass, offset, unit.lanes)
            unit.buffers.store(unit.buffer(Buffer.RUNS) + offset, run)
    return functools.partial(_merged_run, unit, merged, last)


def _build_prefixes(unit: Unit, merged: Value, starts: Value) -> _WindowReader:
    """Build running totals of integers, which may wrap round, and return a reader of windows.

    A window is the difference of two totals.
    """
    (taps, dilation), lanes, totals = unit.variant.along[:2], unit.lanes, unit.buffer(Buffer.RUNS)
    step, add = dilation * unit.variant.channels, unit.statistic.merge
    unit.buffers.store(totals, unit.empty)
    previous = Variables(unit.empty)
    with unit.code.loop(0, starts * unit.variant.channels + (taps - 1) * step, lanes) as offset:
        sums, shift = unit.load(merged + offset), step
        while shift < lanes:
            sums = add(sums, _picked(sums, [lane - shift if lane >= shift else lanes for lane in range(lanes)]))
            shift *= 2
        previous.values = add(sums, _picked(previous.values, [lanes - step + lane % step for lane in range(lanes)]))
        unit.buffers.store(totals + offset + step, previous.values)

    def read(offset: Value, count: int) -> State:
        ends, beginnings = (unit.load(totals + offset + at, count) for at in (taps * step, 0))
        return list(map(Value.__sub__, ends, beginnings))

    return read


def takes_prefixes(variant: SweepVariant, lanes: int) -> bool:
    fits = variant.along.dilation * variant.channels <= lanes
    passes, most_passes = len(passes_for(variant.along.run_taps, False)), 2 if machine().shuffles_slowly else 1
    return variant.statistic.can_subtract and fits and passes > most_passes


def finish_from_runs(unit: Unit, row: Value, merged: Value) -> None:
    """Finish a row of windows that overlap or are narrow. A window is made at every cell, and every n-th is kept."""
    code, width, lanes = unit.code, unit.sizes.axes[2], unit.lanes
    channels, stride = unit.variant.channels, unit.variant.along.stride
    starts = (unit.columns[1] - 1 - unit.columns[0]) * width.stride + 1
    windows_at = (_build_prefixes if takes_prefixes(unit.variant, lanes) else _build_runs)(unit, merged, starts)

    def write_strided(offset: Value, mask: Value) -> None:
        kept = [lane // channels * channels * stride + lane % channels for lane in range(lanes)]
        unit.write(row, offset, mask, _picked(windows_at(offset * stride, lanes * stride), kept))

    if stride == 1 or (stride and channels <= lanes):
        unit.each_vector(_output_elements(unit), write_strided, lanes if stride == 1 else lanes - lanes % channels)
        return
    with code.loop(0, unit.columns[1] - unit.columns[0]) as output, code.loop(0, channels, lanes) as channel:
        state = windows_at(output * width.stride * channels + channel, lanes)
        unit.buffers.store(unit.buffer(Buffer.RESULTS) + output * channels + channel, state)
    _write_results(unit, row)


def factors_of(number: int) -> list[int]:
    """Return a number's prime factors, from the smallest."""
    least = next((factor for factor in range(2, number + 1) if number % factor == 0), None)
    return [least, *factors_of(number // least)] if least else []


def _merge_neighbours(unit: Unit, vectors: Sequence[State]) -> State:
    """Merge n vectors into one, in which each cell is n neighbours: [a b c d] [e f g h] -> [ab cd ef gh]."""
    channels, lanes = unit.variant.channels, unit.lanes
    cells, joined = lanes // channels, list(map(Value.joined, *vectors))

    def lane_of(neighbour: int, lane: int) -> int:
        vector, cell = divmod(min(lane // channels, cells - 1) * len(vectors) + neighbour, cells)
        return vector * lanes + cell * channels + lane % channels

    return unit.statistic.merge_all(
        [_picked(joined, [lane_of(neighbour, lane) for lane in range(lanes)]) for neighbour in range(len(vectors))]
    )


def finish_blocks(unit: Unit, row: Value, read: RowReader) -> None:
    """Finish a row of windows that lie end to end."""
    code, taps, lanes = unit.code, unit.variant.along.block_taps, unit.lanes
    step, spare = lanes - lanes % unit.variant.channels, unit.buffer(Buffer.RUNS)

    def write(offset: Value, mask: Value) -> None:
        start = offset * taps
        if mask.is_all_true:
            vectors = [read(start + at * step, mask) for at in range(taps)]
        else:  # A masked read can be long code, so there is only one.
            with code.loop(start, unit.elements, lanes) as at:
                unit.buffers.store(spare + at - start, read(at, code.first_lanes(unit.elements - at, lanes)))
            vectors = [unit.load(spare + at * step) for at in range(taps)]
        for factor in factors_of(taps):
            vectors = [_merge_neighbours(unit, vectors[at : at + factor]) for at in range(0, len(vectors), factor)]
        unit.write(row, offset, mask, vectors[0])

    code.return_if_stopped()
    count = _output_elements(unit)
    if step < lanes:
        unit.each_vector(count, write, step)
        return
    with code.either(count >= lanes, likely=True) as (long_row, short_row):
        with long_row, code.loop(0, count, lanes) as offset:
            write(offset.min(count - lanes), code.constant(BIT, 1, lanes))  # The last vector steps back.
        with short_row:
            write(code.integer(0), code.first_lanes(count, lanes))


def _scan_cells(unit: Unit, read: RowReader, start: Value, count: Value, result: Value) -> None:
    """Scan a window of few channels. A vector holds several cells, which are merged with each other at the end."""
    statistic, channels, lanes = unit.statistic, unit.variant.channels, unit.lanes
    cells = 1 << (lanes // channels).bit_length() - 1
    total, step = Variables(unit.empty), cells * channels
    grouped = (count - lanes + step).max(0) // (_GROWTH * step) * (_GROWTH * step)
    with unit.code.loop(start, start + grouped, _GROWTH * step) as offset:
        group = [read(offset + at * step, unit.all_lanes) for at in range(_GROWTH)]
        total.values = statistic.merge(total.values, statistic.merge_all(group))

    def add(offset: Value, mask: Value) -> None:
        total.values = statistic.merge(total.values, read(start + grouped + offset, mask))

    unit.each_vector(count - grouped, add, step)
    state = total.values
    while cells := cells // 2:
        kept = list(range(1 << (cells * channels - 1).bit_length()))
        state = statistic.merge(_picked(state, kept), _picked(state, [lane + cells * channels for lane in kept]))
    unit.buffers.store(result, state)


def _scan_channels(unit: Unit, read: RowReader, start: Value, count: Value, result: Value) -> None:
    code, channels = unit.code, unit.variant.channels

    def scan(channel: Value, mask: Value) -> None:
        total = Variables(unit.empty)
        with code.loop(start, start + count, channels) as cell:
            total.values = unit.statistic.merge(total.values, read(cell + channel, mask))
        unit.buffers.store(result + channel, total.values)

    unit.each_vector(code.integer(channels), scan)


def scans_channels(variant: SweepVariant, lanes: int) -> bool:
    return 2 * variant.channels > lanes


def finish_by_scanning(unit: Unit, row: Value, read: RowReader) -> None:
    """Finish a row of windows that are wide apart or uneven. Each is read from end to end."""
    channels, width = unit.variant.channels, unit.sizes.axes[2]
    scan = _scan_channels if scans_channels(unit.variant, unit.lanes) else _scan_cells
    with unit.code.loop(*unit.columns) as column:
        unit.code.return_if_stopped()
        if unit.variant.along.windows_differ:
            first, end = unit.cells_under(width, column)
            cells = (end - first).max(0)
        else:
            first, cells = column * width.stride, width.kernel
        result = unit.buffer(Buffer.RESULTS) + (column - unit.columns[0]) * channels
        scan(unit, read, (first - unit.left) * channels, cells * channels, result)
    _write_results(unit, row)
