"""This module finds holes and marks them, cell by cell."""

import numpy as np

from opserve_core.operators.missing import Missing
from opserve_core.operators.problem import Problem

from .patches import Tensor, boxes, normalised


def off_nodata(results: Tensor, missing: Missing) -> Tensor:
    """Move each result that equals `nodata` to the next value, so that data does not become a hole."""
    return np.where(missing.matches(results), np.array(missing.neighbour(results.dtype), results.dtype), results)


def find_holes(problem: Problem, input: Tensor, output: Tensor) -> None:
    assert problem.missing
    for box in boxes(output.shape):
        output[box] = problem.missing.matches(normalised(input[box]))


def mark_holes(problem: Problem, input: Tensor, output: Tensor, indices: Tensor | None = None) -> None:
    assert problem.missing
    in_result, multiplier = problem.missing.in_result, output.shape[1] // input.shape[1]
    for box in boxes(output.shape):
        cells = input[box[0], :, *box[2:]][:, np.r_[box[1]] // multiplier]
        is_hole = problem.missing.matches(normalised(cells))
        results = output[box] if in_result.keeps_holes else off_nodata(output[box], in_result)
        output[box] = np.where(is_hole, np.array(in_result.nodata, output.dtype), results)
        if indices is not None:
            indices[box] = np.where(is_hole, -1, indices[box])
