"""This module schedules what every algorithm shares of a pooling, and of an average's gradient."""

import math
from collections.abc import Sequence

from opserve_core.geometry.windows import Axis, unpadded
from opserve_core.operators.problem import Family, Problem
from opserve_core.statistics.deviation import Deviation
from opserve_core.statistics.mean import Divisor
from opserve_kernels.lowering.average_gradient import gradient_as_pooling

from ..launches import ABSENT, Grid, Launch, each_cell, type_macros
from ..schedule import LaunchSchedule
from ..variants import has_statistic

MOST_SCANNED_TAPS = 64  # A thread scans a window of up to this many taps well alone.


def real_taps(axes: Sequence[Axis]) -> int:
    return math.prod(min(axis.most_taps, math.ceil(axis.size / axis.dilation)) for axis in axes)


def pools(problem: Problem) -> bool:
    return problem.statistic is not None and has_statistic(problem.statistic.name)


def merges_boxes(problem: Problem) -> bool:
    """Return whether it is a pooling whose windows can be merged one axis at a time."""
    return pools(problem) and problem.is_separable and problem.footprint is None


def axes_over_cells(problem: Problem, axes: Sequence[Axis]) -> Sequence[Axis]:
    """Return the axes with any padding that holds cells as a part of the input."""
    return unpadded(axes) if problem.padding_mode else axes


def _divisor_of(problem: Problem) -> Divisor:
    """Return what `finish` is given. A deviation counts its own cells, and is told the fewest that give a result."""
    return Divisor(problem.statistic.ddof + 1) if isinstance(problem.statistic, Deviation) else problem.divisor


def start_pooling(schedule: LaunchSchedule) -> Launch:
    """Add the steps that come before the pooling. Gives the general kernel's launch, which other algorithms adapt."""
    problem = pooling = schedule.problem
    input, output, indices = map(schedule.operand, ("input", "output", "indices"))
    if problem.family is Family.AVERAGE_GRADIENT:
        gradient, output = map(schedule.operand, ("grad_output", "grad_input"))
        lowered = gradient_as_pooling(problem)
        pooling, input = lowered.pooling, gradient
        if lowered.reads_shares:
            input = schedule.add_scratch(input.spec.shape, pooling.inputs["input"].dtype, input.is_channels_last)
            macros, threads = type_macros(gradient.spec.dtype, result=input.spec.dtype), each_cell(input)
            share = Launch("share.cu", macros, [gradient, input], threads, problem.axes, divisor=problem.divisor)
            schedule.add_step(share)
    assert pooling.statistic
    macros = type_macros(input.spec.dtype, indices.spec.dtype, output.spec.dtype)
    macros |= {"PICKS_A_CELL": int(pooling.statistic.has_indices), "FEW_CELLS": 0}
    footprint = ABSENT if problem.footprint is None else schedule.add_table(problem.footprint)
    macros |= {"PADDING_MODE": problem.padding_mode.name, "FOOTPRINT": int(footprint is not ABSENT)}
    macros |= {"MISSING": int(problem.missing is not None), "CONVERTS": int(problem.converts_to is not None)}
    return Launch(
        "general.cu" if pooling.is_separable else "selection.cu",
        macros,
        [input, output, indices, footprint],
        Grid(output.spec.shape, input.is_channels_last),
        pooling.axes,
        statistic=pooling.statistic.name,
        divisor=_divisor_of(pooling),
        missing=problem.missing,
    )
