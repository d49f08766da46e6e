"""This module finds the file of which an array's memory is a map, and where in that file the array lies."""

import contextlib
import mmap
import os
import re
import sys
from collections.abc import Hashable
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

_MAPS = Path("/proc/self/maps")
# This matches a line about a file. A device's maps, such as a GPU's, may share an offset and yet be separate memory.
_MAP_OF_A_FILE = re.compile(rb"^(\w+)-(\w+) ...(.) (\w+) (\S+ \d+) +/(?!dev/(?!shm/))", re.MULTILINE)
_PRESENT, _OF_A_FILE = 1 << 63, 1 << 61  # These are bits of a page's entry in /proc/self/pagemap.


class Place(NamedTuple):
    file: Hashable  # It is equal for all of a file's names.
    offset: int  # The array's first element lies here.
    writes_to_file: bool  # A copy-on-write map does not.


def map_under(array: Any) -> "np.memmap[Any, Any] | None":
    """Return the whole memory map of which an array is a view, if it is a view of one."""
    while array is not None:
        if isinstance(array, np.memmap) and isinstance(array.base, mmap.mmap):
            return array
        array = array.obj if isinstance(array, memoryview) else getattr(array, "base", None)
    return None


def file_at(path: str | Path) -> Hashable:
    """Return a key that is equal for all of a file's names. What is not on a disk here has only its name."""
    try:
        status = os.stat(path)
    except OSError:
        return os.fspath(path)
    return status.st_dev, status.st_ino


def _is_numpys_own(array: Any) -> bool:
    while isinstance(array.base, np.ndarray):
        array = array.base
    return bool(array.flags.owndata)


def _is_private(address: int) -> bool:
    """Return whether an address is surely in no file.

    This takes one small read, where listing the maps of a process with PyTorch takes a thousand lines.
    """
    with contextlib.suppress(OSError), open("/proc/self/pagemap", "rb", buffering=0) as pages:
        pages.seek(address // mmap.PAGESIZE * 8)
        return int.from_bytes(pages.read(8), sys.byteorder) & (_PRESENT | _OF_A_FILE) == _PRESENT
    return False


def _place_by_kernel(array: NDArray[Any]) -> Place | None:
    address = array.ctypes.data
    for start, end, sharing, offset, file in _MAP_OF_A_FILE.findall(_MAPS.read_bytes()):
        if int(start, 16) <= address < int(end, 16):
            return Place(file, int(offset, 16) + address - int(start, 16), sharing == b"s")
    return None


def _place_by_numpy(array: NDArray[Any]) -> Place | None:
    if (whole := map_under(array)) is None or not whole.filename:
        return None
    return Place(file_at(whole.filename), whole.offset + array.ctypes.data - whole.ctypes.data, whole.mode != "c")


def offsets_in_one_file(target: NDArray[Any], other: NDArray[Any]) -> tuple[int, int] | None:
    """Return where each starts in their file, if writing to `target` changes a file that `other` maps too."""
    if _is_numpys_own(target) or _is_numpys_own(other):
        return None
    if map_under(target) is None and _is_private(target.ctypes.data):
        return None
    place_of = _place_by_kernel if _MAPS.exists() else _place_by_numpy  # Only Linux knows every library's maps.
    written = place_of(target)
    read = place_of(other) if written and written.writes_to_file else None
    return (written.offset, read.offset) if written and read and written.file == read.file else None
