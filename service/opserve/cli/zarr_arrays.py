"""Finding a Zarr array, and what it says: Zarr's own names, xarray's conventions, and OME-Zarr's group around it."""

import base64
import re
import struct
from collections.abc import Collection
from pathlib import Path
from typing import Any

from . import coordinates, ome_zarr
from .description import SPELLINGS, Description
from .overwriting import SIGNATURE, is_signed
from .zarr_groups import is_zarr, open_group

_LETTERS = {name + plural: letter for letter, names in SPELLINGS.items() for name in names for plural in ("", "s")}
_FILL = "_FillValue"
GROUP_ATTRIBUTES = "group attributes"
_NOT_ATTRIBUTES = (coordinates.XARRAY_NAMES, _FILL, "coordinates", "actual_range", *SIGNATURE)


def main_arrays(group: Any, arrays: dict[str, Any]) -> Collection[str]:
    """The names of a group's arrays, without coordinates, an image's lesser levels, or results beside their input."""
    if (levels := ome_zarr.level_paths(group)) and levels[0] in arrays:
        return levels[:1]
    labels = {name for array in arrays.values() for name in coordinates.names_of_coordinates(array)}
    names = [name for name in arrays if name not in labels] or list(arrays)
    originals = [name for name in names if not is_signed(arrays[name])]
    return originals if len(originals) == 1 else names


def _letter(name: str | None) -> str:
    """By its first word that is known, so that `valid_time` is a time."""
    return next((_LETTERS[word] for word in re.findall("[a-z]+", str(name).lower()) if word in _LETTERS), "Q")


def _missing_value(array: Any, path: Path) -> Any:
    """Zarr's own fill value means unwritten. Only in Zarr 2 does xarray keep the missing value there."""
    value = array.attrs.get(_FILL, array.attrs.get("missing_value"))
    is_xarrays = coordinates.XARRAY_NAMES in array.attrs and is_zarr(path.parent)
    if array.metadata.zarr_format == 2 and is_xarrays and array.fill_value is not None:
        is_only_nan = value is not None and array.fill_value != array.fill_value
        return value if is_only_nan else array.fill_value.item()
    if isinstance(value, str):
        return struct.unpack("<d", base64.b64decode(value))[0] if value.endswith("=") else float(value)
    return value


def _has_group_attributes(path: Path) -> bool:
    group = open_group(path.parent)
    about_other_arrays = {"coordinates", *ome_zarr.NOT_ATTRIBUTES}
    return group is not None and bool(set(group.attrs) - about_other_arrays)


def described(array: Any, path: Path) -> Description:
    attributes = {key: value for key, value in array.attrs.items() if key not in _NOT_ATTRIBUTES}
    description = ome_zarr.described(path, attributes) or Description(
        axis_names=coordinates.axis_names(array),
        attributes=attributes,
        nodata=_missing_value(array, path),
        coordinates=coordinates.read(array, path),
        dropped=(GROUP_ATTRIBUTES,) if _has_group_attributes(path) else (),
    )
    if len(names := description.axis_names or ()) != array.ndim:
        return description._replace(axis_names=None, axes=None, spacings={}, coordinates={})
    kinds = description.axes or "Q" * len(names)
    axes = "".join(kind if kind != "Q" else _letter(name) for kind, name in zip(kinds, names, strict=True))
    description = description._replace(axes=axes if axes.strip("Q") else None)
    for at, name in enumerate(names):
        if (coordinate := description.coordinates.get(name or "")) is None:
            continue
        if at == description.channel_axis:
            description = description._replace(channel_names=tuple(map(str, coordinate.values.tolist())))
        elif spacing := coordinates.spacing_of(coordinate):
            description = description._replace(spacings={**description.spacings, at: spacing})
    return description


def array_options(description: Description, dtype: Any, zarr_format: int) -> dict[str, Any]:
    """Arguments for `zarr.create_array`."""
    attributes, nodata = dict(description.attributes), description.nodata
    if listed := [name for name in description.coordinates if name not in description.names]:
        attributes["coordinates"] = " ".join(listed)
    if nodata is not None and zarr_format == 3:
        attributes[_FILL] = base64.b64encode(struct.pack("<d", nodata)).decode() if dtype.kind == "f" else nodata
    options = coordinates.naming_options(description.names, attributes, zarr_format)
    return options if nodata is None else options | {"fill_value": nodata}
