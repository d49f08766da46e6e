"""This module schedules a pooling or a convolution as one pass over strips."""

from collections.abc import Mapping, Sequence
from functools import partial

from opserve_core.arrays.dtypes import sum_dtype
from opserve_core.arrays.specs import Array, dense_volume
from opserve_core.operators.problem import Family, Problem
from opserve_core.statistics.deviation import Deviation
from opserve_kernels.runtime.buffers import BufferPool
from opserve_kernels.runtime.threads import run_split

from ...jit.compiler import BoundKernel
from ...jit.packing import address_of
from ...statistics import statistic_over_boxes
from ...statistics.base import Statistic
from ...windows import Parameters
from ..schedule import Schedule
from .filters import NO_BIAS, FilterPacking, packing_blueprint
from .variants import PaddingRule
from .window_pass import WindowPass


def _pooling(problem: Problem, statistic: Statistic, specialise: bool, may_tile: bool) -> Schedule:
    pooling = WindowPass(
        problem.axes,
        list(map(problem.volume, (*problem.inputs, *problem.outputs))),
        specialise=specialise,
        # A tile lifts its padding as cells, and unrolls every merge. Neither suits a deviation.
        may_tile=may_tile and not isinstance(problem.statistic, Deviation),
        statistic=statistic,
        parameters=Parameters.of(problem),
    )
    numbers = pooling.numbers()

    def run(kernels: Sequence[BoundKernel], tensors: Mapping[str, Array], buffers: BufferPool) -> None:
        source, target = address_of(tensors["input"]), address_of(tensors["output"])
        indices = address_of(tensors["indices"]) if statistic.with_indices else 0
        run_split(partial(kernels[0], numbers, source, 0, target, indices), pooling.units, pooling.cost)

    return Schedule([pooling.blueprint], run, pooling.cost)


def _convolution(problem: Problem, specialise: bool, may_tile: bool) -> Schedule:
    weight, has_bias = problem.volume("weight"), "bias" in problem.inputs
    bias_stride = problem.inputs["bias"].byte_strides[0] if has_bias else 0
    is_readable = weight == dense_volume(weight.shape, sum_dtype(weight.dtype), channels_last=False)
    conv = WindowPass(
        problem.axes,
        [problem.volume("input"), problem.volume("output")],
        specialise=specialise,
        may_tile=may_tile,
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
        run_split(partial(kernels[0], numbers, source, filters, target, bias), conv.units, conv.cost)

    if packing:
        return Schedule([conv.blueprint, packing_blueprint(weight.dtype)], run, conv.cost, packing.nbytes)
    return Schedule([conv.blueprint], run, conv.cost)


def _over_strips(problem: Problem, specialise: bool, may_tile: bool) -> Schedule | None:
    if (statistic := statistic_over_boxes(problem)) and (specialise or not problem.missing):
        return _pooling(problem, statistic, specialise, may_tile)
    return (
        _convolution(problem, specialise, may_tile)
        if problem.family is Family.CONVOLUTION and problem.padding_mode.copies_once(problem.axes)
        else None
    )


def general(problem: Problem, specialise: bool) -> Schedule | None:
    return _over_strips(problem, specialise, may_tile=False)


def tile(problem: Problem, specialise: bool) -> Schedule | None:
    schedule = _over_strips(problem, specialise, may_tile=True) if specialise else None
    return schedule if schedule and schedule.blueprints[0].variant.tile else None
