"""A window's sum over its divisor, and the gradient of that."""

from collections.abc import Sequence

import numpy as np

from opserve_core.dtypes import OVERFLOW_SCALE
from opserve_core.problem import Problem

from ..patches import Tensor, boxes, real_patches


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


def solve(problem: Problem, input: Tensor, output: Tensor) -> None:
    is_integer = input.dtype.kind in "iu"
    for box in boxes(output.shape):
        sums = scaled_sums = np.zeros(output[box].shape, np.int64 if is_integer else np.float64)
        for patches, _, is_new in real_patches(problem.axes, input, box):
            cells = np.where(is_new, patches.astype(sums.dtype), 0)
            sums, scaled_sums = sums + cells.sum(2), scaled_sums + (cells * OVERFLOW_SCALE).sum(2)
        divisors = divisors_at(problem, np.ogrid[box[2:]])
        if is_integer:
            limits = np.iinfo(output.dtype)
            output[box] = _nearest_quotient(sums, divisors).clip(limits.min, limits.max)
        else:
            output[box] = np.where(np.isfinite(sums), sums / divisors, scaled_sums / divisors / OVERFLOW_SCALE)


def solve_gradient(problem: Problem, grad_output: Tensor, grad_input: Tensor) -> None:
    transposed = [axis.transposed() for axis in problem.axes]
    for box in boxes(grad_input.shape):
        sums = np.zeros(grad_input[box].shape)
        for gradients, outputs, is_new in real_patches(transposed, grad_output, box):
            sums += np.where(is_new, gradients.astype(np.float64) / divisors_at(problem, outputs), 0).sum(2)
        grad_input[box] = sums
