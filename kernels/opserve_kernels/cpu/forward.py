"""Planning pooling and convolution."""

import itertools
from collections.abc import Mapping, Sequence

import numpy as np

from ..buffers import BufferPool
from ..geometry import Axis
from ..problems import Problem
from ..tensors import Array, dense_volume, is_channels_last
from . import tiling
from .compiler import KernelCall
from .packing import address_of
from .passes import WindowPass
from .routine import Routine
from .sweep import PaddingRule
from .threads import run_split


def _plan_pool_in_two(problem: Problem, specialise: bool) -> Routine:
    """Along the rows, then down the columns, which keeps the scan order. A window costs the sum of its sides."""
    source, target = problem.volume("input"), problem.volume("output")
    depth, height, width = problem.axes
    shape = (*source.shape[:4], width.out)
    between = dense_volume(shape, source.dtype, is_channels_last(source, 3))
    kept = [Axis(size=length, out=length) for length in shape[2:]]
    passes = [
        WindowPass("pool", [kept[0], kept[1], width], source, between, specialise=specialise),
        WindowPass("pool", [depth, height, kept[2]], between, target, specialise=specialise),
    ]

    def run(kernels: Sequence[KernelCall], tensors: Mapping[str, Array], buffers: BufferPool) -> None:
        arrays = tensors["input"], buffers.empty(between), tensors["output"]
        for pooling, kernel, (read, written) in zip(passes, kernels, itertools.pairwise(arrays), strict=True):
            run_split(pooling.bind(kernel, address_of(read), 0, address_of(written)), pooling.units, pooling.cost_bytes)

    return Routine([pooling.variant for pooling in passes], run, between.nbytes)


def plan_pool(problem: Problem, specialise: bool) -> Routine:
    indices = problem.volume("indices") if "indices" in problem.outputs else None
    pooling = WindowPass(
        "pool", problem.axes, problem.volume("input"), problem.volume("output"), indices, specialise=specialise
    )
    if not pooling.variant.window and not indices and tiling.pools_in_two(problem.axes):
        return _plan_pool_in_two(problem, specialise)

    def run(kernels: Sequence[KernelCall], tensors: Mapping[str, Array], buffers: BufferPool) -> None:
        source, target = address_of(tensors["input"]), address_of(tensors["output"])
        task = pooling.bind(kernels[0], source, 0, target, address_of(tensors["indices"]) if indices else 0)
        run_split(task, pooling.units, pooling.cost_bytes)

    return Routine([pooling.variant], run)


def plan_conv(problem: Problem, specialise: bool) -> Routine:
    conv = WindowPass("conv", problem.axes, problem.volume("input"), problem.volume("output"), specialise=specialise)
    weight = problem.volume("weight")
    skips_padding = conv.variant.skips_padding or conv.variant.at_once > 1

    def run(kernels: Sequence[KernelCall], tensors: Mapping[str, Array], buffers: BufferPool) -> None:
        filters = conv.pack(tensors["weight"].reshape(weight.shape), tensors.get("bias"))
        rule = PaddingRule.MULTIPLIES_ZERO if skips_padding and not np.isfinite(filters).all() else PaddingRule.EITHER
        source, target = address_of(tensors["input"]), address_of(tensors["output"])
        task = conv.bind(kernels[0], source, address_of(filters), target, rule)
        run_split(task, conv.units, conv.cost_bytes)

    return Routine([conv.variant], run, 3 * conv.filter_bytes)
