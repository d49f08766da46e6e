"""The Zarr groups that an array lies in."""

import warnings
from pathlib import Path
from typing import Any

from .extras import library


def is_zarr(path: Path) -> bool:
    return any((path / name).is_file() for name in ("zarr.json", ".zarray", ".zgroup"))


def open_group(path: Path) -> Any:
    """None for an array, and for anything that is not Zarr."""
    zarr = library("zarr", extra="zarr")
    node = zarr.open(path, mode="r") if is_zarr(path) else None
    return node if isinstance(node, zarr.Group) else None


def is_group(path: Path) -> bool:
    return open_group(path) is not None


def arrays_beside(path: Path) -> dict[str, Any]:
    """The others in its group."""
    if (group := open_group(path.parent)) is None:
        return {}
    with warnings.catch_warnings(action="ignore"):  # that a draft is no part of the group
        return {name: array for name, array in group.arrays() if name != path.name}


def groups_around(path: Path) -> dict[Path, Any]:
    """From the nearest outwards."""
    groups = {}
    for folder in path.parents:
        if (group := open_group(folder)) is None:
            break
        groups[folder] = group
    return groups


def refresh_listings(path: Path) -> None:
    """A group may keep a list of its members, as xarray's do. Readers then see nothing that the list lacks."""
    for folder, group in groups_around(path).items():
        if group.metadata.consolidated_metadata is not None:
            with warnings.catch_warnings(action="ignore"):  # that such lists are not yet a part of Zarr 3
                library("zarr", extra="zarr").consolidate_metadata(folder)
