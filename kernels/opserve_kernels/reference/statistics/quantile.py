"""A quantile is the counted cell at a given rank, or NaN if one of the cells is."""

import numpy as np

from opserve_core.operators.problem import Problem
from opserve_core.statistics.ranks import Quantile

from ..patches import Tensor
from ..windows import sorted_windows, with_gaps


def solve(problem: Problem, input: Tensor, output: Tensor) -> None:
    assert isinstance(problem.statistic, Quantile)
    q = problem.statistic.q
    for box, cells, counts in sorted_windows(problem, input, output.shape):
        last = np.maximum(counts - 1, 0)
        quantiles, highest = (
            np.take_along_axis(cells, rank, 2) for rank in (np.floor(q * last).astype(last.dtype), last)
        )
        if (is_nan := highest != highest).any():
            quantiles[is_nan] = np.nan
        output[box] = with_gaps(problem, quantiles, counts)[:, :, 0]
