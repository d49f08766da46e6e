"""This module has arrays that lie uncompressed in a file, such as a `.npy`, a plain TIFF, or a scratch file."""

import contextlib
import math
import os
import secrets
import shutil
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

from opserve_core.arrays.specs import TensorSpec
from opserve_core.arrays.stored import chunk_shape, write_box
from opserve_core.geometry.boxes import grid, slices_of
from opserve_core.images.lazy import Cells, Slices, cells_in
from opserve_core.pieces import sizing

from .errors import ErrorContext

LEAST_WRITTEN_BYTES = 32 << 10  # Shorter runs of neighbours are copied through a map.


def _start_empty(path: Path, spec: TensorSpec) -> int:
    with path.open("wb") as file:
        file.truncate(spec.nbytes)
    return 0


class RawArray:
    """A raw array is made in a new file. `start` writes whatever else the file holds, and says where the cells begin.

    The file is mapped only during a read or a write, since Windows neither renames nor removes a mapped file.
    """

    chunks = None

    def __init__(
        self, path: Path, spec: TensorSpec, errors: ErrorContext, start: Callable[[Path, TensorSpec], int] | None = None
    ) -> None:
        if spec.nbytes > (free_bytes := shutil.disk_usage(path.parent).free):
            raise OSError(f"the result takes {spec.nbytes} bytes, and the disk has {free_bytes} free")
        self._path, self._errors, self._is_output = path, errors, start is not None
        self.shape, self.dtype = spec.shape, spec.dtype
        self._offset, self._strides = (
            (start or _start_empty)(path, spec),
            TensorSpec(spec.shape, spec.dtype).byte_strides,
        )
        if hasattr(os, "posix_fallocate") and spec.nbytes:  # A disk that fills up under a map would kill the process.
            with path.open("r+b") as file:
                os.posix_fallocate(file.fileno(), 0, path.stat().st_size)

    def _map(self) -> Cells:
        return np.memmap(self._path, self.dtype, "r+", self._offset, self.shape)

    def __getitem__(self, box: Slices) -> Cells:
        return cells_in(self._map(), box)

    def __setitem__(self, box: Slices, cells: Cells) -> None:
        if cells.size:
            with self._errors():
                self._write(box, cells)
                if self._is_output and hasattr(os, "posix_fadvise"):
                    self._flush_before(box)

    def _write(self, box: Slices, cells: Cells) -> None:
        """Write long runs of neighbours to the file, which takes half as long as a fault for each page does."""
        whole = self._map()
        place, outer_axes = whole[box], 0
        while not place[(0,) * outer_axes].flags.c_contiguous:
            outer_axes += 1
        if place.nbytes <= LEAST_WRITTEN_BYTES * math.prod(place.shape[:outer_axes]):
            write_box(whole, box, cells)
            return
        origin = whole.ctypes.data - self._offset
        with self._path.open("r+b") as file:
            for run in np.ndindex(place.shape[:outer_axes]):
                file.seek(place[run].ctypes.data - origin)
                file.write(np.ascontiguousarray(cells[run]).reshape(-1).view(np.uint8).data)

    def _flush_before(self, box: Slices) -> None:
        """Start the disk's work on what is finished, and free its pages, which are quicker to reuse than new ones."""
        finished_bytes = 0
        for along, stride in zip(box, self._strides, strict=False):
            finished_bytes += along.start * stride
            if along.stop - along.start > 1:
                break
        if finished_bytes:
            with self._path.open("rb") as file:
                os.posix_fadvise(file.fileno(), 0, finished_bytes, os.POSIX_FADV_DONTNEED)


class Scratch:
    """Scratch space holds the arrays that only one run needs: in memory if they are small, or else in a folder."""

    def __init__(self, folder: Path, errors: ErrorContext = contextlib.nullcontext) -> None:
        self._folder, self._errors = folder, errors

    def has_room_for(self, nbytes: int) -> bool:
        return 2 * nbytes < shutil.disk_usage(self._folder).free

    def array(self, spec: TensorSpec) -> Any:
        if spec.nbytes <= sizing.PIECE_BYTES:
            return np.empty(spec.shape, spec.dtype)
        with self._errors():
            return RawArray(self._folder / f"scratch-{secrets.token_hex(8)}", spec, self._errors)


def copy_array(source: Any, target: Any) -> None:
    """Copy one array that can be sliced into another, in boxes that are whole chunks of the target."""
    lengths = [
        max(1, min(pair)) for pair in zip(chunk_shape(target) or [1] * len(target.shape), target.shape, strict=True)
    ]
    for at in reversed(range(len(lengths))):
        count = max(1, sizing.PIECE_BYTES // 4 // (math.prod(lengths) * target.dtype.itemsize))
        lengths[at] = max(1, min(lengths[at] * count, target.shape[at]))
    for box in map(slices_of, grid(target.shape, lengths)):
        target[box] = cells_in(source, box)
