"""This module reads the text that names a file, or one array in it: FILE, FILE:NAME or GROUP.zarr/NAME."""

import contextlib
import os
import re
from pathlib import Path
from typing import NamedTuple, TypeAlias

from opserve_core.limits import flag

from .errors import about_file

PathText: TypeAlias = str | os.PathLike[str]

ZARR = ".zarr"
_WITH_MEMBER = re.compile(r"(.*\.(?:npz|zarr|tiff?|btf))/?:(.*)", re.DOTALL | re.IGNORECASE)


def suffix_of(name: str) -> str:
    """Return the end of a name from its last dot, in lower case."""
    return "." + name.lower().rstrip("/").rpartition(".")[2]


class Address(NamedTuple):
    """An address is what the user typed for one input, or for the output."""

    field: str
    text: str
    may_pick: bool = True  # Whether it may end in :NAME. That of a file to write may not.

    @property
    def _parts(self) -> tuple[str, str | None]:
        picked = _WITH_MEMBER.fullmatch(self.text)
        return (picked[1], picked[2]) if picked and self.may_pick else (self.text, None)

    @property
    def given_path(self) -> Path:
        """Return the file's path as it was given. Its side files lie beside this one."""
        return Path(os.path.expanduser(self._parts[0])).absolute()

    @property
    def path(self) -> Path:
        """Return the file's path without links."""
        return Path(os.path.realpath(self.given_path))

    @property
    def member(self) -> str | None:
        """Return the NAME of FILE:NAME."""
        return self._parts[1]

    @property
    def suffix(self) -> str:
        return suffix_of(self._parts[0])

    @property
    def is_in_zarr(self) -> bool:
        """Return whether it has the form GROUP.zarr/NAME."""
        return any(suffix_of(folder.name) == ZARR for folder in Path(self._parts[0]).parents)

    @property
    def is_named_ome(self) -> bool:
        return Path(self.text.lower()).stem.endswith(".ome")

    def __str__(self) -> str:
        return f"{flag(self.field)} {self.text}"

    def errors(self) -> contextlib.AbstractContextManager[None]:
        """Return a context in which any error is reported as this file's."""
        return about_file(str(self), self.field)
