"""This module takes xarray's `DataArray` as an image, and gives results back as one. It serves Zarr stores too.

Nothing here imports xarray until it is given one of its arrays.
"""

import math
import sys
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from opserve_core.arrays.dtypes import FLOAT_DTYPES, Dtype
from opserve_core.arrays.plain_values import check_is_plain, reading, to_numpy
from opserve_core.arrays.stored import is_in_a_file, is_stored, spec_of

from .axes import letter_for
from .grids import Grid, Resampling, moved_transform
from .image import Encoding, Image, Packing, held_values
from .lazy import cells_in, derived, is_dask
from .planning import Result

HOLE_ATTRIBUTES = ("_FillValue", "missing_value", "nodata")
_PACKING_ATTRIBUTES = ("scale_factor", "add_offset", "_Unsigned")
ENCODING_ATTRIBUTES = (*HOLE_ATTRIBUTES, *_PACKING_ATTRIBUTES)
_RANGE_ATTRIBUTES = ("valid_range", "valid_min", "valid_max")
_GRID_ATTRIBUTES = ("transform", "res", "resolution", "GeoTransform", "shape", "bounds")
_STANDARD_NAMES = {"longitude": "X", "latitude": "Y", "time": "T"}
_STANDARD_NAMES |= {"grid_longitude": "X", "grid_latitude": "Y"}
_STANDARD_NAMES |= {"projection_x_coordinate": "X", "projection_y_coordinate": "Y"}


def is_data_array(value: object) -> bool:
    return isinstance(value, getattr(sys.modules.get("xarray"), "DataArray", ()))


def _letter(array: Any, name: Hashable) -> str:
    """Return an axis's letter from what its coordinate says by the CF conventions, or else from its name."""
    coordinate = array.coords.variables.get(name)
    said = {} if coordinate is None else coordinate.attrs
    if (axis := str(said.get("axis", "")).upper()) in ("X", "Y", "Z", "T"):
        return axis
    if " since " in str(said.get("units")) or (coordinate is not None and coordinate.dtype.kind == "M"):
        return "T"
    return _STANDARD_NAMES.get(str(said.get("standard_name"))) or letter_for(name)


def _numbers(value: Any) -> list[Any]:
    """Return the numbers in an attribute, which may be a list, or text."""
    numbers = []
    for entry in np.ravel(np.array(value, object)).tolist():
        try:
            numbers.append(float(entry) if isinstance(entry, str) else entry)
        except ValueError:
            continue
    return numbers


def missing_values(attributes: Mapping[str, Any]) -> list[Any]:
    return [number for key in HOLE_ATTRIBUTES for number in _numbers(attributes.get(key))]


def packing_in(attributes: Mapping[str, Any], dtype: Dtype) -> Packing | None:
    """Return the packing that an array's attributes give by the CF conventions."""
    scale, offset = (np.ravel(attributes.get(*pair))[0] for pair in (("scale_factor", 1), ("add_offset", 0)))
    floats = np.float32 if np.float32 in map(type, (scale, offset)) and dtype.itemsize < 4 else np.float64
    return None if (float(scale), float(offset)) == (1, 0) else Packing(floats(scale), floats(offset))


def image_of(array: Any, cells: Any) -> Image:
    """Return what a `DataArray` means. `cells` are its values, in any array that can be sliced."""
    said, dtype = array.attrs, spec_of(cells).dtype
    missing = missing_values(said)
    if (kind := {"true": "u", "false": "i"}.get(str(said.get("_Unsigned")).lower())) and dtype.kind in "iu":
        stored, meant = cells, np.dtype(f"{kind}{dtype.itemsize}")
        missing += np.array(held_values(missing, dtype), dtype).view(meant).tolist()
        cells = (
            stored.view(meant)
            if is_dask(stored)
            else derived(stored, meant, lambda box: cells_in(stored, box).view(meant))
        )
        dtype = meant
    packing = packing_in(said, dtype)
    letters = [_letter(array, name) for name in array.dims]
    axes = "".join(letter if letter not in letters[at + 1 :] else "Q" for at, letter in enumerate(letters))
    names = tuple(map(str, array.dims))
    held = held_values([*missing, math.nan], dtype)
    return Image(cells, axes if axes.strip("Q") else None, names, held, packing=packing, nan_is_missing=True)


def image_in_memory(array: Any, field: str) -> Image:
    """Return what a caller's `DataArray` means. Cells that xarray has not yet loaded stay in their file."""
    variable = array.variable
    cells = variable.data if variable._in_memory or variable.chunks else variable
    check_is_plain(cells, field)
    if not is_stored(cells) and not hasattr(cells, "__cuda_array_interface__"):
        with reading(field, "is not an array"):
            cells = cells if isinstance(cells, np.memmap) else to_numpy(cells, field)
    image = image_of(array, cells)
    # Kernels are faster without holes, and integer results then need no value for one.
    is_in_memory = isinstance(cells, np.ndarray) and not is_in_a_file(cells)
    if is_in_memory and cells.dtype in FLOAT_DTYPES and cells.size and not np.isnan(cells.min()):
        return replace(image, missing=tuple(value for value in image.missing if not math.isnan(value)))
    return image


def _is_longitude(name: Hashable, coordinate: Any) -> bool:
    said = (str(name), coordinate.attrs.get("standard_name"), coordinate.attrs.get("units"))
    words = {"lon", "long", "longitude", "nav_lon", "xlong", "degrees_east", "degree_east", "degrees_e", "degree_e"}
    return coordinate.dtype.kind in "iuf" and any(str(word).lower() in words for word in said)


def _sampled(name: Hashable, coordinate: Any, moves: Mapping[Hashable, tuple[Resampling, int]]) -> Any:
    """Return a coordinate's values at a result's cells, or None if it has none there."""
    values, is_longitude = coordinate.values, _is_longitude(name, coordinate)
    for axis, dimension in enumerate(coordinate.dims):
        if dimension not in moves:
            continue
        resampling, count = moves[dimension]
        if is_longitude and (np.abs(np.diff(values, axis=axis)) > 180).any():  # It goes the short way round.
            west = -180 if (values < 0).any() else 0
            values = resampling.sample(np.unwrap(values, period=360, axis=axis), axis, count)
            assert values is not None
            values = np.where((values < west) | (values > west + 360), (values - west) % 360 + west, values)
        elif (values := resampling.sample(values, axis, count)) is None:
            return None
    return values


def without_statistics(attributes: Mapping[str, Any]) -> dict[str, Any]:
    return {
        key: value
        for key, value in attributes.items()
        if key != "actual_range" and not str(key).upper().startswith("STATISTICS_")
    }


def _moved_transform(text: str, image: Image, grid: Grid) -> str | None:
    """Return GDAL's six numbers, which rioxarray keeps as text, for a result's grid."""
    axes, numbers = image.axes or "", _numbers(str(text).split())
    if grid is None or len(numbers) != 6 or "X" not in axes or "Y" not in axes:
        return None
    across, down = (grid.get(axes.index(letter), Resampling()) for letter in "XY")
    return " ".join(map(str, moved_transform(numbers, across, down)))


def _moves_on_the_map(image: Image, grid: Grid) -> bool:
    return grid is None or any((image.axes or "X" * len(image.shape))[at] in "XY" for at in grid)


def coordinates_for(array: Any, image: Image, shape: Sequence[int], grid: Grid) -> dict[Hashable, Any]:
    """Return the coordinates of a result. One that cannot follow the cells is left out."""
    lengths, coordinates = dict(zip(array.dims, shape, strict=True)), {}
    moves = {array.dims[at]: (resampling, shape[at]) for at, resampling in (grid or {}).items()}
    for name, coordinate in array.coords.variables.items():
        if moves.keys() & coordinate.dims:
            if (values := _sampled(name, coordinate, moves)) is None:
                continue
            attributes = without_statistics(coordinate.attrs)
            attributes = {key: value for key, value in attributes.items() if key not in (*_GRID_ATTRIBUTES, "step")}
            units = {key: value for key, value in coordinate.encoding.items() if key == "calendar"}
            coordinate = sys.modules["xarray"].Variable(coordinate.dims, values, attributes, units)
        elif "GeoTransform" in coordinate.attrs and _moves_on_the_map(image, grid):
            coordinate = coordinate.copy()
            if moved := _moved_transform(coordinate.attrs.pop("GeoTransform"), image, grid):
                coordinate.attrs["GeoTransform"] = moved
        if all(lengths[dimension] == length for dimension, length in coordinate.sizes.items()):
            coordinates[name] = coordinate
    return coordinates


def attributes_for(said: Mapping[str, Any], image: Image, result: Result, encoding: Encoding) -> dict[str, Any]:
    """Return those of an array's attributes that hold for a result in this encoding."""
    outdated = {"_Unsigned", *HOLE_ATTRIBUTES}
    if encoding.packing is None:
        outdated |= {*_PACKING_ATTRIBUTES}
    if not result.keeps_range or encoding.packing is not image.packing or "_Unsigned" in said:
        outdated |= {*_RANGE_ATTRIBUTES}
    if _moves_on_the_map(image, result.grid):
        outdated |= {*_GRID_ATTRIBUTES}
    attributes = {key: value for key, value in without_statistics(said).items() if key not in outdated}
    if encoding.nodata is not None:
        keys = [key for key in HOLE_ATTRIBUTES if key in said]
        attributes |= dict.fromkeys(keys or ([] if math.isnan(encoding.nodata) else ["_FillValue"]), encoding.nodata)
    return attributes


def data_array_for(array: Any, image: Image, result: Result, cells: Any) -> Any:
    """Return a result's cells as a `DataArray`, with the name, attributes and coordinates that follow from `array`."""
    xarray = sys.modules["xarray"]
    coordinates = coordinates_for(array, image, result.shape, result.grid)
    attributes = attributes_for(array.attrs, image, result, result.unpacked)
    labelled = xarray.DataArray(cells, coordinates, array.dims, array.name, attributes)
    labelled.encoding = {key: value for key, value in array.encoding.items() if key == "grid_mapping"}
    return labelled
