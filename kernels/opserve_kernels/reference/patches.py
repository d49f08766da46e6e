"""This module goes through windows a block at a time.

Tensors are `(N, C, D, H, W)` here. A patch array is `(n, c, taps, d, h, w)`: some taps of a block of outputs.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

from opserve_kernels.runtime.blocks import blocks

Tensor: TypeAlias = NDArray[Any]
Box: TypeAlias = tuple[slice, ...]

BLOCK_CELLS = 1 << 16


class Solver(NamedTuple):
    solve: Callable[..., None]  # It takes the problem, and then its tensors by name.
    held_bytes: int = 0  # It holds these beside one block's temporary arrays.


def _cells(box: Box) -> int:
    return math.prod(part.stop - part.start for part in box)


def tap_blocks(kernel: Sequence[int], box: Box) -> Iterator[tuple[list[Tensor], list[Tensor]]]:
    """Yield the box's coordinates and those of each block of taps, in scan order. They broadcast to (taps, d, h, w)."""
    cells = list(np.ogrid[box[2:]])
    for part in blocks(kernel, BLOCK_CELLS // _cells(box)):
        yield cells, [tap.reshape(-1, 1, 1, 1) for tap in np.mgrid[part]]


def boxes(shape: Sequence[int]) -> Iterator[Box]:
    return blocks(shape, BLOCK_CELLS // 8)


def normalised(values: Tensor) -> Tensor:
    """Return the values with 1 for every true byte, which is any but 0."""
    return values.view(np.uint8) != 0 if values.dtype == bool else values
