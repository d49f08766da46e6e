"""Planning a pooling, for any reduction."""

import itertools
from collections.abc import Mapping, Sequence

from opserve_core.problem import Problem
from opserve_core.tensors import Array, dense_volume, is_channels_last
from opserve_core.windows import Axis, is_uneven

from ...buffers import BufferPool
from ..emit.reductions.base import Reduction
from ..jit.compiler import BoundKernel
from ..jit.packing import address_of
from ..threads import run_split
from . import tiling
from .passes import Passes
from .window_pass import WindowPass


def _plan_in_two(reduction: type[Reduction], problem: Problem, specialise: bool) -> Passes:
    """Along the rows, then down the columns, which keeps the scan order. A window costs the sum of its sides."""
    source, target = problem.volume("input"), problem.volume("output")
    depth, height, width = problem.axes
    shape = (*source.shape[:4], width.out)
    between = dense_volume(shape, source.dtype, is_channels_last(source))
    kept = [Axis(size=length, out=length) for length in shape[2:]]
    passes = [
        WindowPass(reduction, [kept[0], kept[1], width], source, between, specialise=specialise),
        WindowPass(reduction, [depth, height, kept[2]], between, target, specialise=specialise),
    ]

    def run(kernels: Sequence[BoundKernel], tensors: Mapping[str, Array], buffers: BufferPool) -> None:
        arrays = tensors["input"], buffers.empty(between), tensors["output"]
        for pooling, kernel, (read, written) in zip(passes, kernels, itertools.pairwise(arrays), strict=True):
            task = pooling.bind(kernel, source=address_of(read), target=address_of(written))
            run_split(task, pooling.units, pooling.cost_bytes)

    return Passes([pooling.variant for pooling in passes], run, between.nbytes)


def plan_pooling(reduction: type[Reduction], problem: Problem, specialise: bool) -> Passes:
    names = [*problem.inputs, *problem.outputs]
    specs = map(problem.volume, names)
    pooling = WindowPass(reduction, problem.axes, *specs, specialise=specialise, attributes=problem.attributes)
    picks_a_tap = reduction.breaks_ties and "indices" not in names
    if picks_a_tap and not is_uneven(problem.axes) and not pooling.variant.window and tiling.pools_in_two(problem.axes):
        return _plan_in_two(reduction, problem, specialise)

    def run(kernels: Sequence[BoundKernel], tensors: Mapping[str, Array], buffers: BufferPool) -> None:
        source, target, *indices = (address_of(tensors[name]) for name in names)
        task = pooling.bind(kernels[0], source=source, target=target, indices=indices[0] if indices else 0)
        run_split(task, pooling.units, pooling.cost_bytes)

    return Passes([pooling.variant], run)
