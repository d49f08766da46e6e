"""This module puts a result's coordinates into its group, where other arrays may have theirs."""

import warnings
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from ...replacing import Changes, flush
from .groups import SIGNATURE, arrays_beside, is_signed, open_node, zarr
from .labelled import LINKS, NAMES, axis_names, names_of_coordinates, opened_in_memory, xarray


def write_coordinates(coordinates: Mapping[str, Any], folder: Path, zarr_format: int) -> None:
    """Write coordinates into a group, which may be new."""
    signed = {}
    for name, variable in coordinates.items():
        signed[name] = variable = variable.to_base_variable().copy(deep=False)
        variable.attrs = {**variable.attrs, **SIGNATURE}
        variable.encoding = {"_FillValue": None} if variable.dtype.kind == "f" else {}
    with warnings.catch_warnings(action="ignore"):  # It warns that text as xarray stores it is not a part of Zarr 3.
        dataset = xarray().Dataset(signed)
        dataset.reset_coords().to_zarr(
            folder, mode="a", zarr_format=zarr_format, consolidated=False, write_empty_chunks=True
        )


def link(array_path: Path, dimensions: list[str], coordinates: Mapping[str, Any]) -> None:
    """Give a new array these names for its axes, and list its other coordinates in it."""
    array = zarr().open_array(array_path, mode="r+")
    listed = [
        name for name, each in coordinates.items() if name not in dimensions and set(each.dims) <= set(dimensions)
    ]
    mappings = [name for name in listed if not {"crs_wkt", "grid_mapping_name"}.isdisjoint(coordinates[name].attrs)]
    attributes = {key: " ".join(names) for key, names in zip(LINKS, (listed, mappings[:1]), strict=True) if names}
    if array.metadata.zarr_format == 2:
        attributes[NAMES] = dimensions  # type: ignore[assignment]
    else:
        array = zarr().Array(
            zarr().AsyncArray(replace(array.metadata, dimension_names=tuple(dimensions)), array.store_path)
        )
    array.update_attributes(attributes)


def _is_same(variable: Any, array: Any, zarr_format: int) -> bool:
    if array.shape != variable.shape or axis_names(array) != variable.dims:
        return False
    there = opened_in_memory({"there": array}, zarr_format).variables["there"]
    telling = ("units", "calendar", "crs_wkt", "GeoTransform")
    return bool(there.equals(variable)) and all(there.attrs.get(key) == variable.attrs.get(key) for key in telling)


def join_group(
    new: Path, path: Path, dimensions: list[str], coordinates: Mapping[str, Any], zarr_format: int, changes: Changes
) -> None:
    """Put a new array's coordinates in the group of `path`, and link it to them.

    A name that the group has for something else gets the array's own name as a suffix.
    """
    others, shape = arrays_beside(path), zarr().open_array(new, mode="r").shape

    def used_by(*arrays: Any) -> set[str]:
        """Name these arrays' coordinates, and the bounds of those."""
        names = {name for array in arrays for name in names_of_coordinates(array)}
        return names | {name for each in names & others.keys() for name in names_of_coordinates(others[each])}

    old = open_node(path)
    of_old = used_by(old) if isinstance(old, zarr().Array) else set()
    of_old = {name for name in of_old & others.keys() if is_signed(others[name])}
    variables = {name: each for name, each in others.items() if name not in (*of_old, *names_of_coordinates(each))}
    in_use = used_by(*variables.values())
    variables |= {name: others[name] for name in of_old & in_use}
    lengths = {pair for each in variables.values() for pair in zip(axis_names(each), each.shape, strict=False)}
    renamed: dict[str, str] = {}

    def is_taken(name: str, variable: Any, length: int | None) -> bool:
        if name == path.name or any(name == other and length not in (None, size) for other, size in lengths):
            return True
        if name not in others:
            return (path.parent / name).exists()
        if variable is not None and _is_same(variable, others[name], zarr_format):
            return False
        return variable is None or name in in_use or not is_signed(others[name])

    def under_new_names(variable: Any) -> Any:
        said = {key: renamed.get(value, value) if key == "bounds" else value for key, value in variable.attrs.items()}
        return xarray().Variable([renamed.get(name, name) for name in variable.dims], variable.values, said)

    for name in dict.fromkeys([*dimensions, *coordinates]):
        renamed[name], variable = name, coordinates.get(name)
        length = shape[dimensions.index(name)] if name in dimensions else None
        while is_taken(renamed[name], None if variable is None else under_new_names(variable), length):
            renamed[name] += f"_{path.name}"
    final = {renamed[name]: under_new_names(variable) for name, variable in coordinates.items()}
    link(new, [renamed[name] for name in dimensions], final)
    absent = {
        name: each
        for name, each in final.items()
        if name not in others or not _is_same(each, others[name], zarr_format)
    }
    unused, folder = of_old - in_use - final.keys(), changes.new_path()
    if absent:
        write_coordinates(absent, folder, zarr_format)
        flush(folder)
    if unused or absent.keys() & others.keys():  # The old array must never be seen with other coordinates.
        changes.remove(path)
    for name in unused:
        changes.remove(path.parent / name)
    for name in absent:
        changes.put(folder / name, path.parent / name)
