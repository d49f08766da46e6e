"""Pooling, and the gradient of an average."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

import numpy as np

from opserve_core.operators import averages, extremes
from opserve_core.problem import Problem
from opserve_core.windows import Axis

from .patches import Box, Solver, Solvers, Tensor, boxes, normalised, tap_blocks


def _real_tap(axis: Axis, cell: Tensor, tap: Tensor) -> tuple[Tensor, Tensor]:
    """Where each window's n-th real tap is, and whether it has that many. Past the last, it repeats that one."""
    start, end = axis.bounds(cell)
    first = np.where(start < 0, start % axis.dilation, start)
    last_tap = (np.minimum(end, axis.size) - 1 - first) // axis.dilation
    position = first + np.minimum(tap, last_tap) * axis.dilation
    return position.clip(0, axis.size - 1), tap <= last_tap  # a gradient's window can be empty


def _real_patches(axes: Sequence[Axis], input: Tensor, box: Box) -> Iterator[tuple[Tensor, Sequence[Tensor], Tensor]]:
    """For each block of taps that are not padding: the patches, their coordinates, and which are not repeats."""
    most_real_taps = [min(axis.most_taps, -(-axis.size // axis.dilation)) for axis in axes]
    for cells, taps in tap_blocks(most_real_taps, box):
        (z, new_z), (y, new_y), (x, new_x) = map(_real_tap, axes, cells, taps)
        cut: tuple[Any, ...] = (*box[:2], z, y, x)
        yield normalised(input[cut]), (z, y, x), new_z & new_y & new_x


def pick(
    first_best: Callable[..., Tensor], problem: Problem, input: Tensor, output: Tensor, indices: Tensor | None = None
) -> None:
    """`first_best` is `np.argmax` or `np.argmin`."""
    _, height, width = problem.axes
    for box in boxes(output.shape):
        best = where = None
        for patches, (z, y, x), _ in _real_patches(problem.axes, input, box):  # a repeat changes no extreme
            flat = np.broadcast_to((z * height.size + y) * width.size + x, patches.shape)
            if best is not None and where is not None:
                patches, flat = np.concatenate([best, patches], 2), np.concatenate([where, flat], 2)
            winner = first_best(patches, 2, keepdims=True)
            is_nan = patches != patches
            if is_nan.any():
                last_nan = patches.shape[2] - 1 - is_nan[:, :, ::-1].argmax(2, keepdims=True)
                winner = np.where(is_nan.any(2, keepdims=True), last_nan, winner)
            best, where = np.take_along_axis(patches, winner, 2), np.take_along_axis(flat, winner, 2)
        output[box] = np.squeeze(np.asarray(best), 2)
        if indices is not None:
            indices[box] = np.squeeze(np.asarray(where), 2)


def divisors_at(problem: Problem, outputs: Sequence[Tensor]) -> Tensor:
    """Of an average, for the outputs at these coordinates."""
    fixed, counts_padding = problem.divisor
    if fixed:
        return np.array(fixed)
    cells = np.array(1)
    for axis, output in zip(problem.axes, outputs, strict=True):
        start, end = axis.bounds(output)
        low, high = (-axis.before, axis.size + axis.after) if counts_padding else (0, axis.size)
        cells = cells * (np.minimum(end, high) - np.maximum(start, low))
    return cells


def _nearest_quotient(sums: Tensor, divisors: Tensor) -> Tensor:
    """Of integers, with ties to even."""
    quotient, rest = np.divmod(sums * np.sign(divisors), np.abs(divisors))
    short = np.abs(divisors) - rest
    return np.asarray(quotient + ((rest > short) | ((rest == short) & (quotient % 2 == 1))))


def average(problem: Problem, input: Tensor, output: Tensor) -> None:
    is_integer = input.dtype.kind in "iu"
    for box in boxes(output.shape):
        sums = np.zeros(output[box].shape, np.int64 if is_integer else np.float64)
        for patches, _, is_new in _real_patches(problem.axes, input, box):
            sums += np.where(is_new, patches.astype(sums.dtype), 0).sum(2)
        divisors = divisors_at(problem, np.ogrid[box[2:]])
        if is_integer:
            limits = np.iinfo(output.dtype)
            output[box] = _nearest_quotient(sums, divisors).clip(limits.min, limits.max)
        else:
            output[box] = sums / divisors


def average_backward(problem: Problem, grad_output: Tensor, grad_input: Tensor) -> None:
    transposed = [axis.transposed() for axis in problem.axes]
    for box in boxes(grad_input.shape):
        sums = np.zeros(grad_input[box].shape)
        for gradients, outputs, is_new in _real_patches(transposed, grad_output, box):
            sums += np.where(is_new, gradients.astype(np.float64) / divisors_at(problem, outputs), 0).sum(2)
        grad_input[box] = sums


SOLVERS: Solvers = {
    extremes.MaxPool: Solver(partial(pick, np.argmax)),
    extremes.MinPool: Solver(partial(pick, np.argmin)),
    extremes.AdaptiveMaxPool: Solver(partial(pick, np.argmax)),
    averages.AvgPool: Solver(average),
    averages.AdaptiveAvgPool: Solver(average),
    averages.AvgPoolBackward: Solver(average_backward),
    averages.AdaptiveAvgPoolBackward: Solver(average_backward),
}
