"""Planning a convolution."""

from collections.abc import Mapping, Sequence

import numpy as np

from opserve_core.padding_modes import PaddingMode
from opserve_core.problem import Problem
from opserve_core.tensors import Array

from ...buffers import BufferPool
from ..emit.reductions.weighted_sum import WeightedSum
from ..emit.variants import PaddingRule
from ..jit.compiler import BoundKernel
from ..jit.packing import address_of
from ..threads import run_split
from .passes import Passes
from .window_pass import WindowPass


def plan_conv(problem: Problem, specialise: bool) -> Passes:
    volumes, mode = map(problem.volume, ("input", "output")), PaddingMode(*problem.attributes)
    conv = WindowPass(WeightedSum, problem.axes, *volumes, specialise=specialise, padding_mode=mode)
    weight = problem.volume("weight")
    skips_padding = conv.variant.skips_padding or conv.variant.sums_at_once > 1

    def run(kernels: Sequence[BoundKernel], tensors: Mapping[str, Array], buffers: BufferPool) -> None:
        filters = conv.pack(tensors["weight"].reshape(weight.shape), tensors.get("bias"))
        rule = PaddingRule.MULTIPLIES_ZERO if skips_padding and not np.isfinite(filters).all() else PaddingRule.EITHER
        source, target = address_of(tensors["input"]), address_of(tensors["output"])
        task = conv.bind(kernels[0], source=source, filters=address_of(filters), target=target, padding_rule=rule)
        run_split(task, conv.units, conv.cost_bytes)

    return Passes([conv.variant], run, 3 * conv.filter_bytes)
