"""Planning a convolution."""

from collections.abc import Mapping, Sequence
from functools import partial

from opserve_core.dtypes import sum_dtype
from opserve_core.problem import Problem
from opserve_core.tensors import Array, dense_volume
from opserve_kernels.runtime.buffers import BufferPool
from opserve_kernels.runtime.threads import run_split

from ..emit.reductions.weighted_sum import WeightedSum
from ..emit.variants import PaddingRule
from ..jit.compiler import BoundKernel
from ..jit.packing import address_of
from .filters import NO_BIAS, FilterPacking
from .passes import Passes
from .window_pass import WindowPass


def plan_conv(problem: Problem, specialise: bool) -> Passes:
    source, weight, target = map(problem.volume, ("input", "weight", "output"))
    has_bias = "bias" in problem.inputs
    bias_stride = problem.inputs["bias"].byte_strides[0] if has_bias else 0
    is_readable = weight == dense_volume(weight.shape, sum_dtype(weight.dtype), channels_last=False)
    conv = WindowPass(
        WeightedSum,
        problem.axes,
        source,
        target,
        specialise=specialise,
        padding_mode=problem.padding_mode,
        bias_stride=bias_stride if is_readable else None,
    )
    packing = None if conv.variant.weights_in_place else FilterPacking(conv, weight, bias_stride)
    when_finite, otherwise = conv.numbers(), conv.numbers(PaddingRule.MULTIPLIES_ZERO)

    def run(kernels: Sequence[BoundKernel], tensors: Mapping[str, Array], buffers: BufferPool) -> None:
        filters, bias = address_of(tensors["weight"]), address_of(tensors["bias"]) if has_bias else NO_BIAS
        numbers = when_finite
        if packing:
            _held, filters, are_finite = packing.run(kernels[1], filters, bias)
            numbers = when_finite if are_finite else otherwise
        source, target = address_of(tensors["input"]), address_of(tensors["output"])
        run_split(partial(kernels[0], numbers, source, filters, target, bias), conv.units, conv.cost_bytes)

    return Passes([conv.variant, packing.variant], run, packing.nbytes) if packing else Passes([conv.variant], run)
