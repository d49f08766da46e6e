"""This module computes the first of a window's greatest cells, or its last NaN."""

from collections.abc import Callable
from functools import partial

import numpy as np

from opserve_core.operators.problem import Problem

from ..patches import Tensor, boxes
from ..windows import has_too_few, window_patches, with_gaps


def pick(
    first_best: Callable[..., Tensor], problem: Problem, input: Tensor, output: Tensor, indices: Tensor | None = None
) -> None:
    """Pick each window's best cell. `first_best` is `np.argmax` or `np.argmin`."""
    for box in boxes(output.shape):
        best, counts = list[Tensor](), 0
        for patches in window_patches(problem, input, box):
            counts += patches.counted.sum(2)
            joined = [np.concatenate(pair, 2) for pair in zip(best, patches, strict=False)]
            cells, positions, counted = joined or patches[:3]
            # The first counted cell stands in for the others, which changes no extreme.
            first = counted.argmax(2, keepdims=True)
            winner = first_best(np.where(counted, cells, np.take_along_axis(cells, first, 2)), 2, keepdims=True)
            winner = np.maximum(winner, first)
            if (is_nan := counted & (cells != cells)).any():
                last_nan = cells.shape[2] - 1 - is_nan[:, :, ::-1].argmax(2, keepdims=True)
                winner = np.where(is_nan.any(2, keepdims=True), last_nan, winner)
            best = [np.take_along_axis(field, winner, 2) for field in (cells, positions, counted)]
        output[box] = with_gaps(problem, best[0][:, :, 0], counts)
        if indices is not None:
            indices[box] = np.where(has_too_few(problem, counts), -1, best[1][:, :, 0])


solve = partial(pick, np.argmax)
