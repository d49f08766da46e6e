"""This package has one class for each format, in one table. Each format's own library says what a file means."""

import contextlib
import io
import warnings

from ..addresses import ZARR, Address
from ..description import Source
from ..raw_arrays import Scratch
from .base import Format, Opening
from .numpy_files import Npy, Npz
from .pictures import Jpeg, Png
from .tiff import Tiff
from .zarr import Zarr
from .zarr.groups import is_zarr

FORMATS: tuple[type[Format], ...] = (Npy, Npz, Zarr, Png, Jpeg, Tiff)
_BY_SUFFIX = {suffix: each for each in FORMATS for suffix in each.suffixes}


def format_named_by(address: Address) -> type[Format] | None:
    """Return the format that a name stands for, if it is one of a file of ours."""
    return _BY_SUFFIX.get(address.suffix) or (_BY_SUFFIX[ZARR] if address.is_in_zarr else None)


def read(address: Address, resources: contextlib.ExitStack, scratch: Scratch | None = None) -> Source:
    """Open an input, which is known by its content. Its cells can be read for as long as `resources` is open."""
    # Libraries warn of what they have dealt with, such as a header that Python 2 wrote.
    with address.errors(), warnings.catch_warnings(action="ignore"):
        if is_zarr(address.path):
            return Zarr.read(Opening(address, None, False, resources, scratch))
        opened = resources.enter_context(address.given_path.open("rb"))
        file = opened if opened.seekable() else io.BytesIO(opened.read())
        start = file.read(8)
        file.seek(0)
        for each in FORMATS:
            if start.startswith(each.magics):
                return each.read(Opening(address, file, file is not opened, resources, scratch))
        raise ValueError("it is not a .npy, .npz, .zarr, .png, .jpg or .tif (pickles are refused); save it as one")


def output_for(address: Address) -> Format:
    """Return the writer of an output, whose name chooses its format."""
    with address.errors():
        if (chosen := format_named_by(address)) is None:
            raise ValueError(
                "end the name with .npz, .zarr or .zarr/NAME for all results, or with .npy, .png or .tif for one"
            )
        return chosen(address)
