"""Whether writing to one array could change another, in memory or through a file that both have open."""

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

_EFFORT: Any = 100_000  # exact overlap is NP-hard; past this many steps, assume the worst
_LINKS = ("args", "value", "_variable", "_data", "array", "_array")  # from Dask's tasks and xarray's wrappers, inward


def _placed_at(address: int, array: Array) -> NDArray[Any]:
    """An array with its layout, to compare addresses with. It must never be read."""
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
    written, read = (mmap.PAGESIZE + offset for offset in offsets)  # as addresses, and NumPy takes none of 0
    return _share_addresses(_placed_at(written, target), _placed_at(read, other))


def _stored_as(array: Any) -> Hashable | None:
    """Equal for all handles of one array of HDF5's or Zarr's."""
    if hasattr(type(array), "id") and hasattr(type(array), "file"):
        return hash(array.id)  # HDF5's number for the file, and the dataset's place in it
    if hasattr(type(array), "store") and hasattr(type(array), "path"):
        store = array.store
        while hasattr(store, "_store"):  # one that logs or caches another
            store = store._store
        return file_at(Path(getattr(store, "root", None) or getattr(store, "path", None) or str(store), array.path))
    return None


def _virtual_sources(dataset: Any) -> Iterator[Any]:
    """The datasets that one of HDF5's virtual datasets shows parts of. HDF5 takes a missing one for empty."""
    own = dataset.file
    for path, name in {(source.file_name, source.dset_name) for source in dataset.virtual_sources()}:
        beside = Path(own.filename).parent / path
        with contextlib.suppress(OSError, KeyError):
            yield (own if path == "." else type(own)(beside if beside.exists() else path, "r"))[name]


def _holders(array: Any) -> Iterator[Any]:
    """The arrays that hold its cells: itself, or those that a Dask, xarray or virtual array reads."""
    waiting, seen = [array], {}
    while waiting:
        stored = _stored_as(value := waiting.pop())
        if (key := (stored, id(value) if stored is None else None)) in seen:
            continue
        seen[key] = value  # kept, so that its id is not used again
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
    """Whether writing to `target` could change `other`."""
    if type(target) is type(other) is np.ndarray and target.flags.owndata and other.flags.owndata:
        return target is other and bool(target.size)  # This is the usual case, and the cheapest to settle.
    if hasattr(target, "strides") and hasattr(other, "strides"):
        return _strided_overlap(target, other)
    return target is other or any(_holders_overlap(*pair) for pair in product(_holders(target), _holders(other)))
