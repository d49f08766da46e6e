"""This module finds the cells that a pooling's windows hold, and says which of them count."""

import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from opserve_core.arrays.dtypes import FLOAT_DTYPES
from opserve_core.geometry.windows import Axis
from opserve_core.operators.problem import Problem
from opserve_kernels.runtime.blocks import blocks

from .patches import BLOCK_CELLS, Box, Tensor, normalised, tap_blocks


def _real_tap(axis: Axis, cell: Tensor, tap: Tensor) -> tuple[Tensor, Tensor]:
    """Return where each window's n-th real tap is, and whether it has that many. Past the last, it repeats that one."""
    start, end = axis.bounds(cell)
    first = np.where(start < 0, start % axis.dilation, start)
    last_tap = (np.minimum(end, axis.size) - 1 - first) // axis.dilation
    position = first + np.minimum(tap, last_tap) * axis.dilation
    return position.clip(0, axis.size - 1), tap <= last_tap  # A gradient's window can be empty.


def real_patches(axes: Sequence[Axis], input: Tensor, box: Box) -> Iterator[tuple[Tensor, Sequence[Tensor], Tensor]]:
    """Yield each block of taps that are not padding: the patches, their coordinates, and which are not repeats."""
    most_real_taps = [min(axis.most_taps, -(-axis.size // axis.dilation)) for axis in axes]
    for cells, taps in tap_blocks(most_real_taps, box):
        (z, new_z), (y, new_y), (x, new_x) = map(_real_tap, axes, cells, taps)
        cut: tuple[Any, ...] = (*box[:2], z, y, x)
        yield normalised(input[cut]), (z, y, x), new_z & new_y & new_x


class Patches(NamedTuple):
    """Patches are some taps of a box of windows. Each field has, or broadcasts to, the cells' shape."""

    cells: Tensor
    positions: Tensor  # This is the flat position of the real cell that was read, or -1.
    counted: Tensor
    in_padding: Tensor  # These taps are under the footprint, but over padding that holds no cells.


def _every_tap(problem: Problem, input: Tensor, box: Box) -> Iterator[Patches]:
    """Yield every tap of windows that have a footprint or a padding mode."""
    mode, axes = problem.padding_mode, problem.axes
    for outputs, taps in tap_blocks([axis.kernel for axis in axes], box):
        taken: Any = True if problem.footprint is None else problem.footprint[tuple(taps)]
        is_real, at = np.array(True), []
        for axis, output, tap in zip(axes, outputs, taps, strict=True):
            position = output * axis.stride - axis.before + tap * axis.dilation
            taken = taken & (position < axis.size + axis.after)  # What ceil_mode adds is left out.
            cell = mode.copied_cell(position, axis.size)
            at.append(cell.clip(0, axis.size - 1))
            is_real = is_real & (cell == at[-1])
        cut: tuple[Any, ...] = (*box[:2], *at)
        cells = np.where(is_real, normalised(input[cut]), np.zeros((), input.dtype))
        positions = np.where(is_real, _flat(axes, *at), -1)
        yield Patches(cells, positions, taken & (is_real | bool(mode)), taken & ~is_real & (not mode))


def _flat(axes: Sequence[Axis], z: Tensor, y: Tensor, x: Tensor) -> Tensor:
    return np.asarray((z * axes[1].size + y) * axes[2].size + x)


def window_patches(problem: Problem, input: Tensor, box: Box) -> Iterator[Patches]:
    """Yield every counted cell of a pooling's windows, in scan order."""
    if problem.padding_mode or problem.footprint is not None:
        found = _every_tap(problem, input, box)
    else:  # A plain window may be nearly all padding, which is not visited.
        real = real_patches(problem.axes, input, box)
        found = (Patches(cells, _flat(problem.axes, *at), is_new, np.array(False)) for cells, at, is_new in real)
    for cells, positions, counted, in_padding in found:
        counted = counted & ~problem.missing.matches(cells) if problem.missing else counted
        yield Patches(*np.broadcast_arrays(cells, positions, counted, in_padding))


def has_too_few(problem: Problem, counts: Any) -> Any:
    return counts < (problem.missing.min_count if problem.missing else 0)


def with_gaps(problem: Problem, results: Tensor, counts: Any) -> Tensor:
    """Return the results, with `nodata` where a window counted too few cells."""
    if not problem.missing:
        return results
    return np.where(has_too_few(problem, counts), np.array(problem.missing.in_result.nodata, results.dtype), results)


def most_visited(problem: Problem) -> int:
    """Return the taps that `window_patches` gives for one window."""
    is_plain = not problem.padding_mode and problem.footprint is None
    return math.prod(min(axis.most_taps, axis.size) if is_plain else axis.kernel for axis in problem.axes)


def sorted_windows(problem: Problem, input: Tensor, shape: Sequence[int]) -> Iterator[tuple[Box, Tensor, Tensor]]:
    """Yield each box of outputs, its windows' cells with the counted ones first and in order, and their counts."""
    for box in blocks(shape, BLOCK_CELLS // most_visited(problem)):
        cells, _, counted, _ = (
            np.concatenate(field, 2) for field in zip(*window_patches(problem, input, box), strict=True)
        )
        wide = cells.astype(np.float64) if cells.dtype in FLOAT_DTYPES else cells
        order = np.lexsort((~np.signbit(wide), wide, ~counted), 2)  # This puts -0.0 before +0.0, and NaN last.
        yield box, np.take_along_axis(cells, order, 2), counted.sum(2, keepdims=True)
