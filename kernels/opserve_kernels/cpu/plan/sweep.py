"""Planning a pooling as one sweep, or a volume's as two."""

import math
from collections.abc import Mapping, Sequence

from opserve_core.problem import Problem
from opserve_core.tensors import Array, dense_volume, is_channels_last
from opserve_core.windows import kept_axis
from opserve_kernels.runtime.buffers import BufferPool
from opserve_kernels.runtime.threads import get_num_threads

from ..emit.sweep.variants import Statistic
from ..jit.compiler import BoundKernel
from ..jit.packing import address_of
from .passes import Passes
from .sweep_pass import MOST_REREADS, SweepPass, is_one_cell, wide_state_bytes


def plan_sweep(statistic: Statistic, problem: Problem) -> Passes:
    source, *outputs = map(problem.volume, (*problem.inputs, *problem.outputs))
    depth, height, width = axes = [axis.simplified() for axis in problem.axes]
    has_indices, between = "indices" in problem.outputs, None
    if is_one_cell(depth) or depth.overlap * max(1, height.overlap) <= MOST_REREADS:
        sweeps = [SweepPass(statistic, problem, axes, [source, *outputs])]
    else:
        # Slices first and depth second, which keeps the order of ties.
        has_states = statistic is Statistic.MEAN or has_indices
        state_bytes = wide_state_bytes(statistic, problem, math.prod(source.shape[2:]))
        shape = (*source.shape[:3], height.out, width.out)
        between = dense_volume(shape, f"V{state_bytes}" if has_states else source.dtype, is_channels_last(source))
        in_slices = [kept_axis(depth.size), height, width]
        in_depth = [depth, kept_axis(height.out), kept_axis(width.out)]
        sweeps = [
            SweepPass(statistic, problem, in_slices, [source, between], writes_states=has_states),
            SweepPass(statistic, problem, in_depth, [between, *outputs], reads_states=has_states),
        ]

    def run(kernels: Sequence[BoundKernel], tensors: Mapping[str, Array], buffers: BufferPool) -> None:
        source, indices = address_of(tensors["input"]), address_of(tensors["indices"]) if has_indices else 0
        if between:
            held = buffers.empty(between)
            sweeps[0].run(kernels[0], source, address_of(held), 0, buffers)
            source = address_of(held)
        sweeps[-1].run(kernels[-1], source, address_of(tensors["output"]), indices, buffers)

    scratch_bytes = max(sweep.scratch.nbytes * min(sweep.units, get_num_threads()) for sweep in sweeps)
    scratch_bytes += between.nbytes if between else 0
    return Passes([sweep.variant for sweep in sweeps], run, scratch_bytes, sum(sweep.taps for sweep in sweeps))
