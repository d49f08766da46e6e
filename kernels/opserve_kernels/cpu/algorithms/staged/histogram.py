"""Histograms find one rank in large boxes of bytes, in a time that does not grow with a 2d window.

Each column under the unit has a histogram of the cells that a window holds there (Perreault and Hebert's method):

    for each row of windows:
        move every column's histogram down
        for each window: add the columns that enter it, take away those that leave, and find the rank

A histogram is 16 coarse bins by a byte's high half, and for each of those 16 fine ones. Each bin counts the cells up to
and in it, so that finding a rank is one comparison. A window's fine bins are updated only when it needs them.
"""

from typing import Any, NamedTuple

from llvmlite import ir

from opserve_core.arrays.dtypes import bits_dtype
from opserve_core.operators.problem import Problem

from ...jit.code import I8, Code, Operand, Value, Variable
from ...statistics import statistic_of
from ...statistics.ranked import Ranked
from ..schedule import Blueprint, Schedule
from .keys import Keys
from .layout import Layout, can_stage
from .parameter import read_parameter, set_parameter
from .results import ONE_LANE, Results
from .stage import Stage, each_unit
from .variants import StageVariant

BINS = 16
LANES = 32
BUDGET = 96 << 10  # A unit stages about so many cells.
MOST_COLUMNS_BYTES = 128 << 20  # Each column takes up to a kilobyte, which is too much for a very wide window.
COARSE = BINS  # The coarse histogram comes after the fine ones.


class HistogramVariant(NamedTuple):
    stage: StageVariant
    statistic: Ranked
    count_bytes: int
    has_gaps: bool


class _Histograms(NamedTuple):
    """This is an array of histograms, each of which is one vector."""

    address: Value
    count_bytes: int

    @property
    def scalar(self) -> Any:
        return ir.IntType(8 * self.count_bytes)

    def at(self, place: Operand) -> Value:
        return self.address.code.load(self.address + place * (BINS * self.count_bytes), self.scalar, BINS)

    def put(self, place: Operand, bins: Value) -> None:
        self.address.code.store(self.address + place * (BINS * self.count_bytes), bins)


class _Pooler:
    def __init__(self, variant: HistogramVariant, stage: Stage, parameter: Value | None) -> None:
        self.code, self.variant, self.stage, self.parameter = stage.code, variant, stage, parameter
        self.keys, self.pitch = Keys(stage, variant.statistic, LANES, variant.has_gaps), stage.sizes.staged[2] + 1
        self.results = Results(stage, ONE_LANE)
        self.nbytes = (BINS + 1) * self.pitch * BINS * variant.count_bytes
        self.columns = _Histograms(stage.claim(self.nbytes), variant.count_bytes)
        # `singles` has the histogram of one cell for each bin, and then an empty histogram.
        self.singles, self.fine = (
            _Histograms(self.code.stack((BINS + 1) * BINS * variant.count_bytes), variant.count_bytes) for _ in range(2)
        )
        for at in range(BINS + 1):
            self.singles.put(at, self.code.vector(self.columns.scalar, [int(lane >= at) for lane in range(BINS)]))
        # These say where the window was when each of its fine histograms was last updated.
        self.fine_columns = self.code.stack(8 * BINS)

    def change_columns(self, z: Value, y: Value, by: int) -> None:
        """Add a staged row of each of the window's slices, or take it away."""
        code, stage = self.code, self.stage
        with code.loop(0, stage.sizes.axes[0].kernel) as behind, code.loop(0, stage.lengths[2]) as x:
            offset = stage.staged_row(z * stage.sizes.axes[0].stride + behind, y) + x
            value = (self.keys.at(offset) ^ -128).as_count()
            for group, bin in ((COARSE, value >> 4), (value >> 4, value & 15)):
                single = self.singles.at(
                    (self.keys.count_at(offset) > 0).select(bin, BINS) if self.variant.has_gaps else bin
                )
                old = self.columns.at(place := self.pitch * group + x)
                self.columns.put(place, old + single if by > 0 else old - single)

    def moved(self, bins: Value, group: Operand, old_left: Value, left: Value) -> Value:
        """Return a window's histogram, from the one that it had further left."""
        code, kernel, row, total = self.code, self.stage.sizes.axes[2].kernel, self.pitch * group, Variable(bins)
        with code.either(2 * (left - old_left) <= kernel, likely=True) as (near, far):
            with near, code.loop(row + old_left, row + left) as column:
                total.value += self.columns.at(column + kernel) - self.columns.at(column)
            with far:
                total.value *= 0
                with code.loop(row + left, row + left + kernel) as column:
                    total.value += self.columns.at(column)
        return total.value

    def pool_row(self, z: Value, y: Value) -> None:
        code, stage, statistic, width = self.code, self.stage, self.variant.statistic, self.stage.sizes.axes[2]
        nowhere = 0 - width.kernel
        with code.loop(0, BINS) as group:
            code.store(self.fine_columns + 8 * group, nowhere)
        coarse, old_left = Variable(self.singles.at(BINS)), Variable(nowhere)
        spilled = code.stack(2 * BINS * self.variant.count_bytes)
        code.store(spilled, coarse.value)
        with code.loop(0, stage.outputs[2]) as x:
            left = x * width.stride
            coarse.value, old_left.value = self.moved(coarse.value, COARSE, old_left.value, left), left
            code.store(after_zeros := spilled + BINS * self.variant.count_bytes, coarse.value)

            def cells_before(group: Operand) -> Value:
                return code.load(after_zeros + (group - 1) * self.variant.count_bytes, self.columns.scalar).as_count()

            def bin_of(rank: Value, bins: Value) -> Value:
                return (~rank.resized(bins.scalar).within(bins)).bits().ones().as_count().min(BINS - 1)

            count = cells_before(BINS) if self.variant.has_gaps else stage.sizes.taps
            rank = statistic.rank_among(count.max(1), self.parameter)
            group = bin_of(rank, coarse.value)
            fine = self.moved(self.fine.at(group), group, code.load(self.fine_columns + 8 * group), left)
            self.fine.put(group, fine)
            code.store(self.fine_columns + 8 * group, left)
            key = (group << 4 | bin_of(rank - cells_before(group), fine)).resized(I8) ^ -128
            self.results.keep([z, y, x], statistic.finish(key, count >= stage.sizes.parameters.min_count))

    def pool(self) -> None:
        code, stage, height = self.code, self.stage, self.stage.sizes.axes[1]
        with code.loop(0, stage.outputs[0]) as z:
            code.clear(self.columns.address, self.nbytes)
            top, bottom = Variable(code.integer(0)), Variable(code.integer(0))
            with code.loop(0, stage.outputs[1]) as y:
                first = y * height.stride
                for start, end, by in (
                    (top.value, first.min(bottom.value), -1),
                    (first.max(bottom.value), first + height.kernel, 1),
                ):
                    with code.loop(start, end) as row:
                        code.return_if_stopped()
                        self.change_columns(z, row, by)
                top.value, bottom.value = first, first + height.kernel
                self.pool_row(z, y)


def write_histogram_kernel(variant: HistogramVariant, code: Code, numbers: Value, *arguments: Value) -> None:
    parameter = read_parameter(variant.statistic, numbers)
    with each_unit(variant.stage, code, numbers, arguments) as stage:
        _Pooler(variant, stage, parameter).pool()


def histogram(problem: Problem, specialise: bool) -> Schedule | None:
    statistic = statistic_of(problem)
    if not (specialise and isinstance(statistic, Ranked) and statistic.is_one_rank and statistic.dtype.itemsize == 1):
        return None
    if problem.footprint is not None or any(axis.dilation > 1 for axis in problem.axes) or not can_stage(problem):
        return None
    layout = Layout(problem, bits_dtype(statistic.dtype), joins_channels=False)
    layout.cut(BUDGET, LANES, row_overhead=0)
    (depth, _, width), sizes = layout.axes, layout.sizes
    count_bytes, outputs = 2 if problem.taps_per_window < 2**16 else 4, problem.outputs["output"].size
    columns_bytes = (BINS + 1) * (sizes.staged[2] + 1) * BINS * count_bytes
    if columns_bytes > MOST_COLUMNS_BYTES:
        return None
    set_parameter(layout, statistic.parameter_of(problem))
    changes = layout.units * sizes.unit[0] * depth.kernel * 2 * sizes.staged[1]
    instructions = count_bytes / 2 * (12 * changes + outputs * (40 + 8 * min(width.stride, width.kernel)))
    instructions += layout.units * sizes.unit[0] * (columns_bytes / 16 + sizes.unit[1] * 8 * width.kernel)
    blueprint = Blueprint(
        write_histogram_kernel, HistogramVariant(layout.variant, statistic, count_bytes, layout.has_gaps)
    )
    return layout.schedule(blueprint, LANES, 2 * sizes.staged[0] + columns_bytes, instructions)
