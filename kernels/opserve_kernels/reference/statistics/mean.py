"""This module computes a window's sum over its divisor, and the gradient of that."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from opserve_core.arrays.dtypes import FLOAT_DTYPES, OVERFLOW_SCALE, Dtype
from opserve_core.operators.problem import Problem
from opserve_core.statistics.mean import Mean

from ..holes import off_nodata
from ..patches import Box, Tensor, boxes
from ..rounding import rounded, rounded_quotients
from ..windows import real_patches, window_patches, with_gaps


def divisors_at(problem: Problem, outputs: Sequence[Tensor]) -> Tensor:
    """Return the divisors of the outputs at these coordinates, for an average over a whole box with no cell missing."""
    fixed, counts_padding = problem.divisor
    if fixed:
        return np.array(fixed)
    cells = np.array(1)
    for axis, output in zip(problem.axes, outputs, strict=True):
        start, end = axis.bounds(output)
        low, high = (-axis.before, axis.size + axis.after) if counts_padding else (0, axis.size)
        cells = cells * (np.minimum(end, high) - np.maximum(start, low))
    return cells


def _divisors(problem: Problem, box: Box, counts: Any, in_padding: Any) -> Any:
    fixed, counts_padding = problem.divisor
    if fixed or not counts_padding or problem.padding_mode:
        return np.array(fixed) if fixed else np.maximum(counts, 1)
    if problem.footprint is None:  # The padding of a box was not visited.
        outputs = np.ogrid[box[2:]]
        in_padding = divisors_at(problem, outputs) - divisors_at(replace(problem, statistic=Mean()), outputs)
    return np.maximum(counts + in_padding, 1)


def _terms(cells: Tensor) -> list[Tensor]:
    """Return the arrays whose sums give a mean: the halves of integers, or floats and those floats scaled down."""
    if cells.dtype in FLOAT_DTYPES:
        wide = cells.astype(np.float64)
        return [wide, wide * OVERFLOW_SCALE]
    if cells.dtype.itemsize < 8:
        return [cells.astype(np.int64)]
    return [(cells & 0xFFFFFFFF).astype(np.int64), (cells >> 32).astype(np.int64)]


def _means(sums: Sequence[Tensor], divisors: Tensor, dtype: Dtype) -> Tensor:
    """Return the means in `dtype`, from the sums of the `_terms`."""
    if sums[0].dtype == np.float64:
        plain, scaled = sums
        return rounded(np.where(np.isfinite(plain), plain / divisors, scaled / divisors / OVERFLOW_SCALE), dtype)
    totals = sums[0] if len(sums) == 1 else sums[0].astype(object) + sums[1].astype(object) * 2**32
    return rounded_quotients(totals, divisors, dtype)


def solve(problem: Problem, input: Tensor, output: Tensor) -> None:
    for box in boxes(output.shape):
        sums, counts, in_padding = _terms(np.zeros(output[box].shape, input.dtype)), 0, 0
        for patches in window_patches(problem, input, box):
            terms = _terms(np.where(patches.counted, patches.cells, np.zeros((), input.dtype)))
            sums = [total + term.sum(2) for total, term in zip(sums, terms, strict=True)]
            counts, in_padding = counts + patches.counted.sum(2), in_padding + patches.in_padding.sum(2)
        means = _means(sums, _divisors(problem, box, counts, in_padding), output.dtype)
        if problem.missing:
            means = off_nodata(means, problem.missing.in_result)
        output[box] = with_gaps(problem, means, counts)


def solve_gradient(problem: Problem, grad_output: Tensor, grad_input: Tensor) -> None:
    transposed = [axis.transposed() for axis in problem.axes]
    for box in boxes(grad_input.shape):
        sums = np.zeros(grad_input[box].shape)
        for gradients, outputs, is_new in real_patches(transposed, grad_output, box):
            sums += np.where(is_new, gradients.astype(np.float64) / divisors_at(problem, outputs), 0).sum(2)
        grad_input[box] = sums
