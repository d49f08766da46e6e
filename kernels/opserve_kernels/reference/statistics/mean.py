"""A window's sum over its divisor, and the gradient of that."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from opserve_core.arrays.dtypes import OVERFLOW_SCALE, limits
from opserve_core.operators.problem import Problem
from opserve_core.statistics.mean import Mean

from ..patches import Box, Tensor, boxes
from ..windows import real_patches, window_patches, with_gaps


def divisors_at(problem: Problem, outputs: Sequence[Tensor]) -> Tensor:
    """Of an average over a whole box with no cell missing, for the outputs at these coordinates."""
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


def _divisors(problem: Problem, box: Box, counts: Any, in_padding: Any) -> Any:
    fixed, counts_padding = problem.divisor
    if fixed or not counts_padding or problem.padding_mode:
        return np.array(fixed) if fixed else np.maximum(counts, 1)
    if problem.footprint is None:  # whose padding was not visited
        outputs = np.ogrid[box[2:]]
        in_padding = divisors_at(problem, outputs) - divisors_at(replace(problem, statistic=Mean()), outputs)
    return np.maximum(counts + in_padding, 1)


def solve(problem: Problem, input: Tensor, output: Tensor) -> None:
    is_integer = input.dtype.kind in "iu"
    for box in boxes(output.shape):
        sums = scaled_sums = np.zeros(output[box].shape, np.int64 if is_integer else np.float64)
        counts = in_padding = 0
        for patches in window_patches(problem, input, box):
            cells = np.where(patches.counted, patches.cells.astype(sums.dtype), 0)
            sums, scaled_sums = sums + cells.sum(2), scaled_sums + (cells * OVERFLOW_SCALE).sum(2)
            counts, in_padding = counts + patches.counted.sum(2), in_padding + patches.in_padding.sum(2)
        divisors = _divisors(problem, box, counts, in_padding)
        if is_integer:
            means = _nearest_quotient(sums, divisors).clip(*limits(output.dtype))
        else:
            means = np.where(np.isfinite(sums), sums / divisors, scaled_sums / divisors / OVERFLOW_SCALE)
        means = means.astype(output.dtype)
        if problem.missing:
            means[problem.missing.matches(means)] = problem.missing.neighbour(output.dtype)
        output[box] = with_gaps(problem, means, counts)


def solve_gradient(problem: Problem, grad_output: Tensor, grad_input: Tensor) -> None:
    transposed = [axis.transposed() for axis in problem.axes]
    for box in boxes(grad_input.shape):
        sums = np.zeros(grad_input[box].shape)
        for gradients, outputs, is_new in real_patches(transposed, grad_output, box):
            sums += np.where(is_new, gradients.astype(np.float64) / divisors_at(problem, outputs), 0).sum(2)
        grad_input[box] = sums
