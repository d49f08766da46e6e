"""This module reads and writes labelled arrays through xarray: their names, coordinates, packing and missing values.

xarray opens only whole groups, and refuses one with a single array that it does not understand. So it is given a group
in memory, with the one array's metadata and that array's coordinates.
"""

import math
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from opserve_core.images import labelled
from opserve_core.images.axes import names_of
from opserve_core.images.image import Encoding, Image, held_values

from ...description import Channel, Description, Product, Spacing, channel_axis
from ...errors import library
from ...units import unit_named
from .groups import OWN_ATTRIBUTES, SIGNATURE, arrays_beside, open_group, zarr

NAMES = "_ARRAY_DIMENSIONS"  # This attribute names the axes in Zarr 2.
_MAIN = "opserve main array"
LINKS = ("coordinates", "grid_mapping")  # These attributes name other arrays of the group.


class Labels(NamedTuple):
    array: Any  # This is a `DataArray` with coordinates and attributes, whose cells are never read.
    bounds: Mapping[str, Any]  # These are the variables that say where each cell of a coordinate begins and ends.


def xarray() -> Any:
    return library("xarray", extra="zarr")


def axis_names(array: Any) -> tuple[str | None, ...]:
    names = tuple(getattr(array.metadata, "dimension_names", None) or array.attrs.get(NAMES) or ())
    return names if len(names) == array.ndim else ()


def names_of_coordinates(array: Any) -> list[str]:
    """Return the names of the arrays that would label this one's cells."""
    listed = (str(array.attrs.get(key, "")).replace(":", " ").split() for key in (*LINKS, "bounds"))
    return [*filter(None, axis_names(array)), *(name for names in listed for name in names)]


def says_something(array: Any) -> bool:
    return any(axis_names(array)) or not set(array.attrs).isdisjoint(labelled.ENCODING_ATTRIBUTES)


def naming_options(names: tuple[str | None, ...], attributes: Mapping[str, Any], zarr_format: int) -> dict[str, Any]:
    """Return `create_array`'s arguments for these names. In Zarr 2, xarray would take any fill value for missing."""
    if zarr_format == 3:
        return {"dimension_names": names if any(names) else None, "attributes": dict(attributes)}
    if not any(names):
        return {"attributes": dict(attributes)}
    return {"attributes": {**attributes, NAMES: _dimensions(names, len(names))}, "fill_value": None}


def _dimensions(names: tuple[str | None, ...], count: int) -> list[str]:
    given = names or (None,) * count
    return [name if name and name not in given[:at] else f"dim_{at}" for at, name in enumerate(given)]


def _coordinates_beside(array: Any, path: Path) -> dict[str, Any]:
    """Return the arrays of its group that label an array's cells, with their bounds."""
    lengths, others = dict(zip(axis_names(array), array.shape, strict=False)), arrays_beside(path)

    def fits(other: Any, spare_axes: int) -> bool:
        own = zip(axis_names(other), other.shape[: other.ndim - spare_axes], strict=False)
        return len(axis_names(other)) == other.ndim and all(lengths.get(name) == length for name, length in own)

    found = {name: others[name] for name in names_of_coordinates(array) if name in others and fits(others[name], 0)}
    bounds = (str(coordinate.attrs.get("bounds")) for coordinate in list(found.values()))
    return found | {name: others[name] for name in bounds if name in others and fits(others[name], 1)}


def opened_in_memory(arrays: Mapping[str, Any], zarr_format: int, main: Mapping[str, Any] | None = None) -> Any:
    """Return a dataset of some arrays, with their cells, and of an empty one that is made from `main`."""
    store = zarr().storage.MemoryStore()
    group = zarr().create_group(store, zarr_format=zarr_format)
    for name, array in arrays.items():
        options = naming_options(axis_names(array), array.attrs, zarr_format) | {"fill_value": array.fill_value}
        group.create_array(name, shape=array.shape, dtype=array.dtype, compressors=None, **options)[...] = array[...]
    if main:
        group.create_array(_MAIN, **main)
    decoding = {"decode_times": False, "decode_timedelta": False, "decode_coords": False}
    return xarray().open_zarr(store, chunks=None, consolidated=False, mask_and_scale={_MAIN: False}, **decoding)


def _spacing(coordinate: Any) -> Spacing | None:
    """Return a coordinate's steps, if they are even."""
    if coordinate.size < 2 or coordinate.dtype.kind not in "iuf":
        return None
    steps = np.diff(values := coordinate.values.astype(float))
    if not steps.mean() or not np.allclose(steps, steps.mean(), rtol=1e-2, atol=0):
        return None
    return Spacing(float(steps.mean()), float(values[0]), unit_named(coordinate.attrs.get("units")))


def read(array: Any, path: Path, cells: Any, description: Description) -> tuple[Image, Description]:
    """Return what an array means to xarray."""
    zarr_format, names, group = array.metadata.zarr_format, axis_names(array), open_group(path.parent)
    said = {key: value for key, value in array.attrs.items() if key not in (NAMES, *SIGNATURE)}
    # Zarr's own fill value means unwritten. Only in a group of Zarr 2 does xarray keep the missing value there.
    fill = {"fill_value": array.fill_value} if names and group is not None else {"fill_value": None}
    as_number = {"_FillValue": said.pop("_FillValue")} if isinstance(said.get("_FillValue"), int | float) else {}
    main = naming_options(tuple(_dimensions(names, array.ndim)), said, zarr_format) | fill
    beside = _coordinates_beside(array, path)
    dataset = opened_in_memory(beside, zarr_format, {"shape": array.shape, "dtype": array.dtype, **main})
    labels = dataset.set_coords(list(beside))[_MAIN].rename(path.name)
    image = labelled.image_of(labels, cells)
    own = held_values(as_number.values(), image.stored.dtype)
    labels.attrs = {**labels.attrs, **as_number}
    image = replace(image, missing=held_values([*own, *image.missing], image.stored.dtype))
    if not any(names):  # It is no array of xarray's, so only what it lists is missing.
        listed = held_values(labelled.missing_values(labels.attrs), image.stored.dtype)
        image = replace(image, axes=None, names=None, missing=listed, nan_is_missing=False)
    spacings = {at: _spacing(labels[name]) for at, name in enumerate(labels.dims) if name in labels.coords}
    channels = labels.coords.variables.get(labels.dims[at]) if (at := channel_axis(image.axes)) is not None else None
    spacings = {place: spacing for place, spacing in spacings.items() if spacing and place != at}
    mapping = labels.coords.variables.get(str(said.get("grid_mapping", "spatial_ref")))
    covered = {labels.dims[place] for place in (*spacings, at) if place is not None}
    group_attributes = set(group.attrs if group is not None else ()) - {
        "coordinates",
        "ome",
        "multiscales",
        "omero",
        OWN_ATTRIBUTES,
    }
    return image, replace(
        description,
        spacings=spacings,  # type: ignore[arg-type]
        crs=None if mapping is None else mapping.attrs.get("crs_wkt") or mapping.attrs.get("spatial_ref"),
        channels=() if channels is None else tuple(Channel(str(name)) for name in channels.values.tolist()),
        attributes={key: value for key, value in said.items() if key not in (*labelled.ENCODING_ATTRIBUTES, *LINKS)},
        native=Labels(labels, {name: dataset.variables[name].load() for name in beside if name not in labels.coords}),
        native_parts=(
            *(["coordinates"] if set(labels.coords) - covered else []),
            *(["group attributes"] if group_attributes else []),
        ),
    )


def coordinates_for(product: Product) -> tuple[dict[str, Any], list[str]]:
    """Return a result's coordinates as xarray's variables, and name those of the input's that it cannot have."""
    native, image, description = product.description.native, product.source.image, product.description
    if isinstance(native, Labels):
        moved: Any = labelled.coordinates_for(native.array, image, product.shape, product.result.grid)
        bounds = {
            name: native.bounds[name] for each in moved.values() if (name := each.attrs.get("bounds")) in native.bounds
        }
        return moved | bounds, [f"coordinate {name}" for name in native.array.coords if name not in moved]
    made = {}
    for at, name in enumerate(names_of(image)):
        if name and (spacing := description.spacings.get(at)):
            values = spacing.origin + spacing.size * np.arange(product.shape[at])
            made[name] = xarray().Variable(name, values, {"units": spacing.unit} if spacing.unit else {})
        elif name and at == channel_axis(image.axes) and any(channel.name for channel in description.channels):
            made[name] = xarray().Variable(name, np.array([channel.name for channel in description.channels], object))
    if description.crs and made:
        made["spatial_ref"] = xarray().Variable((), 0, dict.fromkeys(("crs_wkt", "spatial_ref"), description.crs))
    return made, []


def array_options(product: Product, encoding: Encoding, zarr_format: int, is_main: bool = True) -> dict[str, Any]:
    """Return `create_array`'s arguments for what a result says of itself. Its coordinates are named later."""
    native, image = product.description.native, product.source.image
    said = dict(native.array.attrs if isinstance(native, Labels) else product.description.attributes) if is_main else {}
    attributes = labelled.attributes_for(said, image, product.result, encoding)
    attributes = {key: value for key, value in attributes.items() if key not in (*LINKS, "_FillValue")}
    if encoding.packing and not isinstance(native, Labels):
        attributes |= {"scale_factor": float(encoding.packing.scale), "add_offset": float(encoding.packing.offset)}
    nodata = encoding.nodata
    if nodata is not None and not math.isfinite(nodata):  # JSON has no such number.
        attributes = {key: value for key, value in attributes.items() if key not in labelled.HOLE_ATTRIBUTES}
        is_implied = image.nan_is_missing and math.isnan(nodata) and set(said).isdisjoint(labelled.HOLE_ATTRIBUTES)
        nodata = None if is_implied else nodata
    options = naming_options(names_of(image), attributes, zarr_format)
    if nodata is None:
        return options
    if zarr_format == 2 and NAMES not in options["attributes"] and math.isfinite(nodata):
        options["attributes"]["_FillValue"] = nodata  # Without names, its fill value would only mean unwritten.
    return options | {
        "fill_value": nodata,
        "attributes": options["attributes"] | _fill_attributes(encoding, zarr_format),
    }


def _fill_attributes(encoding: Encoding, zarr_format: int) -> dict[str, Any]:
    """Return the attributes by which xarray says which value is missing."""
    if zarr_format == 2:  # There it is the fill value, which only an array with names in a group has for that.
        return {}
    store = zarr().storage.MemoryStore()
    sample = xarray().Variable("cell", np.zeros(1, encoding.dtype), encoding={"_FillValue": encoding.nodata})
    xarray().Dataset({_MAIN: sample}).to_zarr(store, zarr_format=3, consolidated=False)
    return {"_FillValue": zarr().open_array(store, path=_MAIN).attrs["_FillValue"]}
