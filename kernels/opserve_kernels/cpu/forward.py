"""Planning pooling and convolution."""

from collections.abc import Mapping, Sequence

import numpy as np

from ..problems import Problem
from ..tensors import Array
from .code import Kernel
from .packing import address_of
from .passes import WindowPass
from .routine import Routine
from .threads import run_split


def plan_pool(problem: Problem) -> Routine:
    indices = problem.volume("indices") if "indices" in problem.outputs else None
    pooling = WindowPass("pool", problem.axes, problem.volume("input"), problem.volume("output"), indices)

    def run(kernels: Sequence[Kernel], tensors: Mapping[str, Array]) -> None:
        source, target = address_of(tensors["input"]), address_of(tensors["output"])
        task = pooling.bind(kernels[0], source, 0, target, address_of(tensors["indices"]) if indices else 0)
        run_split(task, pooling.units, pooling.cost_bytes)

    return Routine([(pooling.tile, pooling.general)], run)


def plan_conv(problem: Problem) -> Routine:
    conv = WindowPass("conv", problem.axes, problem.volume("input"), problem.volume("output"))
    weight = problem.volume("weight")
    skips_padding = conv.tile.skips_padding if conv.tile else conv.general.at_once > 1

    def run(kernels: Sequence[Kernel], tensors: Mapping[str, Array]) -> None:
        filters = conv.pack(tensors["weight"].reshape(weight.shape), tensors.get("bias"))
        not_finite = skips_padding and not np.isfinite(filters).all()
        source, target = address_of(tensors["input"]), address_of(tensors["output"])
        task = conv.bind(kernels[0], source, address_of(filters), target, not_finite)
        run_split(task, conv.units, conv.cost_bytes)

    return Routine([(conv.tile, conv.general)], run, 3 * conv.filter_bytes)
