"""Reading tensors from files. A `.npy` and a Zarr array are opened, and read only when they are sliced."""

import contextlib
import functools
import io
import os
import re
import warnings
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Any

import numpy as np

from opserve_core.arrays.dtypes import BFLOAT16
from opserve_core.arrays.stored import spec_of
from opserve_core.errors import ArgumentError
from opserve_core.limits import flag
from opserve_core.operators.missing import checked_missing

from . import images, zarr_arrays
from .description import Image
from .extras import library
from .stored_arrays import ZarrArray
from .usage import Mistake
from .zarr_groups import is_zarr

FILES_HELP = (
    "A FILE is a .npy, .zarr, .png, .jpg or .tif. Of a .npz or a Zarr group, it is the only array or "
    "image, the one named like the flag, or FILE:NAME, which also picks one of a TIFF's series."
)
ARCHIVE, ARRAY, ZARR = ".npz", ".npy", ".zarr"
SUFFIXES = (ARCHIVE, ARRAY, ZARR, *images.FORMATS, *images.ONLY_READ)
_ARRAY_MAGIC, _ARCHIVE_MAGIC = b"\x93NUMPY", b"PK"
_CUT_SHORT = "greater than file size|input stream too small|unpack requires a buffer"  # by NumPy, libpng and tifffile


@contextlib.contextmanager
def blaming(culprit: str) -> Iterator[None]:
    """Around the use of one file, for which the libraries raise a dozen kinds of error."""
    try:
        yield
    except Exception as error:
        raise Mistake(f"{culprit}: {_cause(error)}") from None


def suffix_of(text: str) -> str:
    return "." + text.lower().rstrip("/").rpartition(".")[2]


def format_of(text: str) -> str | None:
    """One of `SUFFIXES`. GROUP.zarr/NAME is Zarr."""
    if suffix_of(text) in SUFFIXES:
        return suffix_of(text)
    return ZARR if any(suffix_of(folder.name) == ZARR for folder in Path(text).parents) else None


def path_and_member(text: str) -> tuple[str, str | None]:
    picked = re.fullmatch(r"(.*\.(?:npz|zarr|tiff?|btf))/?:(.*)", text, re.DOTALL | re.IGNORECASE)
    return (picked[1], picked[2]) if picked else (text, None)


def real_path(text: str) -> Path:
    return Path(os.path.realpath(os.path.expanduser(text)))


def _member_name(names: Collection[str], asked: str | None, field: str) -> str:
    name = asked or (next(iter(names)) if len(names) == 1 else field)
    if name not in names:
        raise ValueError(f"it has no array {name!r}; add :NAME to pick one of {', '.join(sorted(names)[:20])}")
    return name


def _open_zarr(path: Path, member: str | None, field: str) -> Any:
    zarr = library("zarr", extra="zarr")
    node = zarr.open(path, mode="r")
    if isinstance(node, zarr.Array) and member is None:
        return node
    found = node.members(max_depth=None) if isinstance(node, zarr.Group) else ()
    arrays = {name: array for name, array in found if isinstance(array, zarr.Array)}
    names = arrays if member or field in arrays or not arrays else zarr_arrays.main_arrays(node, arrays)
    return arrays[_member_name(names, member, field)]


def array_path(text: str, field: str) -> Path:
    """The folder of the Zarr array that a flag names."""
    name, member = path_and_member(text)
    return real_path(name) / str(_open_zarr(real_path(name), member, field).path)


def _read(text: str, field: str, keeps_indices: bool) -> Image:
    name, member = path_and_member(text)
    path = Path(os.path.expanduser(name))
    blamed = functools.partial(blaming, f"{flag(field)} {text}")
    if is_zarr(path):
        stored = _open_zarr(path, member, field)
        return Image(ZarrArray(stored, blamed), zarr_arrays.described(stored, real_path(name) / stored.path))
    with path.open("rb") as opened:
        file = opened if opened.seekable() else io.BufferedReader(io.BytesIO(opened.read()))
        if (start := file.peek(6)).startswith(images.MAGICS):
            return images.read(start, file, path if file is opened else None, member, keeps_indices, blamed)
        # NumPy takes any other file for a pickle, and advises loading it as one.
        if not start.startswith((_ARRAY_MAGIC, _ARCHIVE_MAGIC)):
            raise ValueError("it is not a .npy, .npz, .zarr, .png, .jpg or .tif (pickles are refused); save it as one")
        if start.startswith(_ARRAY_MAGIC):
            return Image(np.load(path, mmap_mode="r") if file is opened else np.load(file))
        archive = np.load(file, allow_pickle=False)
        member = _member_name(archive.files, member, field)
        if not isinstance(array := archive[member], np.ndarray):
            raise ValueError(f"its {member!r} is not an array")
        return Image(array)


def _cause(error: Exception) -> object:
    if isinstance(error, OSError):
        return error.strerror or error
    if type(error) is KeyError:
        return f"it is damaged, as it lacks {error}"
    if re.search("allow_pickle|Python objects", str(error)):
        return "it holds pickled objects, which are refused"
    return "it is cut short" if re.search(_CUT_SHORT, str(error)) else error


def _held(nodata: Any, array: Any) -> Any:
    """A missing value that no cell can have is none."""
    try:
        missing = checked_missing(nodata, None, spec_of(array).dtype)
    except ArgumentError:
        return None
    return missing and missing.nodata


def load(text: str, field: str, keeps_indices: bool = False) -> Image:
    """The array that a flag names. `Description` explains `keeps_indices`."""
    # NumPy warns of a header that Python 2 wrote.
    with blaming(f"{flag(field)} {text}"), warnings.catch_warnings(action="ignore", category=UserWarning):
        array, description = _read(text, field, keeps_indices)
    if isinstance(array, np.ndarray) and array.dtype == "V2":
        array = array.view(BFLOAT16)  # the format has no name for it, so numpy.save writes it as two raw bytes
    return Image(array, description._replace(nodata=_held(description.nodata, array)))
