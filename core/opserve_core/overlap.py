"""Whether writing to one array could change another, in memory or through a file that both have open."""

import mmap
import os
from collections.abc import Hashable, Iterator
from itertools import product
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from .tensors import Array

_EFFORT: Any = 100_000  # exact overlap is NP-hard; past this many steps, assume the worst
_LINKS = ("args", "value", "_variable", "_data", "array", "_array")  # from Dask's tasks and xarray's wrappers, inward


def map_under(array: Any) -> "np.memmap[Any, Any] | None":
    """The whole memory map, of which this may be a view."""
    while array is not None:
        if isinstance(array, np.memmap) and isinstance(array.base, mmap.mmap):
            return array
        array = array.obj if isinstance(array, memoryview) else getattr(array, "base", None)
    return None


def _file_at(path: str | Path) -> Hashable:
    """Equal for all of a file's names. What is not on a disk here has only its name."""
    try:
        status = os.stat(path)
    except OSError:
        return os.fspath(path)
    return status.st_dev, status.st_ino


def _placed_at(address: int, array: Array) -> NDArray[Any]:
    """An array with its layout, to compare addresses with. It must never be read."""
    layout = {"shape": array.shape, "strides": array.strides, "typestr": f"|V{array.itemsize}"}
    return np.asarray(SimpleNamespace(__array_interface__={"version": 3, "data": (address, True), **layout}))


def _in_memory(array: Array) -> NDArray[Any]:
    return array if isinstance(array, np.ndarray) else _placed_at(array.data.ptr, array)


def _in_file(array: NDArray[Any], whole: "np.memmap[Any, Any]") -> NDArray[Any]:
    """As if its file were mapped at the first page, since NumPy takes no address of 0."""
    return _placed_at(mmap.PAGESIZE + whole.offset + array.ctypes.data - whole.ctypes.data, array)


def _share_addresses(first: NDArray[Any], second: NDArray[Any]) -> bool:
    try:
        return np.shares_memory(first, second, max_work=_EFFORT)
    except np.exceptions.TooHardError:
        return True


def _strided_overlap(target: Array, other: Array) -> bool:
    if not (target.size and other.size):
        return False
    if _share_addresses(_in_memory(target), _in_memory(other)):
        return True
    written = map_under(target)
    if written is None or written.mode == "c" or (read := map_under(other)) is None:  # "c" never writes to its file
        return False
    is_one_file = written.filename and read.filename and _file_at(written.filename) == _file_at(read.filename)
    return bool(is_one_file) and _share_addresses(_in_file(target, written), _in_file(other, read))


def _stored_as(array: Any) -> Hashable | None:
    """Equal for all handles of one array of HDF5's or Zarr's."""
    if hasattr(type(array), "id") and hasattr(type(array), "file"):
        return hash(array.id)  # HDF5's number for the file, and the dataset's place in it
    if hasattr(type(array), "store") and hasattr(type(array), "path"):
        store = array.store
        while hasattr(store, "_store"):  # one that logs or caches another
            store = store._store
        return _file_at(Path(getattr(store, "root", None) or getattr(store, "path", None) or str(store), array.path))
    return None


def _holders(array: Any) -> Iterator[Any]:
    """The arrays that hold its cells: itself, or those that a Dask or xarray array reads."""
    waiting, seen = [array], {}
    while waiting:
        if id(value := waiting.pop()) in seen:
            continue
        seen[id(value)] = value  # kept, so that its id is not used again
        if hasattr(type(value), "strides") or _stored_as(value) is not None:
            yield value
        elif hasattr(type(value), "__dask_graph__") and (graph := value.__dask_graph__()) is not None:
            waiting += graph.values()
        elif isinstance(value, list | tuple):
            waiting += value
        else:
            waiting += (getattr(value, link, None) for link in _LINKS)


def _holders_overlap(target: Any, other: Any) -> bool:
    written, read = _stored_as(target), _stored_as(other)
    return _strided_overlap(target, other) if written is None and read is None else written == read


def overlaps(target: Array, other: Array) -> bool:
    """Whether writing to `target` could change `other`."""
    if hasattr(target, "strides") and hasattr(other, "strides"):
        return _strided_overlap(target, other)
    return target is other or any(_holders_overlap(*pair) for pair in product(_holders(target), _holders(other)))
