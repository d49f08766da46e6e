"""This module has arrays whose cells are worked out only where they are sliced."""

import sys
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import DTypeLike, NDArray

from opserve_core.arrays.stored import chunk_shape, is_stored, read_box, spec_of, write_box

Slices: TypeAlias = tuple[slice, ...]  # There is one for each axis, with a start and a stop.
Cells: TypeAlias = NDArray[Any]


class LazyArray:
    """A lazy array calls a function for each box that is read from it, or written to it."""

    def __init__(
        self,
        shape: Sequence[int],
        dtype: DTypeLike,
        chunks: Sequence[int] | None = None,
        *,
        read: Callable[[Slices], Cells] | None = None,
        write: Callable[[Slices, Cells], None] | None = None,
    ) -> None:
        self.shape, self.dtype = tuple(shape), np.dtype(dtype)
        self.chunks = None if chunks is None else tuple(chunks)
        self._read, self._write = read, write
        self.array: Any = None  # This is the array under it, if it has one, by which an overlap with it is found.

    def __getitem__(self, box: Slices) -> Cells:
        assert self._read is not None
        return self._read(box)

    def __setitem__(self, box: Slices, cells: Cells) -> None:
        assert self._write is not None
        self._write(box, cells)

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Cells:
        return np.asarray(self[whole(self.shape)], dtype)


def whole(shape: Sequence[int]) -> Slices:
    """Return the box that covers an array of this shape."""
    return tuple(slice(0, length) for length in shape)


def cells_in(array: Any, box: Slices) -> Cells:
    """Return a box of any array that can be sliced, in this machine's byte order."""
    return read_box(array, "input", box, spec_of(array).dtype, most_copied_bytes=sys.maxsize)


def derived(array: Any, dtype: DTypeLike, read: Callable[[Slices], Cells]) -> LazyArray:
    """Return a lazy array with the shape and the chunks of the array that `read` takes its cells from."""
    lazy = LazyArray(array.shape, dtype, chunk_shape(array), read=read)
    lazy.array = array
    return lazy


def is_dask(array: object) -> bool:
    return hasattr(array, "map_blocks") and not hasattr(array, "dims")


def transposed(array: Any, order: Sequence[int]) -> Any:
    """Return any array with its axes in another order, for reading or writing. A stored array is not read."""
    if list(order) == sorted(order):
        return array
    if not is_stored(array) or is_dask(array):
        return array.transpose(order)
    inverse, chunks = np.argsort(order).tolist(), chunk_shape(array)

    def read(box: Slices) -> Cells:
        return np.ascontiguousarray(cells_in(array, tuple(box[at] for at in inverse)).transpose(order))

    def write(box: Slices, cells: Cells) -> None:
        write_box(array, tuple(box[at] for at in inverse), cells.transpose(inverse))

    shape = [array.shape[at] for at in order]
    return LazyArray(shape, spec_of(array).dtype, chunks and [chunks[at] for at in order], read=read, write=write)
