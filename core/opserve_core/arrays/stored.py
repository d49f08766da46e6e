"""This module reads and writes parts of arrays that may be larger than memory.

A stored array has a shape, a dtype and `chunks`, and is read only where it is sliced, as Zarr's and HDF5's are. A
memory map is an ordinary array, but copies to and from one leave none of its pages counted as the process's memory.
"""

import mmap
import os
import tempfile
from typing import Any

import numpy as np
from numpy.lib.array_utils import byte_bounds
from numpy.typing import NDArray

from .dtypes import Dtype
from .mapped_files import map_under
from .plain_values import to_numpy
from .specs import TensorSpec

MOST_MAPPED_BYTES = 64 << 20  # One copy reaches across at most this much of a file.
BYTES_MAPPED_TOGETHER = 2 << 20  # Touching one page may map this much of its neighbours too.


def is_stored(value: object) -> bool:
    """Return whether it is an array that is read only where it is sliced."""
    return hasattr(value, "chunks") and isinstance(getattr(value, "dtype", None), np.dtype)


def is_in_a_file(value: object) -> bool:
    """Return whether it is a stored array or a memory map."""
    return map_under(value) is not None if isinstance(value, np.ndarray) else is_stored(value)


def spec_of(array: Any) -> TensorSpec:
    """Describe an array as row-major and in this machine's byte order, whatever its own layout is."""
    return TensorSpec(array.shape, array.dtype if array.dtype.isnative else array.dtype.newbyteorder())


def chunk_shape(array: Any) -> tuple[int, ...] | None:
    """Return the shape of the equal chunks in which an array is read and written, if it has such."""
    chunks = getattr(array, "shards", None) or getattr(array, "chunks", None)
    return chunks if isinstance(chunks, tuple) and all(isinstance(length, int) for length in chunks) else None


def temporary_map(spec: TensorSpec) -> NDArray[Any]:
    """Return an array for a spec with no gaps, in a temporary file that is deleted with the array's last view."""
    order = np.argsort(np.negative(spec.strides), stable=True)
    with tempfile.TemporaryFile() as file:
        if hasattr(os, "posix_fallocate"):
            # A full disk is then an error here, and not a signal that kills the process at some later write.
            os.posix_fallocate(file.fileno(), 0, spec.nbytes)
        return np.memmap(file, spec.dtype, "w+", shape=tuple(spec.shape[at] for at in order)).transpose(
            np.argsort(order)
        )


def read_box(array: Any, field: str, box: tuple[slice, ...], dtype: Dtype, most_copied_bytes: int) -> NDArray[Any]:
    """Return a box of any array that can be sliced. A box of a map stays a view if it is past `most_copied_bytes`."""
    part = to_numpy(array[box], field)
    if (file := _releasable_map(array)) is None or part.nbytes > most_copied_bytes:
        return np.asarray(part, dtype)
    copy: NDArray[Any] = np.empty_like(part, dtype)
    _copy_and_release(copy, part, file, in_file=part)
    return copy


def write_box(array: Any, box: tuple[slice, ...], values: NDArray[Any]) -> None:
    """Write a box of any array that can be sliced."""
    if (file := _releasable_map(array)) is None:
        array[box] = values
    else:
        _copy_and_release(array[box], values, file, in_file=array[box])


def _releasable_map(array: Any) -> mmap.mmap | None:
    """Return the map under an array, unless it is copy-on-write, whose pages hold changes that are in no file."""
    whole: Any = map_under(array) if isinstance(array, np.ndarray) else None
    return whole.base if whole is not None and whole.mode != "c" and hasattr(mmap, "MADV_DONTNEED") else None


def _copy_and_release(target: NDArray[Any], source: NDArray[Any], file: mmap.mmap, in_file: NDArray[Any]) -> None:
    """Copy `source` to `target`, and release the pages of `in_file`, which is whichever of them lies in `file`."""
    low, high = byte_bounds(in_file)
    if in_file.size and high - low > MOST_MAPPED_BYTES:
        axis = int(np.argmax(np.abs(in_file.strides) * (np.array(in_file.shape) - 1)))
        for halves in zip(*(np.array_split(array, 2, axis) for array in (target, source, in_file)), strict=True):
            _copy_and_release(halves[0], halves[1], file, halves[2])
    elif in_file.size:
        target[...] = source
        origin = np.frombuffer(file, np.uint8).ctypes.data
        start = max(0, low - origin - BYTES_MAPPED_TOGETHER) // mmap.PAGESIZE * mmap.PAGESIZE
        file.madvise(mmap.MADV_DONTNEED, start, high - origin - start + BYTES_MAPPED_TOGETHER)
