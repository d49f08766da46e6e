"""Pooling."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from opserve_core.operators.avg_pool import AvgPool, Divisor
from opserve_core.operators.max_pool import MaxPool
from opserve_core.problem import Problem
from opserve_core.windows import Axis

from .patches import Box, Solver, Solvers, Tensor, boxes, tap_blocks


def _real_tap(axis: Axis, cell: Tensor, tap: Tensor) -> tuple[Tensor, Tensor]:
    """Where each window's n-th real tap is, and whether it has that many. Past the last, it repeats that one."""
    start = cell * axis.stride - axis.before
    first = np.where(start < 0, start % axis.dilation, start)
    end = np.minimum(start + axis.extent, axis.size)
    last_tap = (end - 1 - first) // axis.dilation
    return first + np.minimum(tap, last_tap) * axis.dilation, tap <= last_tap


def _real_patches(axes: Sequence[Axis], input: Tensor, box: Box) -> Iterator[tuple[Tensor, Tensor, Tensor]]:
    """For each block of taps that are not padding: the patches, their flat positions, and which are not repeats."""
    most_real_taps = [min(axis.kernel, -(-axis.size // axis.dilation)) for axis in axes]
    for cells, taps in tap_blocks(most_real_taps, box):
        (z, new_z), (y, new_y), (x, new_x) = map(_real_tap, axes, cells, taps)
        cut: tuple[Any, ...] = (*box[:2], z, y, x)
        patches = input[cut]
        flat = (z * axes[1].size + y) * axes[2].size + x
        yield patches, np.broadcast_to(flat, patches.shape), new_z & new_y & new_x


def max_pool(problem: Problem, input: Tensor, output: Tensor, indices: Tensor | None = None) -> None:
    for box in boxes(output.shape):
        best = where = None
        for patches, flat, _ in _real_patches(problem.axes, input, box):  # a repeat changes no maximum
            if best is not None and where is not None:
                patches, flat = np.concatenate([best, patches], 2), np.concatenate([where, flat], 2)
            winner = patches.argmax(2, keepdims=True)  # the first maximum
            is_nan = patches != patches
            if is_nan.any():
                last_nan = patches.shape[2] - 1 - is_nan[:, :, ::-1].argmax(2, keepdims=True)
                winner = np.where(is_nan.any(2, keepdims=True), last_nan, winner)
            best, where = np.take_along_axis(patches, winner, 2), np.take_along_axis(flat, winner, 2)
        output[box] = np.squeeze(np.asarray(best), 2)
        if indices is not None:
            indices[box] = np.squeeze(np.asarray(where), 2)


def _divisors(problem: Problem, outputs: Sequence[Tensor]) -> Tensor:
    """For the outputs at these coordinates."""
    fixed, counts_padding = Divisor(*problem.attributes)
    cells = np.array(1)
    for axis, output in zip(problem.axes, outputs, strict=True):
        start = output * axis.stride - axis.before
        low, high = (-axis.before, axis.size + axis.after) if counts_padding else (0, axis.size)
        cells = cells * (np.minimum(start + axis.extent, high) - np.maximum(start, low))
    return np.array(fixed) if fixed else cells


def _nearest_quotient(sums: Tensor, divisors: Tensor) -> Tensor:
    """Of integers, with ties to even."""
    quotient, rest = np.divmod(sums * np.sign(divisors), np.abs(divisors))
    short = np.abs(divisors) - rest
    return np.asarray(quotient + ((rest > short) | ((rest == short) & (quotient % 2 == 1))))


def avg_pool(problem: Problem, input: Tensor, output: Tensor) -> None:
    is_integer = input.dtype.kind in "iu"
    for box in boxes(output.shape):
        sums = np.zeros(output[box].shape, np.int64 if is_integer else np.float64)
        for patches, _, is_new in _real_patches(problem.axes, input, box):
            sums += np.where(is_new, patches.astype(sums.dtype), 0).sum(2)
        divisors = _divisors(problem, np.ogrid[box[2:]])
        if is_integer:
            limits = np.iinfo(output.dtype)
            output[box] = _nearest_quotient(sums, divisors).clip(limits.min, limits.max)
        else:
            output[box] = sums / divisors


SOLVERS: Solvers = {MaxPool: Solver(max_pool), AvgPool: Solver(avg_pool)}
