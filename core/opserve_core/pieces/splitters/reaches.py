"""A reach is the part of an input that a piece takes along one axis, with any padding that is written out for it."""

import itertools
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from opserve_core.arrays.dtypes import Dtype
from opserve_core.geometry.boxes import Box, runs, slices_of
from opserve_core.geometry.padding_modes import PaddingMode

from ..pieces import Read

REBASED_CELLS = 1 << 15  # Indices are rebased this many at a time, so that the temporary arrays stay in the cache.


class _Stretch(NamedTuple):
    """A stretch is a part of a reach that is read in one go: the cells themselves, or one side's padding."""

    cells: range
    place: slice  # This is where it lies in the piece.
    picks: NDArray[Any] | None = None  # For padding, this says which of the cells each of its places copies.


class Reach(NamedTuple):
    positions: range  # They are counted along the whole input, and pass its ends where padding is written out.
    size: int  # This is the whole input's length.
    mode: PaddingMode = PaddingMode.NONE  # It says what lies past the ends. With no mode, zeros do.

    @property
    def is_inside(self) -> bool:
        return self.positions.start >= 0 and self.positions.stop <= self.size

    @property
    def is_whole(self) -> bool:
        return self.positions == range(self.size)

    def stretches(self) -> list[_Stretch]:
        """Return the parts that are read from the input. What they leave out is zeros."""
        start, end = self.positions.start, self.positions.stop
        real = range(max(start, 0), min(end, self.size))
        found = [_Stretch(real, slice(real.start - start, real.stop - start))] if real or self.is_inside else []
        if self.mode not in (PaddingMode.NONE, PaddingMode.ZEROS):
            for side in filter(None, (range(start, min(end, 0)), range(max(start, self.size), end))):
                copied = self.mode.copied_cell(np.arange(side.start, side.stop), self.size)
                cells = range(copied.min(), copied.max() + 1)
                found.append(_Stretch(cells, slice(side.start - start, side.stop - start), copied - cells.start))
        return found


def boxes_read(reaches: Sequence[Reach]) -> list[Box]:
    """Return the boxes that `read_reaches` reads."""
    return list(itertools.product(*([stretch.cells for stretch in reach.stretches()] for reach in reaches)))


def read_reaches(read: Read, name: str, reaches: Sequence[Reach], dtype: Dtype) -> NDArray[Any]:
    """Return a piece's part of an input, given a reach along each of its axes."""
    if all(reach.is_inside for reach in reaches):
        return read(name, tuple(reach.positions for reach in reaches))
    joined = np.zeros([len(reach.positions) for reach in reaches], dtype)
    for stretches in itertools.product(*(reach.stretches() for reach in reaches)):
        box, places, picks = zip(*stretches, strict=True)
        cells = read(name, box)
        for axis, picked in enumerate(picks):
            cells = cells if picked is None else cells.take(picked, axis)
        joined[places] = cells
    return joined


def rebase_indices(indices: NDArray[Any], spatial_reaches: Sequence[Reach]) -> None:
    """Turn indices into a piece's plane into indices into the whole plane, in place."""
    if not all(reach.is_whole for reach in spatial_reaches):
        for block in map(slices_of, runs(indices.shape, REBASED_CELLS)):
            indices[block] = _in_whole_plane(indices[block].astype(np.int64), spatial_reaches)


def _in_whole_plane(indices: NDArray[np.int64], reaches: Sequence[Reach]) -> NDArray[np.int64]:
    """Return the rebased indices. An index of -1 stays, and one that points into padding of zeros becomes -1."""
    is_cell, rebased, step = indices >= 0, np.zeros_like(indices), 1
    for reach in reversed(reaches):
        outer = indices // len(reach.positions)
        position = indices - outer * len(reach.positions) + reach.positions.start
        if not reach.is_inside:
            position = reach.mode.copied_cell(position, reach.size)
            is_cell &= (position >= 0) & (position < reach.size)
        rebased += position * step
        indices, step = outer, step * reach.size
    return np.where(is_cell, rebased, -1)
