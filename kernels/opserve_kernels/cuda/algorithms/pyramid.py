"""This algorithm pools large windows one axis at a time, as `kernels/pyramid.cu` draws it."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

from opserve_core.geometry.windows import Axis, kept_axis
from opserve_core.operators.problem import Problem
from opserve_core.statistics.deviation import Deviation

from ..launches import ABSENT, Grid, Operand
from ..operators.pooling import MOST_SCANNED_TAPS, axes_over_cells, merges_boxes, real_taps, start_pooling
from ..schedule import LaunchSchedule

FAN = 8
DEVIATION_BYTES = 32  # This is the size of its state.
NO_SUMMARIES = (ABSENT, ABSENT, ABSENT)


class Stretches(NamedTuple):
    """Stretches are what one launch merges: the runs of a new level, or the windows."""

    axis: int
    levels: int  # This many are already built.
    run_cells: int = 0  # This is 0 for the windows.
    results_start: int = 0


def _level_lengths(axis: Axis) -> list[int]:
    """Return the lengths of the levels above the cells, up to one of which a window holds only a few runs."""
    lengths, runs, taps = [], math.ceil(axis.size / axis.dilation), real_taps([axis])
    while taps > 2 * FAN:
        runs, taps = runs // FAN, taps // FAN
        lengths.append(runs * axis.dilation)
    return lengths


def _with_length(shape: Sequence[int], place: int, length: int) -> tuple[int, ...]:
    return *shape[:place], length, *shape[place + 1 :]


def pyramid(problem: Problem, alignments: Mapping[str, int]) -> LaunchSchedule | None:
    schedule = LaunchSchedule(problem, alignments)
    if not merges_boxes(problem):
        return None
    pooling = start_pooling(schedule)
    if real_taps(axes := axes_over_cells(problem, pooling.axes)) <= MOST_SCANNED_TAPS:
        return None
    input, _, indices, _ = pooling.operands
    channels_last, cell_bytes = input.is_channels_last, input.spec.dtype.itemsize
    stored_bytes = cell_bytes if pooling.macros["PICKS_A_CELL"] else max(8, 2 * cell_bytes)
    if isinstance(problem.statistic, Deviation):
        stored_bytes = DEVIATION_BYTES
    merging = replace(pooling, file="pyramid.cu", macros={**pooling.macros, "STORED_BYTES": stored_bytes})

    def add_summaries(shape: Sequence[int]) -> tuple[Operand, Operand, Operand]:
        positions = ABSENT if indices is ABSENT else schedule.add_scratch(shape, "int64", channels_last)
        counts = schedule.add_scratch(shape, "int64", channels_last) if problem.missing else ABSENT
        return schedule.add_scratch(shape, f"V{stored_bytes}", channels_last), positions, counts

    def add_merge(shape: Sequence[int], summaries: Sequence[Operand], stretches: Stretches) -> None:
        operands, threads = [*pooling.operands, *summaries], Grid(shape, channels_last)
        schedule.add_step(replace(merging, operands=operands, threads=threads, own_fields=stretches))

    # The width goes first and the depth last, which keeps the order of ties.
    passes = [(place, axis) for place, axis in enumerate(axes, start=2) if axis != kept_axis(axis.size)][::-1]
    shape = (*input.spec.shape[:2], *(axis.size for axis in axes))
    earlier, schedule.cost = NO_SUMMARIES, 0
    for number, (place, axis) in enumerate(passes, start=1):
        lengths = _level_lengths(axis)
        levels = add_summaries(_with_length(shape, place, sum(lengths))) if lengths else NO_SUMMARIES
        for built, length in enumerate(lengths):
            runs = Stretches(place, built, FAN ** (built + 1), sum(lengths[:built]))
            add_merge(_with_length(shape, place, length), earlier + levels + levels, runs)
        schedule.cost += math.prod(shape) * bool(lengths)
        shape = _with_length(shape, place, axis.out)
        results = add_summaries(shape) if number < len(passes) else NO_SUMMARIES
        add_merge(shape, earlier + levels + results, Stretches(place, len(lengths)))
        schedule.cost += math.prod(shape) * min(real_taps([axis]), FAN * (len(lengths) + 2))
        earlier = results
    return schedule
