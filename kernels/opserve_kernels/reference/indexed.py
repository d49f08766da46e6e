"""This module defines the operators that follow indices, which have been checked."""

import math
from collections.abc import Sequence

import numpy as np

from opserve_core.arrays.dtypes import sum_dtype
from opserve_core.operators.problem import Problem
from opserve_kernels.runtime.blocks import blocks

from .patches import BLOCK_CELLS, Box, Solver, Tensor, boxes, normalised


def _targets(indices: Tensor, box: Box, plane: Sequence[int]) -> tuple[Tensor, ...]:
    """Return the coordinates that a block of indices points at."""
    batch, channel, *_ = np.ogrid[box]
    return batch, channel, *np.unravel_index(np.ascontiguousarray(indices[box], np.int64), plane)


def unpool(problem: Problem, input: Tensor, indices: Tensor, output: Tensor) -> None:
    output[...] = 0
    for box in boxes(input.shape):
        # NumPy does not say which of several writes to one cell lands, so keep only the last.
        flat = np.ravel_multi_index(_targets(indices, box, output.shape[2:]), output.shape).ravel()[::-1]
        cells, last = np.unique(flat, return_index=True)
        output[np.unravel_index(cells, output.shape)] = normalised(input[box].ravel()[::-1][last])


def unpool_backward(problem: Problem, grad_output: Tensor, indices: Tensor, grad_input: Tensor) -> None:
    for box in boxes(indices.shape):
        grad_input[box] = normalised(grad_output[_targets(indices, box, grad_output.shape[2:])])


def pool_backward(problem: Problem, grad_output: Tensor, indices: Tensor, grad_input: Tensor) -> None:
    for planes in blocks(grad_input.shape[:2], BLOCK_CELLS // math.prod(grad_input.shape[2:])):
        sums = np.zeros(grad_input[planes].shape, sum_dtype(grad_input.dtype))
        for box in boxes(indices[planes].shape):
            np.add.at(sums, _targets(indices[planes], box, sums.shape[2:]), grad_output[planes][box].astype(sums.dtype))
        grad_input[planes] = sums


def solver_for(problem: Problem) -> Solver:
    if problem.family.indices_point_into == "grad_input":
        return Solver(pool_backward, 8 * math.prod(axis.size for axis in problem.axes))
    return Solver(unpool_backward if problem.family.is_gradient else unpool)
