"""This module defines depthwise convolution, and its gradients."""

import math
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from opserve_core.arrays.dtypes import sum_dtype
from opserve_core.geometry.windows import Axis, unpadded
from opserve_core.operators.problem import Problem
from opserve_kernels.lowering.unpadding import add_padding_back

from .patches import Box, Solver, Tensor, boxes, tap_blocks
from .rounding import rounded


def _gather(tensor: Tensor, batch: slice, channels: Tensor, at: Sequence[Tensor]) -> Tensor:
    """Return patches from positions `at`, with zeros for those outside the tensor."""
    inside = [np.clip(position, 0, size - 1) for position, size in zip(at, tensor.shape[2:], strict=True)]
    where: tuple[Any, ...] = (batch, channels.reshape(-1, 1, 1, 1, 1), *inside)
    values = tensor[where].astype(sum_dtype(tensor.dtype))
    return np.where((inside[0] == at[0]) & (inside[1] == at[1]) & (inside[2] == at[2]), values, 0)


def _conv_patches(problem: Problem, input: Tensor, multiplier: int, box: Box) -> Iterator[tuple[Any, Tensor]]:
    """Yield each block of taps, as an index into the box's part of a weight, with its patches."""
    axes, mode = problem.axes, problem.padding_mode
    for cells, taps in tap_blocks([axis.kernel for axis in axes], box):
        at = [a.stride * cell - a.before + a.dilation * tap for a, cell, tap in zip(axes, cells, taps, strict=True)]
        at = [mode.copied_cell(position, axis.size) for position, axis in zip(at, axes, strict=True)]
        yield (box[1], 0, *taps), _gather(input, box[0], np.r_[box[1]] // multiplier, at)


def conv(problem: Problem, input: Tensor, weight: Tensor, output: Tensor, bias: Tensor | None = None) -> None:
    for box in boxes(output.shape):
        sums = np.zeros(output[box].shape, sum_dtype(input.dtype))
        if bias is not None:
            sums += bias[box[1], None, None, None].astype(sums.dtype)
        for taps, patches in _conv_patches(problem, input, len(weight) // input.shape[1], box):
            sums += (patches * weight[taps].astype(sums.dtype)).sum(2)
        output[box] = rounded(sums, output.dtype)


def _input_gradient(axes: Sequence[Axis], grad_output: Tensor, weight: Tensor, grad_input: Tensor) -> None:
    multiplier = len(weight) // grad_input.shape[1]
    for box in boxes(grad_input.shape):
        sums = np.zeros(grad_input[box].shape, sum_dtype(grad_input.dtype))
        # An input channel feeds `multiplier` outputs; they are summed like one more axis of taps.
        for cells, (copy, *taps) in tap_blocks([multiplier, *weight.shape[2:]], box):
            at, reached = [], np.True_
            for axis, cell, tap in zip(axes, cells, taps, strict=True):
                window, missed = np.divmod(cell + axis.before - axis.dilation * tap, axis.stride)
                reached = reached & (missed == 0) & (window >= 0) & (window < axis.out)
                at.append(np.clip(window, 0, axis.out - 1))
            channels = np.r_[box[1]].reshape(-1, 1, 1, 1, 1) * multiplier + copy
            gradients = grad_output[box[0], channels, *at].astype(sums.dtype)
            terms = gradients * weight[channels, 0, *taps].astype(sums.dtype)
            sums += np.where(reached, terms, 0).sum(2)
        grad_input[box] = sums


def _padded_shape(problem: Problem) -> tuple[int, ...]:
    return *problem.volume("input").shape[:2], *(axis.size for axis in unpadded(problem.axes))


def conv_backward(
    problem: Problem,
    grad_output: Tensor,
    input: Tensor,
    weight: Tensor,
    grad_input: Tensor,
    grad_weight: Tensor,
    grad_bias: Tensor,
) -> None:
    if mode := problem.padding_mode:
        padded = np.empty(_padded_shape(problem), sum_dtype(input.dtype))
        _input_gradient(unpadded(problem.axes), grad_output, weight, padded)
        add_padding_back(padded, problem.axes, mode, grad_input)
    else:
        _input_gradient(problem.axes, grad_output, weight, grad_input)
    weight_sums, bias_sums = np.zeros(weight.shape), np.zeros(len(weight))
    for box in boxes(grad_output.shape):
        gradient = grad_output[box].astype(np.float64)
        bias_sums[box[1]] += gradient.sum((0, 2, 3, 4))
        for taps, patches in _conv_patches(problem, input, len(weight) // input.shape[1], box):
            weight_sums[taps] += (patches * gradient[:, :, None]).sum((3, 4, 5), keepdims=True).sum(0)
    grad_weight[...], grad_bias[...] = weight_sums, bias_sums


def solver_for(problem: Problem) -> Solver:
    if not problem.family.is_gradient:
        return Solver(conv)
    padded_cells = math.prod(_padded_shape(problem)) if problem.padding_mode else 0
    return Solver(conv_backward, 16 * problem.inputs["weight"].size + 8 * padded_cells)
