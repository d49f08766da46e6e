"""This module finds the groups that a Zarr array lies in, and their members."""

import contextlib
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from ...errors import library
from ...replacing import TEMPORARY_PREFIX, Changes

METADATA_FILES = ("zarr.json", ".zarray", ".zgroup", ".zattrs", ".zmetadata")
SIGNATURE = {"written_by": "opserve"}  # These are the attributes of a result that is put in a group.
OWN_ATTRIBUTES = "opserve_wrote"  # In a group's attributes, this lists the others that it was made with.


def zarr() -> Any:
    return library("zarr", extra="zarr")


def is_zarr(path: Path) -> bool:
    return any((path / name).is_file() for name in ("zarr.json", ".zarray", ".zgroup"))


def open_node(path: Path) -> Any:
    """Return the array or the group in a folder, as it is now and not as a list of members has it, or else None."""
    if not is_zarr(path):
        return None
    node = zarr().open(path, mode="r")
    is_listed = isinstance(node, zarr().Group) and node.metadata.consolidated_metadata is not None
    return zarr().open_group(path, mode="r", use_consolidated=False) if is_listed else node


def open_group(path: Path) -> Any:
    """Return the group in a folder, or None for an array and for anything that is not Zarr."""
    return node if (node := open_node(path)) is not None and isinstance(node, zarr().Group) else None


def is_signed(array: Any) -> bool:
    return SIGNATURE.items() <= dict(array.attrs).items()


def members(folder: Path) -> dict[str, Any]:
    """Return a group's arrays and groups by name."""
    paths = sorted(path for path in folder.iterdir() if not path.name.startswith(TEMPORARY_PREFIX))
    return {path.name: node for path in paths if (node := open_node(path)) is not None}


def arrays_beside(path: Path) -> dict[str, Any]:
    """Return the other arrays of the group that a folder lies in."""
    others = members(path.parent) if open_group(path.parent) is not None else {}
    return {name: node for name, node in others.items() if name != path.name and isinstance(node, zarr().Array)}


def groups_around(path: Path) -> dict[Path, Any]:
    """Return the groups that a folder lies in, from the nearest outwards."""
    groups = {}
    for folder in path.parents:
        if (group := open_group(folder)) is None:
            break
        groups[folder] = group
    return groups


def back_up_metadata(folder: Path, changes: Changes) -> None:
    for name in METADATA_FILES:
        changes.back_up(folder / name)


@contextlib.contextmanager
def keeping_listings_true(path: Path, changes: Changes) -> Iterator[None]:
    """Bring up to date, after a change to a folder, the lists of members that groups around it keep.

    Readers trust such a list. While a member is replaced there is none, so that a crash cannot leave a false one.
    """
    groups = groups_around(path)
    listing = [
        folder for folder in groups if zarr().open_group(folder, mode="r").metadata.consolidated_metadata is not None
    ]
    for folder in listing:
        back_up_metadata(folder, changes)
        if path.exists() and groups[folder].metadata.zarr_format == 2:
            changes.remove(folder / ".zmetadata")
        elif path.exists():
            zarr().open_group(folder, mode="r+", use_consolidated=False).update_attributes({})
    yield
    with warnings.catch_warnings(action="ignore"):  # It warns that such lists are not yet a part of Zarr 3.
        for folder in listing:
            zarr().consolidate_metadata(folder)
