"""The lower middle of a window's counted cells, or NaN if one of them is."""

import numpy as np

from opserve_core.operators.problem import Problem
from opserve_core.statistics.ranks import Quantile

from ..patches import Tensor
from ..windows import sorted_windows, with_gaps


def solve(problem: Problem, input: Tensor, output: Tensor) -> None:
    q = problem.statistic.q if isinstance(problem.statistic, Quantile) else 0.5
    for box, cells, counts in sorted_windows(problem, input, output.shape):
        last = np.maximum(counts - 1, 0)
        medians, highest = (
            np.take_along_axis(cells, rank, 2) for rank in (np.floor(q * last).astype(last.dtype), last)
        )
        if (is_nan := highest != highest).any():
            medians[is_nan] = np.nan
        output[box] = with_gaps(problem, medians, counts)[:, :, 0]
