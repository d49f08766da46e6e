"""This module schedules a convolution's gradients.

The input cells that share a remainder by the stride (a phase) are reached by the same taps, so their gradient is a
forward convolution, at stride 1, of the output's gradient with those taps reversed.
"""

import functools
import itertools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from opserve_core.arrays.dtypes import sum_dtype
from opserve_core.arrays.specs import Array, TensorSpec, as_volume, dense_volume, is_channels_last
from opserve_core.geometry.windows import Axis, output_sizes, taps_per_window, unpadded
from opserve_core.operators.problem import Family, Problem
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
BAND_BYTES = 512 << 10


class _Phase(NamedTuple):
    first: int  # This is the phase's first input cell.
    last_tap: int  # The weight's other taps are a period apart, and are taken in reverse.
    axis: Axis


class _PhasePass(NamedTuple):
    conv: WindowPass
    packing: FilterPacking
    last_tap: int  # This is an offset in bytes, within a filter.
    first_cell: int  # This is an offset in bytes, within a plane.


def _period(axis: Axis) -> int:
    """Return how far apart the taps of one phase are."""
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
    """Return a cell's offset in bytes, within a plane."""
    return sum(at * stride for at, stride in zip(cell, volume.byte_strides[2:], strict=True))


def _stepped(volume: TensorSpec, steps: Sequence[int]) -> tuple[int, ...]:
    """Return the strides of a slice of each plane."""
    return *volume.strides[:2], *(step * stride for step, stride in zip(steps, volume.strides[2:], strict=True))


def _wide(shape: Sequence[int], like: TensorSpec) -> TensorSpec:
    return dense_volume(shape, sum_dtype(like.dtype), is_channels_last(like))


def _staged(
    inner: Schedule, sums: TensorSpec, finish: Callable[[Array, Array], None], widened: TensorSpec | None = None
) -> Schedule:
    """Return a schedule in which `inner` writes unrounded sums, for `finish(grad_input, sums)`.

    It may read a widened copy of the gradient.
    """

    def run(kernels: Sequence[BoundKernel], volumes: Mapping[str, Array], buffers: BufferPool) -> None:
        staged = {**volumes, "grad_input": buffers.empty(sums)}
        if widened:
            staged["grad_output"] = buffers.empty(widened)
            copy_in_blocks(staged["grad_output"], volumes["grad_output"])
        inner.run(kernels, staged, buffers)
        finish(volumes["grad_input"], staged["grad_input"])

    return inner._replace(run=run, scratch_bytes=inner.scratch_bytes + sums.nbytes + (widened.nbytes if widened else 0))


def _by_spreading(axes: tuple[Axis, ...], gradient: TensorSpec, result: TensorSpec) -> Schedule:
    sums = dense_volume(result.shape, sum_dtype(result.dtype), channels_last=False)
    batch, channels = result.shape[:2]
    sizes = Packed(SpreadSizes(channels, gradient.shape[1] // channels, axes, gradient.byte_strides))
    filter_rows = gradient.size * axes[0].kernel * axes[1].kernel
    cost = nanoseconds(filter_rows * (8 * LOOP + axes[2].kernel), [result, gradient])

    def run(kernels: Sequence[BoundKernel], volumes: Mapping[str, Array], buffers: BufferPool) -> None:
        weight = np.ascontiguousarray(volumes["weight"], sums.dtype)
        addresses = address_of(volumes["grad_output"]), address_of(weight), address_of(volumes["grad_input"])
        run_split(functools.partial(kernels[0], sizes.address, *addresses, 0), batch * channels, cost)

    blueprint = Blueprint(write_spread_kernel, SpreadVariant(gradient.dtype, axes[2].dilation > 1), is_general=True)
    spreading = Schedule([blueprint], run, cost, gradient.shape[1] * taps_per_window(axes) * sums.dtype.itemsize)
    return spreading if sums == result else _staged(spreading, sums, copy_in_blocks)


def _by_phases(
    axes: tuple[Axis, ...], gradient: TensorSpec, weight: TensorSpec, result: TensorSpec, specialise: bool
) -> Schedule:
    """Schedule the input's gradient as one convolution for each phase. The result has a channel for each filter."""
    cell_strides = _stepped(result, [axis.stride for axis in axes])
    tap_strides = _stepped(weight, [-_period(axis) for axis in axes])
    passes = []
    for phase in itertools.product(*map(_phases, axes)):
        firsts, last_taps, windows = zip(*phase, strict=True)
        cells = as_volume((*result.shape[:2], *output_sizes(windows)), result.dtype, cell_strides)
        taps = as_volume((*weight.shape[:2], *(axis.kernel for axis in windows)), weight.dtype, tap_strides)
        conv = WindowPass(windows, [gradient, cells], specialise=specialise)
        passes.append(_PhasePass(conv, FilterPacking(conv, taps), _offset(last_taps, weight), _offset(firsts, result)))
    covers_all = len(passes) == math.prod(min(axis.stride, axis.size) for axis in axes)
    pieces, cost = math.ceil(result.nbytes / BAND_BYTES), sum(phase.conv.cost for phase in passes)

    def run(kernels: Sequence[BoundKernel], volumes: Mapping[str, Array], buffers: BufferPool) -> None:
        if not covers_all:
            volumes["grad_input"][...] = 0
        source, weights, target = map(address_of, (volumes["grad_output"], volumes["weight"], volumes["grad_input"]))
        tasks = []
        for (conv, packing, last_tap, first_cell), kernel in zip(passes, kernels[1:], strict=True):
            held, filters, are_finite = packing.run(kernels[0], weights + last_tap, NO_BIAS)
            numbers = conv.numbers(PaddingRule.EITHER if are_finite else PaddingRule.ADDS_NOTHING)
            task = functools.partial(kernel, numbers, source, filters, target + first_cell, 0)
            tasks.append((task, conv.units, held))

        def run_pieces(start: int, stop: int) -> None:
            for at, (task, units, _) in itertools.product(range(start, stop), tasks):
                task(units * at // pieces, units * (at + 1) // pieces)

        run_split(run_pieces, pieces, cost)

    blueprints = [packing_blueprint(weight.dtype), *(phase.conv.blueprint for phase in passes)]
    return Schedule(blueprints, run, cost, sum(phase.packing.nbytes for phase in passes))


def _sum_shares(grad_input: Array, shares: Array) -> None:
    """Add up the shares of the gradient that each of a channel's filters has made."""
    by_channel = np.moveaxis(shares.reshape(*grad_input.shape[:2], -1, *shares.shape[2:]), 2, -1)
    for box in blocks(grad_input.shape, COPIED_CELLS // by_channel.shape[-1]):
        grad_input[box] = by_channel[box].sum(-1)


def _input_gradient(
    axes: tuple[Axis, ...], gradient: TensorSpec, weight: TensorSpec, result: TensorSpec, specialise: bool
) -> Schedule:
    if math.prod(min(axis.kernel, _period(axis)) for axis in axes) > MAX_PHASES:
        return _by_spreading(axes, gradient, result)
    if gradient.shape[1] == result.shape[1]:
        return _by_phases(axes, gradient, weight, result, specialise)
    widened, shares = _wide(gradient.shape, gradient), _wide(gradient.shape[:2] + result.shape[2:], gradient)
    return _staged(_by_phases(axes, widened, weight, shares, specialise), shares, _sum_shares, widened)


def _input_gradient_with_padding(problem: Problem, specialise: bool) -> Schedule:
    """Schedule the input's gradient.

    Where the padding holds copies, it is the padded input's gradient, with each copy's added back.
    """
    gradient, weight, result = map(problem.volume, ("grad_output", "weight", "grad_input"))
    if not problem.padding_mode:
        return _input_gradient(problem.axes, gradient, weight, result, specialise)
    axes = unpadded(problem.axes)
    padded = _wide((*result.shape[:2], *(axis.size for axis in axes)), gradient)
    widened = _wide(gradient.shape, gradient) if gradient.dtype != padded.dtype else None

    def unpad(grad_input: Array, sums: Array) -> None:
        add_padding_back(sums, problem.axes, problem.padding_mode, grad_input)

    return _staged(_input_gradient(axes, widened or gradient, weight, padded, specialise), padded, unpad, widened)


def conv_backward(problem: Problem, specialise: bool) -> Schedule | None:
    if problem.family is not Family.CONVOLUTION_GRADIENT or not problem.padding_mode.copies_once(problem.axes):
        return None
    inputs = _input_gradient_with_padding(problem, specialise)
    specs, mode = [problem.volume("input"), problem.volume("grad_output")], problem.padding_mode
    weights = WindowPass(problem.axes, specs, specialise=specialise, padding_mode=mode, for_weight_gradient=True)
    # Its units are cut into parts that each have their own totals. The cuts do not depend on the threads.
    worthwhile = int(weights.cost / BYTE_NANOSECONDS) // max(4 * BAND_BYTES, 64 * weights.filter_bytes)
    units, parts = weights.units, max(1, min(MAX_PARTS, weights.units, worthwhile))

    def run(kernels: Sequence[BoundKernel], tensors: Mapping[str, Array], buffers: BufferPool) -> None:
        volumes, totals = problem.volumes(tensors), np.zeros((parts, *weights.filter_shape))

        def sum_parts(start: int, stop: int) -> None:
            for part in range(start, stop):
                addresses = address_of(volumes["input"]), address_of(totals[part]), address_of(volumes["grad_output"])
                kernels[0](weights.numbers(), *addresses, 0, units * part // parts, units * (part + 1) // parts)

        with np.errstate(all="ignore"):
            run_split(sum_parts, parts, weights.cost)
            volumes["grad_weight"][...], volumes["grad_bias"][...] = weights.unpack(totals.sum(0))
            inputs.run(kernels[1:], volumes, buffers)

    blueprints = [weights.blueprint._replace(writer=write_weight_gradient), *inputs.blueprints]
    scratch_bytes = inputs.scratch_bytes + (parts + 3) * weights.filter_bytes
    return Schedule(blueprints, run, inputs.cost + weights.cost, scratch_bytes)
