"""Small windows, for a statistic that sorts. The window is compiled in, as a sorting network.

for each vector of windows, a few rows at a time:
    if all of their cells count: sort them together, sharing what they share
    else: sort each alone, with the cells that do not count last
"""

import functools
import math
import operator
from typing import NamedTuple

import numpy as np

from opserve_core.dtypes import bits_dtype
from opserve_core.problem import Problem

from ...jit.code import Code, Value
from ...jit.machine import machine
from ...statistics import statistic_of
from ...statistics.ranked import Ranked, Sorted
from ..schedule import Blueprint, Schedule
from .keys import Keys
from .layout import Layout, can_stage
from .sorting import Sorter, Tap
from .stage import Lanes, Stage, each_unit
from .variants import StageVariant

MOST_TAPS = 127  # a count must fit in a byte, and a larger network takes too long to compile
MOST_TAPS_AT_ONCE = 330  # of the windows that are sorted together
BUDGET_BYTES = 24 << 10


class NetworkVariant(NamedTuple):
    stage: StageVariant
    statistic: Ranked
    lanes: Lanes
    taps: tuple[Tap, ...]  # their columns count elements
    rows: int  # of windows, sorted together
    row_stride: int
    has_gaps: bool


def _is_whole(stage: Stage, first: list[Value], end: list[Value]) -> Value:
    """Whether these of the unit's windows lie on nothing but cells."""
    is_whole = stage.sizes.taps >= stage.sizes.parameters.min_count
    for axis, corner, count, start, stop in zip(stage.sizes.axes, stage.corner, stage.outputs, first, end, strict=True):
        low, high = stage.cells_between(axis)
        is_whole &= (corner + start * axis.stride >= low) & (
            corner + (stop.min(count) - 1) * axis.stride + axis.extent <= high
        )
    result: Value = is_whole
    return result


def _pool(variant: NetworkVariant, stage: Stage, keys: Keys, z: Value, y: Value, first: Value) -> None:
    code, statistic, lanes, taps = stage.code, variant.statistic, variant.lanes, variant.taps
    column = first * (lanes.stride or stage.sizes.axes[2].stride)

    def sort(top: Value, rows: int, count: Value | None) -> None:
        row_at = functools.cache(
            lambda z_tap, y_tap: stage.windows_row(z, top) + column + stage.staged_row(z_tap, y_tap)
        )
        sorter = Sorter(lambda tap: lanes.picked(keys.at(row_at(*tap[:2]) + tap[2], lanes.spanned)))
        windows = [
            frozenset((tap[0], tap[1] + row * variant.row_stride, tap[2]) for tap in taps) for row in range(rows)
        ]
        least = (stage.sizes.parameters.min_count - 1).min(MOST_TAPS)
        for row, (ranked, lowest) in enumerate(sorter.ranks(windows, statistic.wanted_ranks(len(taps), count is None))):
            result = statistic.finish(
                statistic.pick(Sorted(ranked, lowest, count)), None if count is None else count > least
            )
            keys.keep(stage.results_row(z, top + row) + first, result)

    if not variant.has_gaps:
        sort(y, variant.rows, None)
        return
    cells = [offset // lanes.channels for offset in (first, first + lanes.elements + lanes.channels - 1)]
    is_whole = _is_whole(stage, [z, y, cells[0]], [z + 1, y + variant.rows, cells[1]])
    with code.either(is_whole & ~keys.any_is_missing, likely=True) as (together, alone):
        with together:
            sort(y, variant.rows, None)
        with alone, code.loop(y, (y + variant.rows).min(stage.outputs[1])) as row:
            corner = stage.windows_row(z, row) + column
            counts = (keys.count_at(corner + stage.staged_row(*tap[:2]) + tap[2], lanes.spanned) for tap in taps)
            sort(row, 1, lanes.picked(functools.reduce(operator.add, counts)))


def write_network_kernel(variant: NetworkVariant, code: Code, numbers: Value, *arguments: Value) -> None:
    with each_unit(variant.stage, code, numbers, arguments) as stage:
        keys = Keys(stage, variant.statistic, variant.lanes.width, variant.has_gaps)
        with code.loop(0, stage.outputs[0]) as z, code.loop(0, stage.outputs[1], variant.rows) as y:
            code.return_if_stopped()
            with code.loop(0, stage.outputs[2] * variant.stage.channels, variant.lanes.elements) as first:
                _pool(variant, stage, keys, z, y, first)
        keys.write_results()


def network(problem: Problem, specialise: bool) -> Schedule | None:
    statistic, count = statistic_of(problem), problem.taps_per_window
    if not (specialise and isinstance(statistic, Ranked) and count <= MOST_TAPS and can_stage(problem)):
        return None
    layout, size = Layout(problem, bits_dtype(statistic.dtype), joins_channels=True), statistic.dtype.itemsize
    (depth, height, width), lanes = layout.axes, layout.lanes(max(4, machine().vector_bytes // size))
    taps = np.argwhere(layout.footprint()) * [depth.dilation, height.dilation, width.dilation * layout.channels]
    shares_rows = height.stride < height.kernel and height.dilation == 1 and height.out > 1
    rows = next(rows for rows in (8, 4, 2) if rows * count <= MOST_TAPS_AT_ONCE) if shares_rows else 1
    variant = NetworkVariant(
        layout.variant,
        statistic,
        lanes,
        tuple(map(tuple, taps.tolist())),
        rows,
        height.stride * shares_rows,
        layout.has_gaps,
    )
    layout.cut(
        BUDGET_BYTES // size,
        lanes.width,
        row_overhead=8 * lanes.width,
        rows_at_once=rows,
        columns_at_once=max(1, lanes.elements // layout.channels),
    )
    alone = 0.5 * count * math.log2(count) ** 2 + count * (2 * max(1, lanes.stride) + 4 * (not statistic.is_one_rank))
    instructions = alone * (1 if problem.missing or not shares_rows else 0.4) * (1 + 2 * (size == 8))
    row_vectors = math.ceil(width.out * layout.channels / lanes.elements)
    instructions *= problem.outputs["output"].size / (width.out * layout.channels) * row_vectors
    scratch_bytes = (2 * layout.sizes.staged[0] + layout.sizes.results[0]) * size
    return layout.schedule(Blueprint(write_network_kernel, variant), lanes.width, scratch_bytes, instructions)
