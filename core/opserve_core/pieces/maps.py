"""Copies to and from a memory map, which leave none of the file's pages counted as the process's memory."""

import mmap
from typing import Any

import numpy as np
from numpy.lib.array_utils import byte_bounds
from numpy.typing import NDArray

from opserve_core.arrays.dtypes import Dtype
from opserve_core.arrays.mapped_files import map_under
from opserve_core.arrays.plain_values import to_numpy

MOST_MAPPED_BYTES = 64 << 20  # that one copy may reach across
BYTES_MAPPED_TOGETHER = 2 << 20  # touching one page may map its neighbours too


def _releasable_map(array: Any) -> mmap.mmap | None:
    """None also for a copy-on-write map, whose pages hold changes that are in no file."""
    whole: Any = map_under(array) if isinstance(array, np.ndarray) else None
    return whole.base if whole is not None and whole.mode != "c" and hasattr(mmap, "MADV_DONTNEED") else None


def _copy_and_release(target: NDArray[Any], source: NDArray[Any], file: mmap.mmap, in_file: NDArray[Any]) -> None:
    """`in_file` is whichever of the two lies in `file`."""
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


def read_box(array: Any, field: str, box: tuple[slice, ...], dtype: Dtype, most_copied_bytes: int) -> NDArray[Any]:
    """From any array that can be sliced."""
    part = to_numpy(array[box], field)
    if (file := _releasable_map(array)) is None or part.nbytes > most_copied_bytes:
        return np.asarray(part, dtype)
    copy: NDArray[Any] = np.empty_like(part, dtype)
    _copy_and_release(copy, part, file, in_file=part)
    return copy


def write_box(array: Any, box: tuple[slice, ...], values: NDArray[Any]) -> None:
    """Into any array that can be sliced."""
    if (file := _releasable_map(array)) is None:
        array[box] = values
    else:
        _copy_and_release(array[box], values, file, in_file=array[box])
