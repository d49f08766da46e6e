"""This module computes a window's standard deviation, in three passes over its cells.

The first finds a cell to measure the others from, the second their mean, and the third their squared deviations.
"""

from collections.abc import Iterator
from typing import Any

import numpy as np

from opserve_core.arrays.dtypes import FLOAT_DTYPES
from opserve_core.operators.problem import Problem
from opserve_core.statistics.deviation import Deviation

from ..holes import off_nodata
from ..patches import Box, Tensor, boxes
from ..rounding import rounded
from ..windows import window_patches, with_gaps


def _differences(cells: Tensor, origins: Tensor) -> Tensor:
    """Subtract, in float64. That type does not hold every 64-bit integer, so those are subtracted first."""
    if cells.dtype in FLOAT_DTYPES or cells.itemsize < 8:
        return cells.astype(np.float64) - origins.astype(np.float64)
    distances = (np.maximum(cells, origins) - np.minimum(cells, origins)).view(np.uint64).astype(np.float64)
    return np.where(cells < origins, -distances, distances)


def _origins_and_counts(problem: Problem, input: Tensor, box: Box) -> tuple[Tensor, Tensor]:
    """Return each window's first counted cell, and how many it counts. Both keep an axis of taps."""
    origins: Any = np.zeros((), input.dtype)
    counts: Any = 0
    for cells, _, counted, _ in window_patches(problem, input, box):
        origins = np.where(counts > 0, origins, np.take_along_axis(cells, counted.argmax(2, keepdims=True), 2))
        counts = counts + counted.sum(2, keepdims=True)
    return origins, counts


def _variances(problem: Problem, input: Tensor, box: Box) -> tuple[Tensor, Tensor]:
    """Return the variances of a box of windows, and how many cells each counts."""
    assert isinstance(problem.statistic, Deviation)
    origins, counts = _origins_and_counts(problem, input, box)

    def measured_from(centres: Any) -> Iterator[Tensor]:
        for cells, _, counted, _ in window_patches(problem, input, box):
            yield np.where(counted, _differences(cells, origins) - centres, 0)

    means = sum(offsets.sum(2, keepdims=True) for offsets in measured_from(0)) / counts
    sums = squares = np.zeros(counts.shape)
    # Integers are measured from a whole number, so that their sums stay exact and a tie is rounded to even.
    for offsets in measured_from(means if input.dtype in FLOAT_DTYPES else np.rint(means)):
        sums, squares = sums + offsets.sum(2, keepdims=True), squares + (offsets**2).sum(2, keepdims=True)
    freedom = counts.astype(np.float64) - problem.statistic.ddof
    variances = np.where(freedom > 0, (counts * squares - sums**2) / (counts * freedom), np.nan)
    return variances[:, :, 0], counts[:, :, 0]


def solve(problem: Problem, input: Tensor, output: Tensor) -> None:
    for box in boxes(output.shape):
        variances, counts = _variances(problem, input, box)
        deviations = rounded(np.sqrt(np.maximum(variances, 0)), output.dtype)
        if problem.missing:
            deviations = off_nodata(deviations, problem.missing.in_result)
        output[box] = with_gaps(problem, deviations, counts)
