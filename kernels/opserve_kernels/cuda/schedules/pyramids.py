"""Pooling large windows one axis at a time, as `pyramid.cuh` describes."""

import math
from collections.abc import Mapping, Sequence

from opserve_core.dtypes import Dtype
from opserve_core.problem import Problem
from opserve_core.windows import Axis, kept_axis

from ..launches import ABSENT, Grid, Launch, Operand
from .schedule import Schedule

FAN = 8
MOST_SCANNED_TAPS = 64  # a thread scans a window of up to this many alone


def _real_taps(axis: Axis) -> int:
    return min(axis.most_taps, math.ceil(axis.size / axis.dilation))


def needs_pyramids(axes: Sequence[Axis]) -> bool:
    return math.prod(map(_real_taps, axes)) > MOST_SCANNED_TAPS


def _level_lengths(axis: Axis) -> list[int]:
    """Of the levels above the cells, up to one of which a window holds only a few runs."""
    lengths, runs, taps = [], math.ceil(axis.size / axis.dilation), _real_taps(axis)
    while taps > 2 * FAN:
        runs, taps = runs // FAN, taps // FAN
        lengths.append(runs * axis.dilation)
    return lengths


def _with_length(shape: Sequence[int], place: int, length: int) -> tuple[int, ...]:
    return *shape[:place], length, *shape[place + 1 :]


def add_pyramids(
    schedule: Schedule,
    files: Sequence[str],
    macros: Mapping[str, int | str],
    state_dtype: Dtype,
    pooling: Problem,
    operands: Sequence[Operand],
) -> None:
    """The operands are the input, the output and the indices."""
    input, _, indices = operands
    channels_last, no_runs = input.is_channels_last, [ABSENT, ABSENT]

    def add_runs(shape: Sequence[int]) -> list[Operand]:
        positions = ABSENT if indices is ABSENT else schedule.add_scratch(shape, "int64", channels_last)
        return [schedule.add_scratch(shape, state_dtype, channels_last), positions]

    def add_launch(file: str, shape: Sequence[int], runs: Sequence[Operand], place: int, levels: int) -> None:
        attributes = (*pooling.divisor, place, levels)
        schedule.steps.append(
            Launch(
                [*files, "pyramid.cuh", file],
                {**macros, "PYRAMID": 1},
                [*operands, *runs],
                Grid(shape, channels_last),
                axes=pooling.axes,
                attributes=attributes,
            )
        )

    # Width first and depth last, which keeps the order of ties.
    passes = [(place, axis) for place, axis in enumerate(pooling.axes, start=2) if axis != kept_axis(axis.size)][::-1]
    shape, earlier, taps = input.spec.shape, no_runs, 0
    for number, (place, axis) in enumerate(passes, start=1):
        lengths = _level_lengths(axis)
        pyramid = add_runs(_with_length(shape, place, sum(lengths))) if lengths else no_runs
        for level, length in enumerate(lengths, start=1):
            add_launch(
                "pyramid_level.cu", _with_length(shape, place, length), earlier + pyramid + no_runs, place, level
            )
        taps += math.prod(shape) * bool(lengths)
        shape = _with_length(shape, place, axis.out)
        results = add_runs(shape) if number < len(passes) else no_runs
        add_launch("pyramid_windows.cu", shape, earlier + pyramid + results, place, len(lengths))
        taps += math.prod(shape) * min(_real_taps(axis), FAN * (len(lengths) + 2))
        earlier = results
    schedule.taps = taps
