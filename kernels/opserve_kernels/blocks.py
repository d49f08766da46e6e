"""Cutting a shape into blocks, so that temporary arrays stay small whatever the tensor's size."""

import itertools
from collections.abc import Iterator, Sequence

from .stopping import current_stop_flag
from .tensors import Array

COPIED_CELLS = 1 << 20  # a few milliseconds' worth


def blocks(shape: Sequence[int], cells: int) -> Iterator[tuple[slice, ...]]:
    """Boxes of at most `cells` cells (and at least one) that cover `shape` in row-major order, unless stopped."""
    cuts: list[range] = []
    for length in reversed(shape):
        step = max(1, min(length, cells))
        cuts.insert(0, range(0, length, step))
        cells = cells // step if step == length else 1
    for corner in itertools.product(*cuts):
        current_stop_flag().check()
        yield tuple(slice(at, min(at + cut.step, cut.stop)) for at, cut in zip(corner, cuts, strict=True))


def copy_in_blocks(target: Array, source: Array) -> None:
    """A copy that can be stopped."""
    for box in blocks(target.shape, COPIED_CELLS):
        target[box] = source[box]
