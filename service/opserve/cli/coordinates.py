"""xarray's coordinates: arrays in a Zarr group that label the cells of others."""

import warnings
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from opserve_core.geometry.windows import Axis

from .description import Coordinate, Description, Spacing
from .extras import library
from .overwriting import SIGNATURE, is_signed
from .units import unit_named
from .zarr_groups import arrays_beside

XARRAY_NAMES = "_ARRAY_DIMENSIONS"
_OUTDATED = (XARRAY_NAMES, "_FillValue", "bounds", "GeoTransform", "actual_range", *SIGNATURE)


def axis_names(array: Any) -> tuple[str, ...]:
    return tuple(getattr(array.metadata, "dimension_names", None) or array.attrs.get(XARRAY_NAMES) or ())


def naming_options(names: tuple[str | None, ...], attributes: Mapping[str, Any], zarr_format: int) -> dict[str, Any]:
    """Arguments for `zarr.create_array`. In Zarr 2, xarray would take any fill value for the missing one."""
    if zarr_format == 3:
        return {"dimension_names": names or None, "attributes": dict(attributes)}
    if not names:
        return {"attributes": dict(attributes)}
    named = {XARRAY_NAMES: [name or f"dim_{at}" for at, name in enumerate(names)]}
    return {"attributes": {**attributes, **named}, "fill_value": None}


def names_of_coordinates(array: Any) -> list[str]:
    listed = (str(array.attrs.get(key, "")).split() for key in ("coordinates", "grid_mapping"))
    return [*filter(None, axis_names(array)), *(name for names in listed for name in names)]


def read(array: Any, path: Path) -> dict[str, Coordinate]:
    arrays = arrays_beside(path)
    return {
        name: Coordinate(
            axis_names(found),
            np.asarray(found[...]),
            {key: value for key, value in found.attrs.items() if key not in _OUTDATED},
        )
        for name in names_of_coordinates(array)
        if (found := arrays.get(name)) is not None and len(axis_names(found)) == found.ndim
    }


def spacing_of(coordinate: Coordinate) -> Spacing | None:
    """If it takes even steps."""
    values = coordinate.values
    if values.ndim != 1 or values.size < 2 or values.dtype.kind not in "iuf" or "scale_factor" in coordinate.attributes:
        return None
    steps = np.diff(values.astype(float))
    if not steps.mean() or not np.allclose(steps, steps.mean(), rtol=1e-2, atol=0):
        return None
    return Spacing(float(steps.mean()), float(values[0]), unit_named(coordinate.attributes.get("units")))


def pooled(coordinate: Coordinate, windows: Mapping[str | None, Axis]) -> Coordinate | None:
    """Its values at the windows' centres. Labels that are not numbers have none between two cells."""
    values = coordinate.values
    for at, name in enumerate(coordinate.axis_names):
        if (window := windows.get(name)) is None:
            continue
        step, first, _ = Spacing().pooled(window)
        centres, cells = first + step * np.arange(window.out), np.moveaxis(values, at, -1)
        if np.isin(centres, np.arange(window.size)).all():
            cells = cells[..., centres.astype(int)]
        elif values.dtype.kind in "iuf":
            below = np.clip(centres.astype(int), 0, max(window.size - 2, 0))
            low, high = (cells[..., places].astype(float) for places in (below, (below + 1) % window.size))
            cells = low + (high - low) * (centres - below)
        else:
            return None
        values = np.moveaxis(cells, -1, at)
    return coordinate._replace(values=values)


def spelled_out(description: Description, shape: tuple[int, ...]) -> Description:
    """With coordinates for the cells' sizes and the channels' names."""
    made = {}
    for at, name in enumerate(description.names):
        if name and (spacing := description.spacings.get(at)):
            values = spacing.origin + spacing.size * np.arange(shape[at])
            made[name] = Coordinate((name,), values, {"units": spacing.unit} if spacing.unit else {})
        elif name and description.channel_names and at == description.channel_axis:
            made[name] = Coordinate((name,), np.array(description.channel_names, "T"), {})
    spelled = description._replace(coordinates={**made, **description.coordinates}, spacings={})
    return spelled if description.channel_axis is None else spelled._replace(channel_names=())


def apart_from_others(description: Description, path: Path) -> Description:
    """For an array at `path`. A name that its group has for other values gets the array's name as a suffix."""
    others = arrays_beside(path)
    in_use = {name for array in others.values() for name in names_of_coordinates(array) if name != array.basename}
    renamed: dict[Any, str] = {}
    for name, coordinate in description.coordinates.items():
        new_name = name
        while new_name == path.name or (
            (there := others.get(new_name)) is not None
            and not np.array_equal(there[...], coordinate.values)
            and (new_name in in_use or not is_signed(there))
        ):
            renamed[name] = new_name = f"{new_name}_{path.name}"
    coordinates = {
        renamed.get(name, name): coordinate._replace(axis_names=tuple(renamed.get(n, n) for n in coordinate.axis_names))
        for name, coordinate in description.coordinates.items()
    }
    return description._replace(axis_names=tuple(renamed.get(n, n) for n in description.names), coordinates=coordinates)


def write(coordinates: Mapping[str, Coordinate], folder: Path) -> None:
    """Into a group, whose own arrays of these names are equal if opserve did not write them."""
    group = library("zarr", extra="zarr").open_group(folder, mode="r+", use_consolidated=False)
    for name, (names, values, attributes) in coordinates.items():
        if name not in group or is_signed(group[name]):
            options = naming_options(names, {**attributes, **SIGNATURE}, group.metadata.zarr_format)
            with warnings.catch_warnings(action="ignore"):  # that text as xarray stores it is not yet a part of Zarr 3
                group.create_array(name, data=values, overwrite=True, config={"write_empty_chunks": True}, **options)
