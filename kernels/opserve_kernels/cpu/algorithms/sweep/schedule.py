"""This module schedules a pooling as one sweep, or a volume's as two."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np

from opserve_core.arrays.specs import Array, TensorSpec, dense_volume, is_channels_last
from opserve_core.geometry.windows import kept_axis
from opserve_core.operators.problem import Problem
from opserve_kernels.runtime.buffers import BufferPool
from opserve_kernels.runtime.threads import get_num_threads

from ...jit.compiler import BoundKernel
from ...jit.packing import address_of
from ...statistics import statistic_over_boxes
from ...statistics.base import MOST_SHORT_POSITIONS, Statistic
from ..schedule import Schedule
from .sweep_pass import SweepPass, is_one_cell

ORDINARY_SCRATCH_BYTES = 64 << 20  # A sweep holds whole rows of a window.


def _sweepable(problem: Problem, specialise: bool) -> Statistic | None:
    statistic = statistic_over_boxes(problem)
    # A sweep holds the cells between the taps too.
    if not (specialise and statistic) or any(
        axis.dilation > 1 and axis.extent > 4 * axis.size for axis in problem.axes
    ):
        return None
    return replace(statistic, long_positions=math.prod(axis.size for axis in problem.axes) >= MOST_SHORT_POSITIONS)


def _schedule(problem: Problem, passes: Sequence[SweepPass], between: TensorSpec | None = None) -> Schedule | None:
    saves_work = problem.taps >= 8 * problem.inputs["input"].size
    if max(each.scratch_bytes for each in passes) > ORDINARY_SCRATCH_BYTES and not saves_work:
        return None
    has_indices = "indices" in problem.outputs

    def run(kernels: Sequence[BoundKernel], tensors: Mapping[str, Array], buffers: BufferPool) -> None:
        source, indices = address_of(tensors["input"]), address_of(tensors["indices"]) if has_indices else 0
        if between:
            held = buffers.empty(between)
            passes[0].run(kernels[0], source, address_of(held), 0, buffers)
            source = address_of(held)
        passes[-1].run(kernels[-1], source, address_of(tensors["output"]), indices, buffers)

    scratch_bytes = max(each.scratch_bytes * min(each.units, get_num_threads()) for each in passes)
    scratch_bytes += between.nbytes if between else 0
    return Schedule([each.blueprint for each in passes], run, sum(each.cost for each in passes), scratch_bytes)


def sweep(problem: Problem, specialise: bool) -> Schedule | None:
    if not (statistic := _sweepable(problem, specialise)):
        return None
    tensors = list(map(problem.volume, (*problem.inputs, *problem.outputs)))
    return _schedule(problem, [SweepPass(statistic, problem, [axis.simplified() for axis in problem.axes], tensors)])


def two_sweeps(problem: Problem, specialise: bool) -> Schedule | None:
    """Sweep the slices first and the depth second, which keeps the order of ties."""
    depth, height, width = (axis.simplified() for axis in problem.axes)
    if is_one_cell(depth) or not (statistic := _sweepable(problem, specialise)):
        return None
    source, *outputs = map(problem.volume, (*problem.inputs, *problem.outputs))
    dtype = source.dtype
    if not statistic.picks_a_cell or len(statistic.parts) > 1:  # A result then holds less than its state does.
        statistic = replace(statistic.careful, long_chains=True)
        dtype = np.dtype([("", part) for part in statistic.parts])
    between = dense_volume((*source.shape[:3], height.out, width.out), dtype, is_channels_last(source))
    in_slices = SweepPass(statistic, problem, [kept_axis(depth.size), height, width], [source, between])
    in_depth = SweepPass(statistic, problem, [depth, kept_axis(height.out), kept_axis(width.out)], [between, *outputs])
    return _schedule(problem, [in_slices, in_depth], between)
