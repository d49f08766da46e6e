"""This module reads and writes what a TIFF of ImageJ's says."""

import math
import re
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from opserve_core.arrays.dtypes import Dtype

from ...description import Channel, Description, Product, Spacing, with_depth
from ...units import SYMBOLS, unit_named

_ATTRIBUTES = ("Info", "mode", "min", "max", "fps", "cf", "c0", "c1", "c2", "c3", "c4", "vunit")
_UNITS = {"X": "unit", "Y": "yunit", "Z": "zunit", "T": "tunit"}
_SPELLINGS = {"µm": "um", "µs": "us", "Å": "angstrom", "s": "sec", "in": "inch"}
_DRAWINGS = {"ROI": "regions", "Overlays": "overlays"}
_OF_THE_SHAPE = ("ImageJ", "images", "channels", "slices", "frames", "hyperstack")


class Metadata(NamedTuple):
    said: dict[str, Any]


def _ramp(colour: Any) -> Any:
    """Return the lookup table that goes from black to a colour."""
    return np.outer(list(colour), np.linspace(0, 1, 256)).round().astype(np.uint8)


def _with_channels(said: dict[str, Any], description: Description) -> Description:
    count = said.get("channels", 1)
    labels = np.atleast_1d(said.get("Labels", [])).tolist()  # There is one for each plane.
    names = labels[:count] if labels == labels[:count] * (len(labels) // count) else []
    tables = np.reshape(said.get("LUTs", []), (-1, 3, 256))[:count]
    shown: list[dict[str, Any]] = [{} for _ in range(count)]
    for channel, table in zip(shown, tables, strict=False):
        channel["color"] = bytes(table[:, -1]).hex().upper()
    for channel, (start, end) in zip(shown, np.reshape(said.get("Ranges", []), (-1, 2)).tolist(), strict=False):
        channel["window"] = {"min": start, "max": end, "start": start, "end": end}
    parts = {
        "slice labels": labels and not names,
        "lookup tables": any(np.abs(table - _ramp(table[:, -1]).astype(int)).max() > 1 for table in tables),
        "properties": "Properties" in said,
    } | {part: key in said for key, part in _DRAWINGS.items()}
    return replace(
        description,
        channels=tuple(map(Channel, names or [""] * count, shown)),
        native_parts=tuple(part for part, is_there in parts.items() if is_there),
    )


def described(series: Any, description: Description) -> Description:
    said = series.parent.imagej_metadata
    sizes = {"T": said.get("finterval")}
    if "unit" in said or "spacing" in said:
        across, down = series.keyframe.resolution
        sizes |= {"X": across and 1 / across, "Y": down and 1 / down, "Z": said.get("spacing", 1)}
    spacings = {}
    for at, letter in enumerate(with_depth(series.axes)):
        if size := sizes.get(letter):
            unit = said.get(_UNITS[letter], "second" if letter == "T" else said.get("unit"))
            spacings[at] = Spacing(size, 0.0 - size * said.get(f"{letter.lower()}origin", 0), unit_named(unit))
    attributes = {key: said[key] for key in _ATTRIBUTES if key in said and said[key] != "grayscale"}
    own = replace(description, convention="imagej", spacings=spacings, attributes=attributes, native=Metadata(said))
    return _with_channels(said, own)


def holds(product: Product, dtype: Dtype) -> bool:
    colours, axes = product.description.colours, with_depth(product.axes)
    if colours and colours.samples > 1:
        is_rgb = colours.photometric == "rgb" and product.shape[-1] == 3 and dtype == "uint8"
        return is_rgb and bool(re.fullmatch("T?Z?C?YXS", axes))
    is_wide = product.shape[-1] > 1  # tifffile would take a width of 1 for the samples.
    return is_wide and dtype in ("uint8", "uint16", "int16", "float32") and bool(re.fullmatch("T?Z?C?YX", axes))


def options(product: Product) -> tuple[dict[str, Any], list[str]]:
    """Return tifffile's arguments for a result of a file of ImageJ's, and the names of what they do not keep."""
    description, axes, grid = product.description, with_depth(product.axes), product.result.grid
    outdated = {*_OF_THE_SHAPE, *_UNITS.values(), "spacing", "finterval", "xorigin", "yorigin", "zorigin", "torigin"}
    outdated |= set(_DRAWINGS) if grid != {} else set()
    outdated |= set() if product.result.keeps_range else {"min", "max", "Ranges"}
    outdated |= set() if description.channels else {"LUTs", "Ranges"}
    planes = [at for at, letter in enumerate(axes) if letter not in "YXS"]
    if has_other_planes := any(product.shape[at] != product.source.image.shape[at] for at in planes):
        outdated.add("Labels")
    said = {key: value for key, value in description.native.said.items() if key not in outdated} | {"axes": axes}
    if has_other_planes and any(channel.name for channel in description.channels):
        count = math.prod(product.shape[at] for at in planes) // len(description.channels)
        said["Labels"] = [channel.name for channel in description.channels] * count
    sizes = {"X": 1.0, "Y": 1.0}
    for at, (size, origin, unit) in description.spacings.items():
        sizes[axes[at]] = size
        symbol = SYMBOLS.get(unit or "", unit or "pixel")
        said[_UNITS[axes[at]]] = _SPELLINGS.get(symbol, symbol)
        said |= {f"{axes[at].lower()}origin": -origin / size} if origin else {}
    said |= {key: sizes[letter] for letter, key in (("Z", "spacing"), ("T", "finterval")) if letter in sizes}
    gone = {part for key, part in (_DRAWINGS | {"Labels": "slice labels"}).items() if key not in said}
    lost = [part for part in description.native_parts if part in gone]
    return {"imagej": True, "resolution": (1 / sizes["X"], 1 / sizes["Y"]), "metadata": said}, lost
