"""Planning a convolution's backward.

The input cells that share a remainder by the stride (a phase) are reached by the same taps, so their gradient is a
forward convolution, at stride 1, of the output's gradient with those taps reversed.
"""

import itertools
import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from .. import numpy_backend
from ..buffers import BufferPool
from ..geometry import Axis
from ..problems import Problem
from ..tensors import Array, TensorSpec, byte_strides, dense_volume, is_channels_last, sum_dtype, volume
from .code import Kernel
from .packing import address_of
from .passes import WindowPass
from .routine import Routine
from .threads import run_split

MAX_PHASES = 256  # each costs planning time, so NumPy takes the rare window with more
MAX_PARTS = 32
# All phases of this much of the tensor run together, while it is in the second-level cache.
PIECE_BYTES = 512 << 10


class _Phase(NamedTuple):
    first: int  # input cell
    taps: slice  # of the weight, reversed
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
            walk = Axis(axis.out, len(taps), 1, dilation, window + (len(taps) - 1) * dilation, 0, cells)
            phases.append(_Phase(first, slice(taps[-1], None, -period), walk))
    return phases


class _InputGradient:
    def __init__(self, problem: Problem) -> None:
        self._axes = problem.axes
        source, target = problem.volume("grad_output"), problem.volume("grad_input")
        self._multiplier = source.shape[1] // target.shape[1]
        if self._multiplier > 1:
            # Each copy's share is kept unrounded, then the shares are summed.
            source, target = (
                dense_volume(shape, sum_dtype(source.dtype), is_channels_last(source, 3))
                for shape in (source.shape, source.shape[:2] + target.shape[2:])
            )
        self._source, self._target = source, target
        self.scratch_bytes = 2 * (source.nbytes + target.nbytes) if self._multiplier > 1 else 0
        self._plannable = math.prod(min(axis.kernel, _period(axis)) for axis in self._axes) <= MAX_PHASES
        self._phases = list(itertools.product(*map(_phases, self._axes))) if self._plannable else []
        self._covers_all = len(self._phases) == math.prod(min(axis.stride, axis.size) for axis in self._axes)
        self.passes = [self._plan(phase) for phase in self._phases]

    def _plan(self, phase: Sequence[_Phase]) -> WindowPass:
        target = self._target
        strides = [stride * axis.stride for stride, axis in zip(target.strides[2:], self._axes, strict=True)]
        cells = TensorSpec(
            (*target.shape[:2], *(p.axis.out for p in phase)), target.dtype, (*target.strides[:2], *strides)
        )
        return WindowPass("conv", [part.axis for part in phase], self._source, volume(cells, 3))

    def run(
        self, kernels: Sequence[Kernel], grad_output: Array, weight: Array, grad_input: Array, buffers: BufferPool
    ) -> None:
        # The tiles multiply padding by the weights, but here a tap that reaches no output must add nothing.
        if not self._plannable or not np.isfinite(weight).all():
            numpy_backend.conv_input_gradient(self._axes, grad_output, weight, grad_input)
        elif self._multiplier == 1:
            self._run_phases(kernels, grad_output, weight, grad_input)
        else:
            source, shares = map(buffers.empty, (self._source, self._target))
            source[...] = grad_output
            self._run_phases(kernels, source, weight, shares)
            grad_input[...] = shares.reshape(len(shares), -1, self._multiplier, *shares.shape[2:]).sum(2)

    def _run_phases(self, kernels: Sequence[Kernel], source: Array, weight: Array, target: Array) -> None:
        if not self._covers_all:
            target[...] = 0
        tasks = []
        for phase, conv, kernel in zip(self._phases, self.passes, kernels, strict=True):
            filters = conv.pack(weight[:, :, *(part.taps for part in phase)], None)
            offset = sum(part.first * step for part, step in zip(phase, byte_strides(self._target)[2:], strict=True))
            task = conv.bind(kernel, address_of(source), address_of(filters), address_of(target) + offset)
            tasks.append((task, conv.units, filters))
        pieces = math.ceil(self._target.nbytes / PIECE_BYTES)

        def run_pieces(start: int, stop: int) -> None:
            for at, (task, units, _) in itertools.product(range(start, stop), tasks):
                task(units * at // pieces, units * (at + 1) // pieces)

        run_split(run_pieces, pieces, sum(conv.cost_bytes for conv in self.passes))


class _WeightGradient:
    """The units are cut into parts that each have their own totals. The cuts do not depend on the threads."""

    def __init__(self, problem: Problem) -> None:
        self.sums = WindowPass("weight_gradient", problem.axes, problem.volume("input"), problem.volume("grad_output"))
        totals_bytes = self.sums.filter_bytes
        worthwhile = self.sums.cost_bytes // max(PIECE_BYTES, 16 * totals_bytes)
        self._parts = max(1, min(MAX_PARTS, self.sums.units, worthwhile))
        self.scratch_bytes = (self._parts + 3) * totals_bytes

    def run(self, kernel: Kernel, input: Array, grad_output: Array) -> tuple[Array, Array]:
        units, parts = self.sums.units, self._parts
        totals = np.zeros((parts, *self.sums.filter_shape))

        def run_parts(start: int, stop: int) -> None:
            for part in range(start, stop):
                task = self.sums.bind(kernel, address_of(input), address_of(totals[part]), address_of(grad_output))
                task(units * part // parts, units * (part + 1) // parts)

        run_split(run_parts, parts, self.sums.cost_bytes)
        return self.sums.unpack(totals.sum(0))


def plan_conv_backward(problem: Problem) -> Routine:
    inputs, weights = _InputGradient(problem), _WeightGradient(problem)

    def run(kernels: Sequence[Kernel], tensors: Mapping[str, Array], buffers: BufferPool) -> None:
        volumes = numpy_backend.as_volumes(tensors, problem.rank)
        with np.errstate(all="ignore"):
            gradients = weights.run(kernels[0], volumes["input"], volumes["grad_output"])
            volumes["grad_weight"][...], volumes["grad_bias"][...] = gradients
            inputs.run(kernels[1:], volumes["grad_output"], volumes["weight"], volumes["grad_input"], buffers)

    needs = [one.needs for one in (weights.sums, *inputs.passes)]
    filters = sum(one.filter_bytes for one in inputs.passes)
    return Routine(needs, run, inputs.scratch_bytes + weights.scratch_bytes + 2 * filters)
