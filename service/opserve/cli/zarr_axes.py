"""The names of a Zarr array's axes: Zarr 3's own, xarray's in Zarr 2, and OME-Zarr's in a group around it."""

import re
from pathlib import Path
from typing import Any

from .description import SPELLINGS, Description
from .zarr_groups import groups_around

_XARRAY_NAMES = "_ARRAY_DIMENSIONS"
_LETTERS = {name + plural: letter for letter, names in SPELLINGS.items() for name in names for plural in ("", "s")}


def _ome_names(path: Path) -> list[str] | None:
    for folder, group in groups_around(path).items():
        for pyramid in group.attrs.get("ome", group.attrs).get("multiscales", ()):
            if any(folder / level["path"] == path for level in pyramid.get("datasets", ())):
                # Version 0.3 lists bare names, and earlier ones always have these five.
                return [axis["name"] if isinstance(axis, dict) else axis for axis in pyramid.get("axes", "tczyx")]
    return None


def _letter(name: str | None) -> str:
    """By its first word that is known, so that `valid_time` is a time."""
    return next((_LETTERS[word] for word in re.findall("[a-z]+", str(name).lower()) if word in _LETTERS), "Q")


def described(array: Any, path: Path) -> Description:
    names = getattr(array.metadata, "dimension_names", None) or array.attrs.get(_XARRAY_NAMES) or _ome_names(path)
    if not names or len(names) != array.ndim:
        return Description()
    axes = "".join(map(_letter, names))
    return Description(axes if axes.strip("Q") else None, tuple(names))


def naming_options(description: Description, zarr_format: int) -> dict[str, Any]:
    """Arguments for `zarr.create_array`."""
    names = description.names
    if not names:
        return {}
    if zarr_format == 3:
        return {"dimension_names": names}
    return {"attributes": {_XARRAY_NAMES: [name or f"dim_{at}" for at, name in enumerate(names)]}}
