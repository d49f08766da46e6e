"""Along a row: from a row of states to a row of results."""

import functools
from collections.abc import Callable
from typing import NamedTuple, TypeAlias

from ...jit.code import Value, Variable
from .unit import RowReader, Unit
from .variants import Buffer

_GROWTH = 4  # runs that a pass merges. More would wait for loads, and fewer for stores

# The states of so many windows, of which the first starts at this offset.
_WindowReader: TypeAlias = Callable[[Value, int], Value]


class _Pass(NamedTuple):
    """A run of taps, as the shorter runs of the pass before and as single taps, by where they start."""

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


def _merged_run(unit: Unit, merged: Value, one_pass: _Pass, offset: Value, lanes: int) -> Value:
    step = unit.variant.dilation * unit.variant.channels
    states = [unit.load(unit.buffer(Buffer.RUNS), offset + start * step, lanes) for start in one_pass.runs]
    states += [unit.load(merged, offset + start * step, lanes) for start in one_pass.taps]
    return unit.fold.merge_all(states)


def _output_elements(unit: Unit) -> Value:
    return (unit.columns[1] - unit.columns[0]) * unit.variant.channels


def _write_results(unit: Unit, row: Value) -> None:
    results = unit.buffer(Buffer.RESULTS)
    unit.each_vector(_output_elements(unit), lambda at, mask: unit.write(row, at, mask, unit.load(results, at)))


def _build_runs(unit: Unit, merged: Value, starts: Value) -> _WindowReader:
    """Each pass makes runs four times as long, in the first-level cache."""
    variant = unit.variant
    *earlier, last = passes_for(variant.run_taps, unit.fold.may_repeat)
    for one_pass in earlier:
        cells = starts + (variant.run_taps - one_pass.length) * variant.dilation
        unit.code.return_if_stopped()
        with unit.code.loop(0, cells * variant.channels, unit.lanes) as offset:
            unit.store(unit.buffer(Buffer.RUNS), offset, _merged_run(unit, merged, one_pass, offset, unit.lanes))
    return functools.partial(_merged_run, unit, merged, last)


def _build_prefixes(unit: Unit, merged: Value, starts: Value) -> _WindowReader:
    """For sums of integers: a window is the difference of two running totals, which may wrap round."""
    variant, lanes, totals = unit.variant, unit.lanes, unit.buffer(Buffer.RUNS)
    step = variant.dilation * variant.channels
    previous = Variable(unit.code.constant(unit.fold.state, 0, lanes))
    with unit.code.loop(0, starts * variant.channels + (variant.run_taps - 1) * step, lanes) as offset:
        sums, shift = unit.load(merged, offset), step
        while shift < lanes:
            sums += sums.pick(lane - shift if lane >= shift else lanes for lane in range(lanes))
            shift *= 2
        previous.value = sums + previous.value.pick(lanes - step + lane % step for lane in range(lanes))
        unit.store(totals, offset + step, previous.value)  # after the zeros with which the buffer starts

    def read(offset: Value, count: int) -> Value:
        return unit.load(totals, offset + variant.run_taps * step, count) - unit.load(totals, offset, count)

    return read


def finish_from_runs(unit: Unit, row: Value, merged: Value) -> None:
    """For windows that overlap or are narrow. A window is worked out at every cell, and every n-th is kept."""
    variant, code, width, lanes = unit.variant, unit.code, unit.sizes.axes[2], unit.lanes
    channels, stride = variant.channels, variant.stride
    starts = (unit.columns[1] - 1 - unit.columns[0]) * width.stride + 1
    takes_passes = len(passes_for(variant.run_taps, unit.fold.may_repeat)) > 1
    has_prefixes = variant.can_subtract and takes_passes and variant.dilation * channels <= lanes
    windows_at = (_build_prefixes if has_prefixes else _build_runs)(unit, merged, starts)

    def write_strided(offset: Value, mask: Value) -> None:
        wide = windows_at(offset * stride, lanes * stride)
        picked = (lane // channels * channels * stride + lane % channels for lane in range(lanes))
        unit.write(row, offset, mask, wide.pick(picked))

    if stride == 1 or (stride and channels <= lanes):
        unit.each_vector(_output_elements(unit), write_strided, lanes if stride == 1 else lanes - lanes % channels)
        return
    with code.loop(0, unit.columns[1] - unit.columns[0]) as output, code.loop(0, channels, lanes) as channel:
        states = windows_at(output * width.stride * channels + channel, lanes)
        unit.store(unit.buffer(Buffer.RESULTS), output * channels + channel, states)
    _write_results(unit, row)


def _scan_cells(unit: Unit, read: RowReader, start: Value, count: Value, result: Value) -> None:
    """With few channels, a vector holds several cells, which are merged with each other at the end."""
    channels, lanes = unit.variant.channels, unit.lanes
    cells = 1 << (lanes // channels).bit_length() - 1
    total = Variable(unit.code.constant(unit.fold.state, 0, lanes))

    step = cells * channels
    grouped = (count - lanes + step).max(0) // (_GROWTH * step) * (_GROWTH * step)
    with unit.code.loop(start, start + grouped, _GROWTH * step) as offset:
        group = [read(offset + at * step, unit.all_lanes) for at in range(_GROWTH)]
        total.value = unit.fold.merge(total.value, unit.fold.merge_all(group))

    def add(offset: Value, mask: Value) -> None:
        total.value = unit.fold.merge(total.value, read(start + grouped + offset, mask))

    unit.each_vector(count - grouped, add, step)
    states = total.value
    while cells := cells // 2:
        kept = range(1 << (cells * channels - 1).bit_length())
        states = unit.fold.merge(states.pick(kept), states.pick(lane + cells * channels for lane in kept))
    unit.store(unit.buffer(Buffer.RESULTS), result, states)


def _scan_channels(unit: Unit, read: RowReader, start: Value, count: Value, result: Value) -> None:
    code, channels = unit.code, unit.variant.channels

    def scan(channel: Value, mask: Value) -> None:
        total = Variable(code.constant(unit.fold.state, 0, unit.lanes))
        with code.loop(start, start + count, channels) as cell:
            total.value = unit.fold.merge(total.value, read(cell + channel, mask))
        unit.store(unit.buffer(Buffer.RESULTS), result + channel, total.value)

    unit.each_vector(code.unify(channels)[0], scan)


def finish_by_scanning(unit: Unit, row: Value, read: RowReader) -> None:
    """For windows that are wide apart or uneven. Each is read from end to end."""
    channels, width = unit.variant.channels, unit.sizes.axes[2]
    scan = _scan_cells if 2 * channels <= unit.lanes else _scan_channels
    with unit.code.loop(*unit.columns) as column:
        unit.code.return_if_stopped()
        if unit.variant.windows_differ:
            first, end = unit.cells_under(width, column)
            cells = (end - first).max(0)
        else:
            first, cells = column * width.stride, width.kernel
        scan(unit, read, (first - unit.left) * channels, cells * channels, (column - unit.columns[0]) * channels)
    _write_results(unit, row)
