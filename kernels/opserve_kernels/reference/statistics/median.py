"""The lower middle of a window's counted cells, or NaN if one of them is."""

import numpy as np

from opserve_core.operators.problem import Problem

from ..patches import Tensor
from ..windows import sorted_windows, with_gaps


def solve(problem: Problem, input: Tensor, output: Tensor) -> None:
    for box, cells, counts in sorted_windows(problem, input, output.shape):
        last = np.maximum(counts - 1, 0)
        medians, highest = (np.take_along_axis(cells, rank, 2) for rank in (last // 2, last))
        if (is_nan := highest != highest).any():
            medians[is_nan] = np.nan
        output[box] = with_gaps(problem, medians, counts)[:, :, 0]
