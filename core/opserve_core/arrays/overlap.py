"""This module finds out whether writing to one array could change another, in memory or through a file."""

import contextlib
import mmap
from collections.abc import Hashable, Iterator
from itertools import product
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from .mapped_files import file_at, offsets_in_one_file
from .specs import Array

_EFFORT: Any = 100_000  # Exact overlap is NP-hard, so past this many steps the worst is assumed.
# These attributes lead from Dask's tasks and xarray's wrappers to the arrays inside them.
_LINKS = ("args", "value", "_variable", "_data", "array", "_array")


def _placed_at(address: int, array: Array) -> NDArray[Any]:
    """Return an array with the same layout at another address, for comparing addresses. It must never be read."""
    layout = {"shape": array.shape, "strides": array.strides, "typestr": f"|V{array.itemsize}"}
    return np.asarray(SimpleNamespace(__array_interface__={"version": 3, "data": (address, True), **layout}))


def _in_memory(array: Array) -> NDArray[Any]:
    return array if isinstance(array, np.ndarray) else _placed_at(array.data.ptr, array)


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
    are_on_host = isinstance(target, np.ndarray) and isinstance(other, np.ndarray)
    if not (are_on_host and (offsets := offsets_in_one_file(target, other))):
        return False
    written, read = (mmap.PAGESIZE + offset for offset in offsets)  # NumPy refuses an address of 0.
    return _share_addresses(_placed_at(written, target), _placed_at(read, other))


def _stored_as(array: Any) -> Hashable | None:
    """Return a key that is equal for all handles of one HDF5 or Zarr array, or None for any other array."""
    if hasattr(type(array), "id") and hasattr(type(array), "file"):
        return hash(array.id)  # It comes from HDF5's number for the file, and the dataset's place in it.
    if hasattr(type(array), "store") and hasattr(type(array), "path"):
        store = array.store
        while hasattr(store, "_store"):  # This store only logs or caches another.
            store = store._store
        return file_at(Path(getattr(store, "root", None) or getattr(store, "path", None) or str(store), array.path))
    return None


def _virtual_sources(dataset: Any) -> Iterator[Any]:
    """Yield the datasets that one of HDF5's virtual datasets shows parts of. HDF5 takes a missing one for empty."""
    own = dataset.file
    for path, name in {(source.file_name, source.dset_name) for source in dataset.virtual_sources()}:
        beside = Path(own.filename).parent / path
        with contextlib.suppress(OSError, KeyError):
            yield (own if path == "." else type(own)(beside if beside.exists() else path, "r"))[name]


def _holders(array: Any) -> Iterator[Any]:
    """Yield the arrays that hold its cells: itself, or those that a Dask, xarray or virtual array reads."""
    waiting, seen = [array], {}
    while waiting:
        stored = _stored_as(value := waiting.pop())
        if (key := (stored, id(value) if stored is None else None)) in seen:
            continue
        seen[key] = value  # It is kept, so that its id is not used again.
        if hasattr(type(value), "strides") or stored is not None:
            yield value
            if getattr(value, "is_virtual", False):
                waiting += _virtual_sources(value)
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
    """Return whether writing to `target` could change `other`."""
    if type(target) is type(other) is np.ndarray and target.flags.owndata and other.flags.owndata:
        return target is other and bool(target.size)  # This is the usual case, and the cheapest to settle.
    if hasattr(target, "strides") and hasattr(other, "strides"):
        return _strided_overlap(target, other)
    return target is other or any(_holders_overlap(*pair) for pair in product(_holders(target), _holders(other)))
