"""Arrays in files, which are read or written a box at a time."""

import asyncio
import math
import os
import shutil
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np

from opserve_core.arrays.specs import TensorSpec
from opserve_core.arrays.stored import chunk_shape, write_box

from .extras import library
from .interrupts import uninterrupted

LEAST_WRITTEN_BYTES = 32 << 10

Blamed: TypeAlias = Callable[[], AbstractContextManager[None]]


class ZarrArray:
    """A damaged chunk, or a full disk, shows only in mid-run. `blamed` then says in which file.

    After such an error, Zarr's own event loop would go on with the other chunks. `asyncio.run` leaves nothing running.
    """

    def __init__(self, array: Any, blamed: Blamed) -> None:
        self._array = library("zarr", extra="zarr").AsyncArray(array.metadata, array.store_path)
        self._blamed = blamed
        self.shape, self.dtype, self.size = array.shape, array.dtype, array.size
        self.chunks, self.shards = array.chunks, array.shards

    def __getitem__(self, box: tuple[slice, ...]) -> Any:
        with self._blamed():
            return asyncio.run(self._array.getitem(box))

    def __setitem__(self, box: tuple[slice, ...], values: Any) -> None:
        with self._blamed(), uninterrupted():  # or Zarr's threads would write on, into a draft that was removed
            asyncio.run(self._array.setitem(box, values))

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Any:
        return np.asarray(self[()], dtype)


class Transposed:
    """Any array with its axes in another order. Unlike `np.transpose`, it leaves a stored one unread."""

    def __init__(self, array: Any, order: Sequence[int]) -> None:
        self.in_file, self._order, self._inverse = array, order, np.argsort(order)
        self.shape, self.dtype = tuple(array.shape[at] for at in order), array.dtype
        self.size, chunks = math.prod(self.shape), chunk_shape(array)
        self.chunks = chunks and tuple(chunks[at] for at in order)

    def __getitem__(self, box: tuple[slice, ...]) -> Any:
        return np.ascontiguousarray(self.in_file[tuple(box[at] for at in self._inverse)].transpose(self._order))

    def __setitem__(self, box: tuple[slice, ...], values: Any) -> None:
        self.in_file[tuple(box[at] for at in self._inverse)] = values.transpose(self._inverse)

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Any:
        return np.asarray(self[(slice(None),) * len(self.shape)], dtype)


def start_npy(path: Path, spec: TensorSpec) -> int:
    return np.lib.format.open_memmap(path, "w+", spec.dtype, spec.shape).offset


class NewRawArray:
    """Cells that lie uncompressed in a file, to be filled in row-major order of boxes.

    `start` makes the file, and says where they begin. What is finished goes to the disk while the work goes on.
    """

    chunks = None

    def __init__(self, path: Path, spec: TensorSpec, start: Callable[[Path, TensorSpec], int]) -> None:
        if spec.nbytes > (free_bytes := shutil.disk_usage(path).free):
            raise OSError(f"the result takes {spec.nbytes} bytes, and the disk has {free_bytes} free")
        self._path, self.shape, self.dtype = path, spec.shape, spec.dtype
        self._offset, self._strides = start(path, spec), TensorSpec(spec.shape, spec.dtype).byte_strides
        if hasattr(os, "posix_fallocate"):  # a disk that fills up under a map would kill the process
            with path.open("r+b") as file:
                os.posix_fallocate(file.fileno(), 0, path.stat().st_size)

    def _write(self, box: tuple[slice, ...], values: Any) -> None:
        """Long runs of neighbours are written to the file, which takes half as long as a fault for each page."""
        # Mapped only meanwhile, as Windows neither renames nor removes a file that is mapped.
        whole = np.memmap(self._path, self.dtype, "r+", self._offset, self.shape)
        place = whole[box]
        outer_axes = 0
        while not place[(0,) * outer_axes].flags.c_contiguous:
            outer_axes += 1
        if place.nbytes <= LEAST_WRITTEN_BYTES * math.prod(place.shape[:outer_axes]):
            write_box(whole, box, values)
            return
        origin = whole.ctypes.data - self._offset
        with self._path.open("r+b") as file:
            for run in np.ndindex(place.shape[:outer_axes]):
                file.seek(place[run].ctypes.data - origin)
                file.write(np.ascontiguousarray(values[run]).reshape(-1).view(np.uint8).data)

    def __setitem__(self, box: tuple[slice, ...], values: Any) -> None:
        self._write(box, values)
        finished_bytes = 0
        for along, stride in zip(box, self._strides, strict=False):
            finished_bytes += along.start * stride
            if along.stop - along.start > 1:
                break
        if finished_bytes and hasattr(os, "posix_fadvise"):
            # This starts the writing, and frees the pages that are written, which are quicker to reuse than new ones.
            with self._path.open("rb") as file:
                os.posix_fadvise(file.fileno(), 0, finished_bytes, os.POSIX_FADV_DONTNEED)
