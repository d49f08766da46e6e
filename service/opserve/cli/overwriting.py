"""What replacing an output would lose, beyond the one array or file that the user named."""

import re
import zipfile
from collections.abc import Collection, Iterator, Mapping
from pathlib import Path
from typing import Any

from opserve_core.operators import OPERATORS

from .extras import library
from .zarr_groups import is_group, is_zarr

SIGNATURE = {"written_by": "opserve"}  # the attributes of a result that is put in a group
OWN_ATTRIBUTES = "opserve_wrote"  # in a group's attributes, the names of the others that it was made with
LABELS = "labels"  # the group in an OME-Zarr image that holds its label images
ZARR_METADATA = ("zarr.json", ".zarray", ".zgroup", ".zattrs", ".zmetadata")
_CHUNK_NAME = re.compile(r"c|(c\.)?\d+(\.\d+)*")


def is_signed(array: Any) -> bool:
    return SIGNATURE.items() <= dict(array.attrs).items()


def _are_results(names: Collection[str]) -> bool:
    """Several results are known by their names, as an archive has no place for a signature."""
    return len(names) > 1 and any(set(names) <= set(operator.results) for operator in OPERATORS.values())


def lost_from_file(path: Path, members_read: Mapping[str, str | None]) -> list[str]:
    """Of a file that is an input too. `members_read` has each field's NAME, if it was given one."""
    if not zipfile.is_zipfile(path):
        return ["its other series"] if any(members_read.values()) else []
    with zipfile.ZipFile(path) as archive:
        names = [name.removesuffix(".npy") for name in archive.namelist()]
    are_all_read = set(names) == {member or field for field, member in members_read.items()}
    return [] if len(names) == 1 or (are_all_read and _are_results(names)) else names


def lost_from_zarr(path: Path, *, is_member: bool, may_lose_signed: bool) -> Iterator[Path]:
    """A lone array is what the user named, and so are the arrays in a group of nothing but one run's results."""
    if not is_zarr(path):
        yield path
        return
    zarr = library("zarr", extra="zarr")
    node = zarr.open(path, mode="r")
    entries = sorted(entry for entry in path.iterdir() if entry.name not in ZARR_METADATA)
    if isinstance(node, zarr.Array):
        if is_member and not (may_lose_signed and is_signed(node)):
            yield path
        else:
            yield from (entry for entry in entries if not _CHUNK_NAME.fullmatch(entry.name))
        return
    are_results = _are_results([entry.name for entry in entries])
    for entry in entries:
        if entry.name == LABELS and is_group(entry):  # whoever wrote them, a new image does not bring them back
            yield entry
        else:
            yield from lost_from_zarr(entry, is_member=not are_results, may_lose_signed=may_lose_signed)
    if set(node.attrs) - {OWN_ATTRIBUTES, *node.attrs.get(OWN_ATTRIBUTES, ())}:
        yield path / "attributes"
