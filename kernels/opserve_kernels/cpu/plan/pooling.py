"""Planning a pooling: with the window kernel, or as a sweep."""

import math
from collections.abc import Mapping, Sequence
from functools import partial

from opserve_core.problem import Problem
from opserve_core.tensors import Array, is_channels_last
from opserve_kernels.runtime.buffers import BufferPool
from opserve_kernels.runtime.threads import run_split

from ..emit.reductions.base import Reduction
from ..emit.reductions.extremes import Maximum, Minimum
from ..emit.reductions.mean import Mean
from ..emit.sweep.variants import Statistic
from ..emit.variants import WindowVariant
from ..jit.compiler import BoundKernel
from ..jit.machine import machine
from ..jit.packing import address_of
from .passes import Passes
from .sweep import plan_sweep
from .sweep_pass import constant_divisor
from .window_pass import WindowPass

_REDUCTIONS: dict[Statistic, type[Reduction]] = {
    Statistic.MAXIMUM: Maximum,
    Statistic.MINIMUM: Minimum,
    Statistic.MEAN: Mean,
}

# A tile's cost grows with the sum of its windows' overlaps along each axis. From this sum on, a sweep takes less.
LEAST_OVERLAP_TO_SWEEP = 24
LONG_ROW_CELLS = 512
ORDINARY_SCRATCH_BYTES = 64 << 20


def _suits_a_sweep(statistic: Statistic, problem: Problem, window: WindowVariant) -> bool:
    """`window` is the kernel that the problem would otherwise have."""
    source, width = problem.volume("input"), problem.axes[2]
    overlaps = [axis.overlap for axis in problem.axes if axis.most_taps > 1]
    if any(axis.dilation > 1 and axis.extent > 4 * axis.size for axis in problem.axes):
        return False
    # A tile gives a byte two bytes of its vector, and divides in floating point.
    divides_faster = constant_divisor(statistic, problem) > 0
    if window.interleaved > 1 and (source.dtype.itemsize == 1 or divides_faster):
        return True
    if window.interleaved == 1 and is_channels_last(source):
        if 2 * source.shape[1] * window.reduction.lane_bytes(window) <= machine().vector_bytes:
            return True  # so few channels would leave most lanes empty
        if not window.window and window.index_dtype:
            return math.prod(overlaps) > 4
    if not window.window:
        return True
    if window.across_channels or max(axis.dilation for axis in problem.axes) > 1:
        return sum(overlaps) >= LEAST_OVERLAP_TO_SWEEP * 2 / 3  # these tiles share fewer loads
    if sum(overlaps) >= LEAST_OVERLAP_TO_SWEEP:
        return True
    is_long_row = width.size >= LONG_ROW_CELLS
    return not window.index_dtype and (width.out == 1 or (is_long_row and (width.stride > 4 or divides_faster)))


def plan_pooling(statistic: Statistic, problem: Problem, specialise: bool) -> Passes:
    names = [*problem.inputs, *problem.outputs]
    specs = map(problem.volume, names)
    pooling = WindowPass(
        _REDUCTIONS[statistic], problem.axes, *specs, specialise=specialise, attributes=problem.divisor
    )
    if specialise and _suits_a_sweep(statistic, problem, pooling.variant):
        sweep = plan_sweep(statistic, problem)
        assert sweep.taps is not None
        # A sweep reads the cells between windows too, and holds whole rows.
        most_taps = problem.taps * (8 if sweep.scratch_bytes <= ORDINARY_SCRATCH_BYTES else 1 / 8)
        if sweep.taps <= most_taps:
            return sweep
    numbers, has_indices = pooling.numbers(), "indices" in names

    def run(kernels: Sequence[BoundKernel], tensors: Mapping[str, Array], buffers: BufferPool) -> None:
        source, target = address_of(tensors["input"]), address_of(tensors["output"])
        indices = address_of(tensors["indices"]) if has_indices else 0
        run_split(partial(kernels[0], numbers, source, 0, target, indices), pooling.units, pooling.cost_bytes)

    return Passes([pooling.variant], run)
