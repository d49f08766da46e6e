"""The first of a window's greatest cells, or its last NaN."""

from collections.abc import Callable
from functools import partial

import numpy as np

from opserve_core.problem import Problem

from ..patches import Tensor, boxes, real_patches


def pick(
    first_best: Callable[..., Tensor], problem: Problem, input: Tensor, output: Tensor, indices: Tensor | None = None
) -> None:
    """`first_best` is `np.argmax` or `np.argmin`."""
    _, height, width = problem.axes
    for box in boxes(output.shape):
        best = where = None
        for patches, (z, y, x), _ in real_patches(problem.axes, input, box):  # a repeat changes no extreme
            flat = np.broadcast_to((z * height.size + y) * width.size + x, patches.shape)
            if best is not None and where is not None:
                patches, flat = np.concatenate([best, patches], 2), np.concatenate([where, flat], 2)
            winner = first_best(patches, 2, keepdims=True)
            is_nan = patches != patches
            if is_nan.any():
                last_nan = patches.shape[2] - 1 - is_nan[:, :, ::-1].argmax(2, keepdims=True)
                winner = np.where(is_nan.any(2, keepdims=True), last_nan, winner)
            best, where = np.take_along_axis(patches, winner, 2), np.take_along_axis(flat, winner, 2)
        output[box] = np.squeeze(np.asarray(best), 2)
        if indices is not None:
            indices[box] = np.squeeze(np.asarray(where), 2)


solve = partial(pick, np.argmax)
