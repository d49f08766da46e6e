"""This module pairs each file of a folder with its output in another."""

import os
from collections.abc import Callable, Iterator
from typing import NamedTuple

from opserve_core.errors import ArgumentError

from .addresses import ZARR, Address
from .errors import FileError
from .formats import format_named_by
from .formats.base import side_files
from .formats.pictures import Jpeg
from .formats.zarr.groups import is_zarr
from .running import Written


def is_folder_of_files(address: Address) -> bool:
    return address.path.is_dir() and not is_zarr(address.path) and address.suffix != ZARR


class Folder(NamedTuple):
    """This is the work on a folder: each input with its output, and the names of what is passed by."""

    pairs: list[tuple[Address, Address]]
    others: list[str]

    @classmethod
    def of(cls, input: Address, output: Address) -> "Folder":
        """List a folder's files, and make the folder for their results."""
        with input.errors():
            paths = sorted(path for path in input.path.iterdir() if not path.name.startswith("."))
            known = [path for path in paths if format_named_by(Address(input.field, path.name, may_pick=False))]
            if not known:
                raise ValueError("it is a folder with no .npy, .npz, .zarr, .png, .jpg or .tif in it")
        with output.errors():
            if format_named_by(output) or is_zarr(output.path):
                raise ValueError(f"{input.text} is a folder, so its results need a folder too, which is not Zarr")
            output.path.mkdir(exist_ok=True)
        taken, pairs = {path.name.lower() for path in known}, []
        for path in known:
            name = path.name
            if path.suffix.lower() in Jpeg.suffixes:  # JPEG is only read.
                name = f"{name}.png" if (short := path.with_suffix(".png").name).lower() in taken else short
                taken.add(name.lower())
            texts = os.path.join(input.text, path.name), os.path.join(output.text, name)
            pairs.append((Address(input.field, texts[0], may_pick=False), output._replace(text=texts[1])))
        explained = {*known, *(file for path in known for file in side_files(path))}
        return cls(pairs, [path.name for path in paths if path not in explained])

    def run(self, run_one: Callable[[Address, Address], Written]) -> Iterator[Written | FileError]:
        """Yield what was written for each file, or why it failed. A bad file does not stop the others."""
        for input, output in self.pairs:
            try:
                yield run_one(input, output)
            except FileError as error:
                yield error
            except (ArgumentError, MemoryError) as error:
                yield FileError(f"{input}: {error}", getattr(error, "field", None))
