"""Cutting a shape into blocks, so that temporary arrays stay small whatever the tensor's size."""

from collections.abc import Iterator, Sequence

from opserve_core.arrays.specs import Array
from opserve_core.geometry.boxes import runs, slices_of

from .stopping import current_stop_flag

COPIED_CELLS = 1 << 20  # a few milliseconds' worth


def blocks(shape: Sequence[int], cells: int) -> Iterator[tuple[slice, ...]]:
    """Boxes of at most `cells` cells (and at least one) that cover `shape` in row-major order, unless stopped."""
    for box in runs(shape, cells):
        current_stop_flag().check()
        yield slices_of(box)


def copy_in_blocks(target: Array, source: Array) -> None:
    """A copy that can be stopped."""
    for box in blocks(target.shape, COPIED_CELLS):
        target[box] = source[box]
