"""This module says what a format has to do."""

import contextlib
import os
from abc import ABC, abstractmethod
from collections.abc import Mapping
from pathlib import Path
from typing import Any, BinaryIO, ClassVar, NamedTuple

from opserve_core.images.image import Encoding, Image

from ..addresses import Address
from ..description import Product, Source
from ..raw_arrays import Scratch
from ..replacing import Changes


class Opening(NamedTuple):
    """This is what a format is given to read an input with."""

    address: Address
    file: BinaryIO | None  # It is None for a folder.
    is_pipe: bool
    resources: contextlib.ExitStack  # What is put here stays open until the run's cells have been read.
    scratch: Scratch | None


class Target(NamedTuple):
    """A target is an array in the new file, to be filled piece by piece."""

    array: Any
    encoding: Encoding


def side_files(path: Path) -> list[Path]:
    """Return the files beside a picture in which GDAL finds its georeferencing, its mask or its overviews."""
    ends = (".aux.xml", ".ovr", ".ovr.aux.xml", ".msk", ".msk.ovr", ".msk.aux.xml", ".aux", "w")
    own = [path.with_name(path.name + spelling) for end in ends for spelling in (end, end.upper())]
    ends_of_stem = (f"{path.suffix[:2]}{path.suffix[-1:]}w", ".wld", ".rpb", "_rpc.txt")
    own += [path.with_name(path.stem + spelling) for end in ends_of_stem for spelling in (end.lower(), end.upper())]
    return [file for file in dict.fromkeys(own) if os.path.isfile(file)]


class Format(ABC):
    """A format reads one kind of file. An instance of it writes one output, by these methods in their order here."""

    suffixes: ClassVar[tuple[str, ...]]  # An output's name chooses its format.
    magics: ClassVar[tuple[bytes, ...]] = ()  # An input's first bytes choose its format.
    holds_several: ClassVar[bool] = False  # It can hold a call's several results.

    @classmethod
    @abstractmethod
    def read(cls, opening: Opening) -> Source:
        """Return what a file says, without reading the cells of a large one."""

    def __init__(self, address: Address) -> None:
        self.address, self.path = address, address.path
        self.lost: list[str] = []  # `create` names here what the inputs said and the output will not.

    @property
    def folder(self) -> Path:
        """Return the folder in which to make the temporary one."""
        return self.path.parent

    @property
    def locked_folder(self) -> Path:
        """Return the folder that runs with outputs in common all lock."""
        return self.path.parent

    def check_place(self) -> None:
        """Refuse a place that not even `overwrite` may replace."""
        if self.path.exists() and not self.path.is_file():
            raise OSError("it is not an ordinary file")

    def check_nothing_else_is_lost(self) -> None:  # noqa: B027 (a file holds only what the user named)
        """Refuse to replace more than what the output's name stands for."""

    @abstractmethod
    def create(self, products: Mapping[str, Product], new: Path, scratch: Scratch) -> dict[str, Target]:
        """Refuse what the format cannot hold, and return a target for each result that it takes piece by piece."""

    @abstractmethod
    def finish(self, results: Mapping[str, Image], new: Path) -> None:
        """Complete the file at `new`. It is given the results that had no target."""

    def commit(self, new: Path, changes: Changes) -> None:
        """Put the new file in the output's place."""
        changes.put(new, self.path)

    def name_of(self, result: str, count: int) -> str:
        """Return what a later command would call one of so many results."""
        return self.address.text

    def stored_shape(self, shape: tuple[int, ...]) -> tuple[int, ...]:
        return shape


class PictureFormat(Format):
    """A picture may have side files, which describe only the picture that they were made for."""

    def commit(self, new: Path, changes: Changes) -> None:
        for path in dict.fromkeys([self.path, self.address.given_path]):
            for old in side_files(path):
                if old.name.startswith(path.name) or not self._belongs_to_another(old, path):
                    changes.remove(old)
        for made in side_files(new):
            changes.put(made, self.path.with_name(made.name))
        changes.put(new, self.path)

    @staticmethod
    def _belongs_to_another(side_file: Path, path: Path) -> bool:
        """Return whether a file such as `a.wld` may be that of a picture with another suffix."""
        suffixes = {".tif", ".tiff", ".png", ".jpg", ".jpeg", ".jp2", ".ntf"}
        others = (path.with_suffix(spelling) for suffix in suffixes for spelling in (suffix, suffix.upper()))
        return any(other != path and other.exists() and side_file in side_files(other) for other in others)
