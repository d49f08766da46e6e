"""This algorithm takes any footprint, for a statistic that merges.

A footprint's row is a few runs of taps, and a run is a few reads:

    level 0    each cell
    level 1    each cell merged with the next, level 2 with the next three, and so on

    for each window: merge what a table lists, of any level and row

The footprint is only that table, so one kernel serves every shape.
"""

import math
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from opserve_core.operators.problem import Problem

from ...jit.code import I32, Code, Operand, Value, Variable, Variables
from ...statistics import statistic_of
from ...statistics.base import MOST_SHORT_CHAIN, MOST_SHORT_POSITIONS, State, Statistic
from ...windows import Windows, cells_at, window_start
from ..schedule import Blueprint, Schedule
from ..states import States, lanes_for
from .layout import Layout, can_stage
from .results import Lanes, Results
from .shapes import Runs, lengths_of, runs_of
from .stage import FAR, Cells, Stage, each_entry, each_unit
from .variants import StageVariant, Table

BUDGET_BYTES = 512 << 10  # This covers all levels, which are to stay in the second-level cache.
MOST_BOX_TAPS = 4096  # A larger box is for a sweep.


class RunsVariant(NamedTuple):
    stage: StageVariant
    statistic: Statistic
    lanes: Lanes
    vectors: int  # This many vectors are merged at once.


@dataclass(frozen=True, kw_only=True)
class _FootprintWindows(Windows):
    runs: Table  # It lists each run's slice, row, first column and end.
    taps: Value

    def sizes(self, counts_padding: Operand) -> tuple[Value, Value]:
        code, count = self.taps.code, Variable(self.taps.resized(I32).spread(self.outputs[2].lanes))
        # These are the first tap that lies on a cell along each axis, and the end of those taps.
        starts = list(map(window_start, self.axes, self.outputs))
        lows = [0 - axis.before * counts_padding - start for axis, start in zip(self.axes, starts, strict=True)]
        highs = [axis.size + axis.after * counts_padding - start for axis, start in zip(self.axes, starts, strict=True)]
        cuts = [
            ((low > 0) | (high < axis.kernel)).any() for low, high, axis in zip(lows, highs, self.axes, strict=True)
        ]
        with code.when(cuts[0] | cuts[1] | cuts[2], likely=False):
            count.value *= 0
            with (
                each_entry(self.runs, 4) as (z, y, first, end),
                code.when((z >= lows[0]) & (z < highs[0]) & (y >= lows[1]) & (y < highs[1])),
            ):
                count.value += (highs[2].min(end) - lows[2].max(first)).max(0)
        return code.integer(1), count.value if self.counted is not None else count.value.max(1)


def _pool(variant: RunsVariant, statistic: Statistic, stage: Stage) -> Value:
    """Pool one unit, and return whether the statistic's shortcut may have failed."""
    code, sizes, lanes, channels = stage.code, stage.sizes, variant.lanes, variant.stage.channels
    reads, runs, levels = sizes.tables[:3]
    results, watch = Results(stage, lanes), statistic.start_watch(code, lanes.width)
    states = States(statistic, stage.claim(0), sizes.staged[0] * (levels.length // 2 + 1))

    def put(cells: Cells) -> None:
        z, y, start = cells.place
        # An element of the padding has a negative offset.
        columns = cells_at(
            code.integer(-FAR), start + FAR * channels, channels, cells.values.lanes, statistic.long_positions
        )
        positions = columns * sizes.positions[2] + (z * sizes.positions[0] + y * sizes.positions[1])
        watch.see_cells([cells.counted.select(cells.values, statistic.padding).spread(lanes.width)])
        states.store(cells.offset, statistic.only(cells.counted, statistic.lift(cells.values, positions)))

    def build_levels(row: Value) -> None:
        with each_entry(levels, 2) as (below, distance):
            first = row + below
            with code.loop(first, first + stage.lengths[2] * channels - distance, lanes.width) as at:
                merged = statistic.merge(states.load(at, lanes.width), states.load(at + distance, lanes.width))
                states.store(at + sizes.staged[0], merged)

    def finish(place: list[Value], state: State) -> None:
        z, y, offset = place
        stage.prefetch(z, y, offset, rows_ahead=sizes.axes[1].extent + 1)
        watch.see_result(
            state, code.first_lanes((stage.outputs[2] * channels - offset).min(lanes.elements), lanes.width)
        )
        outputs = [
            stage.first[0] + z,
            stage.first[1] + y,
            cells_at(stage.first[2], offset, channels, lanes.width, False),
        ]
        windows = _FootprintWindows(sizes.axes, outputs, False, sizes.parameters, runs=runs, taps=sizes.taps)
        results.keep(place, *statistic.finish(state, windows))

    def after_row(*staged: Value) -> None:
        """Merge the windows that end in this row at once, so that reading and writing overlap."""
        build_levels(stage.staged_row(*staged))
        with stage.windows_ending_in(*staged) as (z, y), results.along_a_row(variant.vectors) as offsets:
            code.return_if_stopped()
            corners = [stage.windows_row(z, y) + offset * (lanes.stride or sizes.axes[2].stride) for offset in offsets]
            totals = [Variables(statistic.empty(code, lanes.spanned)) for _ in offsets]
            with each_entry(reads) as (read,):
                for total, corner in zip(totals, corners, strict=True):
                    total.values = statistic.merge(total.values, states.load(corner + read, lanes.spanned))
            for total, offset in zip(totals, offsets, strict=True):
                finish([z, y, offset], list(map(lanes.picked, total.values)))

    stage.fill(lanes.width, put, after_row)
    results.write_the_rest()
    return watch.has_doubts()


def write_runs_kernel(variant: RunsVariant, code: Code, numbers: Value, *arguments: Value) -> None:
    with each_unit(variant.stage, code, numbers, arguments) as stage:
        has_doubts = _pool(variant, variant.statistic, stage)
        if variant.statistic.takes_a_shortcut:
            with code.when(has_doubts, likely=False):
                _pool(variant, variant.statistic.careful, stage)


def _reads_of(runs: Runs, top_level: int, may_repeat: bool) -> NDArray[np.int64]:
    """Return the reads that cover the runs: each one's level, and the tap at which it starts."""
    reads, runs = [], runs.copy()
    for level in range(top_level, -1, -1):
        lengths, size = lengths_of(runs), 1 << level
        counts = np.where(lengths < size, 0, -(-lengths // size) if may_repeat else lengths // size)
        z, y, first, end = runs.repeat(counts, 0).T
        steps = np.arange(counts.sum()) - (counts.cumsum() - counts).repeat(counts)
        reads.append(np.column_stack([np.full_like(z, level), z, y, np.minimum(first + steps * size, end - size)]))
        runs[:, 2] += counts * size
    return np.concatenate(reads)


def _top_level(runs: Runs, may_repeat: bool) -> tuple[int, int]:
    """Return the highest level that is worth building, which costs about four reads, and how many reads that leaves."""
    # The lowest are passed over, as they would list too many.
    tried = range(int(lengths_of(runs).max()).bit_length())[-3:]
    return min(
        ((level, len(_reads_of(runs, level, may_repeat))) for level in tried), key=lambda way: 4 * way[0] + way[1]
    )


def _instructions(layout: Layout, statistic: Statistic, lanes: Lanes, top_level: int, reads: int) -> float:
    merge = statistic.merge_instructions(lanes.width) + 2 * statistic.registers(lanes.width)
    for_a_vector = (reads + 2) * merge * max(1, lanes.stride) + statistic.finish_instructions(lanes.width)
    return layout.staged_elements / lanes.width * top_level * 2 * merge + layout.outputs / lanes.elements * for_a_vector


def runs(problem: Problem, specialise: bool) -> Schedule | None:
    statistic = statistic_of(problem)
    if not (specialise and isinstance(statistic, Statistic) and can_stage(problem)):
        return None
    if problem.footprint is None and not (problem.padding_mode and problem.taps_per_window <= MOST_BOX_TAPS):
        return None
    if problem.padding_mode and statistic.with_indices:  # The indices would count the padding.
        return None
    layout = Layout(problem, statistic.dtype, joins_channels=True)
    may_repeat, channels, width = statistic.may_repeat, layout.channels, layout.axes[2]
    top_level, reads = _top_level(runs_of(layout.axes, layout.footprint), may_repeat)
    positions = math.prod(axis.before + axis.size + axis.overhang for axis in problem.axes)
    long_chains = not statistic.picks_a_cell and top_level + reads > MOST_SHORT_CHAIN
    statistic = replace(statistic, long_positions=positions >= MOST_SHORT_POSITIONS, long_chains=long_chains)
    lanes = layout.lanes(lanes_for(statistic))
    vectors = max(1, 4 // statistic.registers(lanes.spanned)) if width.out * channels > 2 * lanes.width else 1
    budget = BUDGET_BYTES // statistic.state_bytes // (top_level + 2)
    layout.cut(
        budget, lanes.width, row_overhead=8 * lanes.width, columns_at_once=max(1, vectors * lanes.elements // channels)
    )
    staged = layout.sizes.staged[0]

    def make_tables() -> list[NDArray[np.int64]]:
        """Return the offsets to read, the runs, and for each level above 0, where the one below is and how far it
        reaches.
        """
        found = runs_of(layout.axes, layout.footprint)
        listed = _reads_of(found, top_level, may_repeat)
        levels = [(level * staged, (1 << level) * width.dilation * channels) for level in range(top_level)]
        return [listed[:, 0] * staged + layout.offsets(listed[:, 1:]), found, np.array(levels)]

    blueprint = Blueprint(write_runs_kernel, RunsVariant(layout.variant, statistic, lanes, vectors))
    scratch_bytes = staged * (top_level + 1) * statistic.careful.state_bytes
    instructions = _instructions(layout, statistic, lanes, top_level, reads)
    return layout.schedule(blueprint, lanes.width, scratch_bytes, instructions, make_tables)
