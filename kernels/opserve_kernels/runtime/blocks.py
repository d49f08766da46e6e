"""This module cuts a shape into blocks, so that temporary arrays stay small whatever the tensor's size."""

from collections.abc import Iterator, Sequence

from opserve_core.arrays.specs import Array
from opserve_core.geometry.boxes import runs, slices_of

from .stopping import current_stop_flag

COPIED_CELLS = 1 << 20  # Copying so many takes a few milliseconds.


def blocks(shape: Sequence[int], cells: int) -> Iterator[tuple[slice, ...]]:
    """Yield boxes of 1 to `cells` cells that cover `shape` in row-major order, and check the stop flag before each."""
    for box in runs(shape, cells):
        current_stop_flag().check()
        yield slices_of(box)


def copy_in_blocks(target: Array, source: Array) -> None:
    """Copy an array, and check the stop flag every few milliseconds."""
    for box in blocks(target.shape, COPIED_CELLS):
        target[box] = source[box]
