"""Reading tensors from files, and writing results."""

import contextlib
import os
import secrets
import shutil
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

from opserve_core.dtypes import BFLOAT16

from ..settings import flag
from . import images
from .usage import Mistake

Arrays: TypeAlias = Mapping[str, NDArray[Any]]

FILES_HELP = "A FILE is a .npy, .png or .tif; or a .npz: its only array, the one named like the flag, or FILE.npz:NAME."
ARCHIVE = ".npz"
SUFFIXES = (ARCHIVE, ".npy", *images.SUFFIXES)


class Loaded(NamedTuple):
    array: NDArray[Any]
    image_axes: str | None = None  # if the file says what they are


def suffix_of(text: str) -> str:
    return "." + text.lower().rpartition(".")[2]


def _member(archive: Any, asked: str | None, field: str) -> NDArray[Any]:
    name = asked or (archive.files[0] if len(archive.files) == 1 else field)
    if name not in archive.files:
        raise ValueError(f"it has no array {name!r}; add :NAME to pick one of {', '.join(archive.files[:20])}")
    if not isinstance(array := archive[name], np.ndarray):
        raise ValueError(f"its {name!r} is not an array")
    return array


def _read(text: str, field: str) -> Loaded:
    stem, picked, member = text.rpartition(".npz:")
    with open(os.path.expanduser(f"{stem}.npz" if picked else text), "rb") as file:
        if not picked and suffix_of(text) in images.SUFFIXES:
            return Loaded(*images.read(file, suffix_of(text)))
        # NumPy takes any other file for a pickle, and advises loading it as one.
        if not file.peek(6).startswith((b"\x93NUMPY", b"PK")):
            raise ValueError(
                "it is not a .npy or .npz file; write it with numpy.save, or as a .png or .tif (pickles are refused)"
            )
        loaded = np.load(file, allow_pickle=False)
        return Loaded(loaded if isinstance(loaded, np.ndarray) else _member(loaded, member if picked else None, field))


def load(text: str, field: str) -> Loaded:
    """The array that a flag names, in this machine's byte order."""
    try:
        array, image_axes = _read(text, field)
    except OSError as error:
        raise Mistake(f"{flag(field)} {text}: {error.strerror or error}") from None
    except Exception as error:  # the readers raise a dozen kinds for a damaged file
        cause = "it holds pickled objects, which are refused" if "allow_pickle" in str(error) else error
        raise Mistake(f"{flag(field)} {text}: {cause}") from None
    if array.dtype == "V2":  # the format has no name for bfloat16, so numpy.save writes it as two raw bytes
        array = array.view(BFLOAT16)
    return Loaded(array if array.dtype.isnative else array.astype(array.dtype.newbyteorder()), image_axes)


def _write(file: BinaryIO, suffix: str, arrays: Arrays, image_axes: str) -> None:
    if suffix == ARCHIVE:
        np.savez(file, allow_pickle=False, **arrays)
        return
    [array] = arrays.values()
    if suffix in images.SUFFIXES:
        images.write(file, suffix, array, image_axes)
    else:
        np.save(file, array, allow_pickle=False)


@contextlib.contextmanager
def saving(text: str) -> Iterator[Callable[[Arrays, str], None]]:
    """Yields the function that saves. A bad path fails before the work, and only a whole file replaces an old one."""
    if suffix_of(text) not in SUFFIXES:
        raise Mistake(f"--output {text}: end the name with .npz for all results, or with .npy, .png or .tif for one")
    target = Path(os.path.realpath(os.path.expanduser(text)))
    draft = target.with_name(f".opserve-{secrets.token_hex(8)}")

    @contextlib.contextmanager
    def blaming_the_path() -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise Mistake(f"--output {text}: {error.strerror or error}") from None

    def save(arrays: Arrays, image_axes: str) -> None:
        with blaming_the_path():
            if target.exists():
                shutil.copymode(target, draft)
            with draft.open("wb") as file:
                _write(file, suffix_of(text), arrays, image_axes)
                file.flush()
                os.fsync(file.fileno())
            draft.replace(target)

    with blaming_the_path():
        if target.exists() and not target.is_file():
            raise OSError("it is not an ordinary file")
        draft.touch(exist_ok=False)
    try:
        yield save
    finally:
        draft.unlink(missing_ok=True)
