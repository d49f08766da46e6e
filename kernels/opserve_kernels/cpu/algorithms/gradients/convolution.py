"""A convolution's gradients.

The input cells that share a remainder by the stride (a phase) are reached by the same taps, so their gradient is a
forward convolution, at stride 1, of the output's gradient with those taps reversed.
"""

import functools
import itertools
import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from opserve_core.dtypes import sum_dtype
from opserve_core.operators.depthwise_conv import DepthwiseConvBackward
from opserve_core.problem import Problem
from opserve_core.tensors import Array, TensorSpec, as_volume, dense_volume, is_channels_last
from opserve_core.windows import Axis, taps_per_window, unpadded
from opserve_kernels.lowering.unpadding import add_padding_back
from opserve_kernels.runtime.blocks import COPIED_CELLS, blocks, copy_in_blocks
from opserve_kernels.runtime.buffers import BufferPool
from opserve_kernels.runtime.threads import run_split

from ...jit.compiler import BoundKernel
from ...jit.packing import Packed, address_of
from ..costs import BYTE_NANOSECONDS, LOOP, nanoseconds
from ..schedule import Blueprint, Schedule
from ..strips.filters import NO_BIAS, FilterPacking, packing_blueprint
from ..strips.variants import PaddingRule
from ..strips.window_pass import WindowPass
from .spread import SpreadSizes, SpreadVariant, write_spread_kernel
from .weights import write_weight_gradient

# Each phase is a pass that must be planned and writes scattered cells, so past this many, outputs are spread instead.
MAX_PHASES = 16
MAX_PARTS = 32
# All phases of this much of the tensor run together, while it is in the second-level cache.
PIECE_BYTES = 512 << 10


class _Phase(NamedTuple):
    first: int  # input cell
    last_tap: int  # of the weight; the others are a period apart, and are taken in reverse
    axis: Axis


def _period(axis: Axis) -> int:
    """Taps this far apart are in the same phase."""
    return axis.stride // math.gcd(axis.stride, axis.dilation)


def _phases(axis: Axis) -> list[_Phase]:
    period, phases = _period(axis), []
    for tap in range(min(axis.kernel, period)):
        window, first = divmod(tap * axis.dilation - axis.before, axis.stride)
        taps, cells = range(tap, axis.kernel, period), len(range(first, axis.size, axis.stride))
        dilation = axis.dilation * period // axis.stride
        if cells:
            before = window + (len(taps) - 1) * dilation
            gathering = Axis(size=axis.out, kernel=len(taps), dilation=dilation, before=before, out=cells)
            phases.append(_Phase(first, taps[-1], gathering))
    return phases


def _offset(cell: Sequence[int], volume: TensorSpec) -> int:
    """In bytes, within a plane."""
    return sum(at * stride for at, stride in zip(cell, volume.byte_strides[2:], strict=True))


class _SpreadInputGradient:
    def __init__(self, axes: tuple[Axis, ...], gradient: TensorSpec, result: TensorSpec) -> None:
        self._sums = dense_volume(result.shape, sum_dtype(result.dtype), channels_last=False)
        self._staged = self._sums != result
        channels = result.shape[1]
        self._sizes = Packed(SpreadSizes(channels, gradient.shape[1] // channels, axes, gradient.byte_strides))
        filter_rows = gradient.size * axes[0].kernel * axes[1].kernel
        self.cost = nanoseconds(filter_rows * (8 * LOOP + axes[2].kernel), [result, gradient])
        self.blueprints = [
            Blueprint(write_spread_kernel, SpreadVariant(gradient.dtype, axes[2].dilation > 1), is_general=True)
        ]
        weight_bytes = gradient.shape[1] * taps_per_window(axes) * self._sums.dtype.itemsize
        self.scratch_bytes = weight_bytes + (self._sums.nbytes if self._staged else 0)

    def run(
        self, kernels: Sequence[BoundKernel], grad_output: Array, weight: Array, grad_input: Array, buffers: BufferPool
    ) -> None:
        sums = buffers.empty(self._sums) if self._staged else grad_input
        weight = np.ascontiguousarray(weight, sums.dtype)
        addresses = address_of(grad_output), address_of(weight), address_of(sums), 0
        task = functools.partial(kernels[0], self._sizes.address, *addresses)
        run_split(task, math.prod(sums.shape[:2]), self.cost)
        if self._staged:
            copy_in_blocks(grad_input, sums)


class _PhasedInputGradient:
    def __init__(
        self, axes: tuple[Axis, ...], source: TensorSpec, weight: TensorSpec, target: TensorSpec, specialise: bool
    ) -> None:
        self._weight = weight
        self._axes, self._specialise = axes, specialise
        self._multiplier = source.shape[1] // target.shape[1]
        if self._multiplier > 1:
            # Each copy's share is kept unrounded, then the shares are summed.
            source, target = (
                dense_volume(shape, sum_dtype(source.dtype), is_channels_last(source))
                for shape in (source.shape, source.shape[:2] + target.shape[2:])
            )
        self._source, self._target = source, target
        self._phases = list(itertools.product(*map(_phases, self._axes)))
        self._covers_all = len(self._phases) == math.prod(min(axis.stride, axis.size) for axis in self._axes)
        self.passes = [self._plan(phase) for phase in self._phases]
        self._packings = list(map(self._plan_packing, self._phases, self.passes))
        self.blueprints = [packing_blueprint(weight.dtype), *(conv.blueprint for conv in self.passes)]
        self.cost = sum(conv.cost for conv in self.passes)
        self.scratch_bytes = sum(packing.nbytes for packing in self._packings)
        self.scratch_bytes += source.nbytes + target.nbytes if self._multiplier > 1 else 0

    def _plan(self, phase: Sequence[_Phase]) -> WindowPass:
        target = self._target
        strides = [stride * axis.stride for stride, axis in zip(target.strides[2:], self._axes, strict=True)]
        cells = as_volume(
            (*target.shape[:2], *(p.axis.out for p in phase)), target.dtype, (*target.strides[:2], *strides)
        )
        return WindowPass([part.axis for part in phase], [self._source, cells], specialise=self._specialise)

    def _plan_packing(self, phase: Sequence[_Phase], conv: WindowPass) -> FilterPacking:
        weight = self._weight
        strides = [-stride * _period(axis) for stride, axis in zip(weight.strides[2:], self._axes, strict=True)]
        shape = (*weight.shape[:2], *(part.axis.kernel for part in phase))
        return FilterPacking(conv, as_volume(shape, weight.dtype, (*weight.strides[:2], *strides)))

    def run(
        self, kernels: Sequence[BoundKernel], grad_output: Array, weight: Array, grad_input: Array, buffers: BufferPool
    ) -> None:
        if self._multiplier == 1:
            self._run_phases(kernels, grad_output, weight, grad_input)
            return
        source, shares = map(buffers.empty, (self._source, self._target))
        copy_in_blocks(source, grad_output)
        self._run_phases(kernels, source, weight, shares)
        copies = np.moveaxis(shares.reshape(len(shares), -1, self._multiplier, *shares.shape[2:]), 2, -1)
        for box in blocks(grad_input.shape, COPIED_CELLS // self._multiplier):
            grad_input[box] = copies[box].sum(-1)

    def _run_phases(self, kernels: Sequence[BoundKernel], source: Array, weight: Array, target: Array) -> None:
        if not self._covers_all:
            target[...] = 0
        pack, tasks = kernels[0], []
        for phase, conv, packing, kernel in zip(self._phases, self.passes, self._packings, kernels[1:], strict=True):
            last_taps = address_of(weight) + _offset([part.last_tap for part in phase], self._weight)
            memory, filters, are_finite = packing.run(pack, last_taps, NO_BIAS)
            numbers = conv.numbers(PaddingRule.EITHER if are_finite else PaddingRule.ADDS_NOTHING)
            cells = address_of(target) + _offset([part.first for part in phase], self._target)
            tasks.append(
                (functools.partial(kernel, numbers, address_of(source), filters, cells, 0), conv.units, memory)
            )
        pieces = math.ceil(self._target.nbytes / PIECE_BYTES)

        def run_pieces(start: int, stop: int) -> None:
            for at, (task, units, _) in itertools.product(range(start, stop), tasks):
                task(units * at // pieces, units * (at + 1) // pieces)

        run_split(run_pieces, pieces, self.cost)


def _plan_input_gradient(
    axes: tuple[Axis, ...], gradient: TensorSpec, weight: TensorSpec, result: TensorSpec, specialise: bool
) -> _PhasedInputGradient | _SpreadInputGradient:
    if math.prod(min(axis.kernel, _period(axis)) for axis in axes) <= MAX_PHASES:
        return _PhasedInputGradient(axes, gradient, weight, result, specialise)
    return _SpreadInputGradient(axes, gradient, result)


class _PaddedInputGradient:
    """Where the padding holds copies: the padded input's gradient, not rounded, and then each copy's added back."""

    def __init__(self, problem: Problem, specialise: bool) -> None:
        self._axes, self._mode = problem.axes, problem.padding_mode
        gradient, weight, result = map(problem.volume, ("grad_output", "weight", "grad_input"))
        axes, dtype, channels_last = unpadded(problem.axes), sum_dtype(result.dtype), is_channels_last(gradient)
        self._padded = dense_volume((*result.shape[:2], *(axis.size for axis in axes)), dtype, channels_last)
        self._widened = dense_volume(gradient.shape, dtype, channels_last) if gradient.dtype != dtype else None
        self._inner = _plan_input_gradient(axes, self._widened or gradient, weight, self._padded, specialise)
        self.blueprints, self.cost = self._inner.blueprints, self._inner.cost
        held_bytes = sum(spec.nbytes for spec in (self._padded, self._widened) if spec)
        self.scratch_bytes = self._inner.scratch_bytes + held_bytes

    def run(
        self, kernels: Sequence[BoundKernel], grad_output: Array, weight: Array, grad_input: Array, buffers: BufferPool
    ) -> None:
        padded = buffers.empty(self._padded)
        if self._widened:
            copy_in_blocks(widened := buffers.empty(self._widened), grad_output)
            grad_output = widened
        self._inner.run(kernels, grad_output, weight, padded, buffers)
        add_padding_back(padded, self._axes, self._mode, grad_input)


class _WeightGradient:
    """The units are cut into parts that each have their own totals. The cuts do not depend on the threads."""

    def __init__(self, problem: Problem, specialise: bool) -> None:
        tensors = problem.volume("input"), problem.volume("grad_output")
        self.sums = WindowPass(
            problem.axes,
            tensors,
            specialise=specialise,
            padding_mode=problem.padding_mode,
            for_weight_gradient=True,
        )
        totals_bytes = self.sums.filter_bytes
        worthwhile = int(self.sums.cost / BYTE_NANOSECONDS) // max(4 * PIECE_BYTES, 64 * totals_bytes)
        self._parts = max(1, min(MAX_PARTS, self.sums.units, worthwhile))
        self.scratch_bytes = (self._parts + 3) * totals_bytes

    def run(self, kernel: BoundKernel, input: Array, grad_output: Array) -> tuple[Array, Array]:
        units, parts = self.sums.units, self._parts
        totals = np.zeros((parts, *self.sums.filter_shape))

        def run_parts(start: int, stop: int) -> None:
            for part in range(start, stop):
                addresses = address_of(input), address_of(totals[part]), address_of(grad_output), 0
                kernel(self.sums.numbers(), *addresses, units * part // parts, units * (part + 1) // parts)

        run_split(run_parts, parts, self.sums.cost)
        return self.sums.unpack(totals.sum(0))


def conv_backward(problem: Problem, specialise: bool) -> Schedule | None:
    if problem.definition is not DepthwiseConvBackward:
        return None
    gradient, weight, result = map(problem.volume, ("grad_output", "weight", "grad_input"))
    inputs = (
        _PaddedInputGradient(problem, specialise)
        if problem.padding_mode
        else _plan_input_gradient(problem.axes, gradient, weight, result, specialise)
    )
    weights = _WeightGradient(problem, specialise)

    def run(kernels: Sequence[BoundKernel], tensors: Mapping[str, Array], buffers: BufferPool) -> None:
        volumes = problem.volumes(tensors)
        with np.errstate(all="ignore"):
            gradients = weights.run(kernels[0], volumes["input"], volumes["grad_output"])
            volumes["grad_weight"][...], volumes["grad_bias"][...] = gradients
            inputs.run(kernels[1:], volumes["grad_output"], volumes["weight"], volumes["grad_input"], buffers)

    blueprints = [weights.sums.blueprint._replace(writer=write_weight_gradient), *inputs.blueprints]
    return Schedule(blueprints, run, inputs.cost + weights.sums.cost, inputs.scratch_bytes + weights.scratch_bytes)
