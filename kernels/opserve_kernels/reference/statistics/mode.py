"""This module computes the commonest of a window's counted cells, and of equals the smallest."""

import numpy as np

from opserve_core.operators.problem import Problem

from ..patches import Tensor
from ..windows import sorted_windows, with_gaps


def solve(problem: Problem, input: Tensor, output: Tensor) -> None:
    for box, cells, counts in sorted_windows(problem, input, output.shape):
        rank = np.arange(cells.shape[2]).reshape(-1, 1, 1, 1)
        run_starts = np.maximum.accumulate(np.where(cells != np.roll(cells, 1, 2), rank, 0), 2)
        longest = np.where(rank < counts, rank - run_starts, -1).argmax(2, keepdims=True)
        output[box] = with_gaps(problem, np.take_along_axis(cells, longest, 2), counts)[:, :, 0]
