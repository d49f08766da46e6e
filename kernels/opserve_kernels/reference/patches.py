"""Going through windows a block at a time.

Tensors are `(N, C, D, H, W)` here. A patch array is `(n, c, taps, d, h, w)`: some taps of a block of outputs.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

from opserve_core.windows import Axis
from opserve_kernels.runtime.blocks import blocks

Tensor: TypeAlias = NDArray[Any]
Box: TypeAlias = tuple[slice, ...]

BLOCK_CELLS = 1 << 16


class Solver(NamedTuple):
    solve: Callable[..., None]  # takes the problem, then its tensors by name
    held_bytes: int = 0  # beside one block's temporary arrays


def _cells(box: Box) -> int:
    return math.prod(part.stop - part.start for part in box)


def tap_blocks(kernel: Sequence[int], box: Box) -> Iterator[tuple[list[Tensor], list[Tensor]]]:
    """For each block of taps in scan order: the box's coordinates and the taps', broadcasting to (taps, d, h, w)."""
    cells = list(np.ogrid[box[2:]])
    for part in blocks(kernel, BLOCK_CELLS // _cells(box)):
        yield cells, [tap.reshape(-1, 1, 1, 1) for tap in np.mgrid[part]]


def boxes(shape: Sequence[int]) -> Iterator[Box]:
    return blocks(shape, BLOCK_CELLS // 8)


def normalised(values: Tensor) -> Tensor:
    """Any byte but 0 is true, and a result holds 1 for it."""
    return values.view(np.uint8) != 0 if values.dtype == bool else values


def _real_tap(axis: Axis, cell: Tensor, tap: Tensor) -> tuple[Tensor, Tensor]:
    """Where each window's n-th real tap is, and whether it has that many. Past the last, it repeats that one."""
    start, end = axis.bounds(cell)
    first = np.where(start < 0, start % axis.dilation, start)
    last_tap = (np.minimum(end, axis.size) - 1 - first) // axis.dilation
    position = first + np.minimum(tap, last_tap) * axis.dilation
    return position.clip(0, axis.size - 1), tap <= last_tap  # a gradient's window can be empty


def real_patches(axes: Sequence[Axis], input: Tensor, box: Box) -> Iterator[tuple[Tensor, Sequence[Tensor], Tensor]]:
    """For each block of taps that are not padding: the patches, their coordinates, and which are not repeats."""
    most_real_taps = [min(axis.most_taps, -(-axis.size // axis.dilation)) for axis in axes]
    for cells, taps in tap_blocks(most_real_taps, box):
        (z, new_z), (y, new_y), (x, new_x) = map(_real_tap, axes, cells, taps)
        cut: tuple[Any, ...] = (*box[:2], z, y, x)
        yield normalised(input[cut]), (z, y, x), new_z & new_y & new_x
