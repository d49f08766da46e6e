"""This module fills every level of a pyramid from one reading of its input.

The input's boxes come depth first, so a level never has more than one unfinished box, whatever the input's size:

    level 0   | 1 | 2 | 4 | 5 |      The numbers give the order in which boxes are finished.
    level 1   |   3   |   6   |      A finished box is stored, and pooled into the one below it.
    level 2   |       7       |
"""

from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeAlias

import numpy as np

from opserve_core.geometry.boxes import Box, grid, shape_of
from opserve_core.images.lazy import Cells
from opserve_core.pieces.threads import run_in_order

from .levels import Level, boxes_within

Pool: TypeAlias = Callable[[Cells, Sequence[int]], Cells]  # It merges so many cells along each axis into one.


def _input_boxes(levels: Sequence[Level], lengths: Sequence[int], box: Box) -> Iterator[Box]:
    """Yield the input's boxes that make this box of the last level."""
    if len(levels) == 1:
        yield box
        return
    covered = tuple(
        range(along.start * step, min(along.stop * step, length))
        for along, step, length in zip(box, levels[-1].steps, levels[-2].shape, strict=True)
    )
    for part in boxes_within(covered, lengths):
        yield from _input_boxes(levels[:-1], lengths, part)


class _UnfinishedBox:
    """This box is filled part by part, starting with the part at its corner."""

    def __init__(self, corner: Sequence[int], lengths: Sequence[int], shape: Sequence[int], dtype: Any) -> None:
        self.box = tuple(
            range(start, min(start + length, end)) for start, length, end in zip(corner, lengths, shape, strict=True)
        )
        self.cells = np.empty(shape_of(self.box), dtype)
        self.cells_to_come = self.cells.size

    def fill(self, corner: Sequence[int], part: Cells) -> None:
        offsets = [start - along.start for start, along in zip(corner, self.box, strict=True)]
        self.cells[tuple(slice(at, at + length) for at, length in zip(offsets, part.shape, strict=True))] = part
        self.cells_to_come -= part.size


def fill_levels(
    levels: Sequence[Level],
    box_lengths: Sequence[int],
    read: Callable[[Box], Cells],
    pool: Pool,
    store: Callable[[int, Box, Cells], None],
) -> None:
    """Read, pool and store every box. `read` runs ahead on other threads, and `store` is given a level's number."""
    unfinished: dict[int, _UnfinishedBox] = {}

    def finish(box: Box, cells: Cells, number: int = 0) -> None:
        store(number, box, cells)
        if (below := number + 1) == len(levels):
            return
        level = levels[below]
        corner = [along.start // step for along, step in zip(box, level.steps, strict=True)]
        if below not in unfinished:
            unfinished[below] = _UnfinishedBox(corner, box_lengths, level.shape, cells.dtype)
        target = unfinished[below]
        target.fill(corner, pool(cells, level.steps))
        if not target.cells_to_come:
            del unfinished[below]
            finish(target.box, target.cells, below)

    last_boxes = grid(levels[-1].shape, box_lengths)
    run_in_order((box for last in last_boxes for box in _input_boxes(levels, box_lengths, last)), read, finish)
