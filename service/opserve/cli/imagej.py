"""What a TIFF of ImageJ's says."""

import math
import re
from typing import Any

import numpy as np

from opserve_core.arrays.specs import TensorSpec

from .description import Description, Spacing
from .units import SYMBOLS, unit_named

_ATTRIBUTES = ("Info", "mode", "min", "max", "fps", "cf", "c0", "c1", "c2", "c3", "c4", "vunit")
_UNITS = {"X": "unit", "Y": "yunit", "Z": "zunit", "T": "tunit"}
_NOT_CARRIED = {"ROI": "regions", "Overlays": "overlays", "Properties": "properties"}


def _ramp(colour: Any) -> Any:
    """The lookup table that goes from black to a colour."""
    return np.outer(list(colour), np.linspace(0, 1, 256)).round().astype(np.uint8)


def _with_channels(said: dict[str, Any], description: Description) -> Description:
    count = said.get("channels", 1)
    labels = np.atleast_1d(said.get("Labels", [])).tolist()  # one for each plane
    names = labels[:count] if labels == labels[:count] * (len(labels) // count) else []
    tables = np.reshape(said.get("LUTs", []), (-1, 3, 256))[:count]
    channels: list[dict[str, Any]] = [{} for _ in range(count)]
    for channel, table in zip(channels, tables, strict=False):
        channel["color"] = bytes(table[:, -1]).hex().upper()
    for channel, (start, end) in zip(channels, np.reshape(said.get("Ranges", []), (-1, 2)).tolist(), strict=False):
        channel["window"] = {"min": start, "max": end, "start": start, "end": end}
    return description.with_channels(names, channels).dropping(
        "slice labels" if labels and not names else None,
        "lookup tables" if any(np.abs(table - _ramp(table[:, -1]).astype(int)).max() > 1 for table in tables) else None,
    )


def described(said: dict[str, Any], page: Any, description: Description) -> Description:
    sizes = {"T": said.get("finterval")}
    if "unit" in said or "spacing" in said:
        across, down = page.resolution
        sizes |= {"X": across and 1 / across, "Y": down and 1 / down, "Z": said.get("spacing", 1)}
    spacings = {}
    for at, letter in enumerate(description.stack_axes):
        if size := sizes.get(letter):
            unit = said.get(_UNITS[letter], "second" if letter == "T" else said.get("unit"))
            spacings[at] = Spacing(size, 0.0 - size * said.get(f"{letter.lower()}origin", 0), unit_named(unit))
    attributes = {key: said[key] for key in _ATTRIBUTES if key in said and said[key] != "grayscale"}
    description = description._replace(spacings=spacings, attributes=attributes, convention="imagej")
    return _with_channels(said, description).dropping(*map(_NOT_CARRIED.get, said))


def holds(spec: TensorSpec, description: Description) -> bool:
    if description.colours and description.colours.samples > 1:
        is_rgb = description.colours.photometric == "rgb" and spec.shape[-1] == 3 and spec.dtype == "uint8"
        return is_rgb and bool(re.fullmatch("T?Z?C?YXS", description.stack_axes))
    return spec.dtype in ("uint8", "uint16", "int16", "float32") and bool(
        re.fullmatch("T?Z?C?YX", description.stack_axes)
    )


def fit(description: Description) -> Description:
    kept = description.keeping("spacings", "channel_names", "channel_attributes", "attributes", "profile")
    return kept._replace(axes=description.stack_axes).keeping_spacings(lambda letter, _: letter in _UNITS)


def options(spec: TensorSpec, description: Description) -> dict[str, Any]:
    """Arguments for `tifffile.imwrite`."""
    axes, sizes = description.axes or "", {"X": 1.0, "Y": 1.0}
    said = {"axes": axes, **description.attributes}
    for at, (size, origin, unit) in description.spacings.items():
        sizes[axes[at]] = size
        symbol = SYMBOLS.get(unit or "", unit or "pixel")
        said[_UNITS[axes[at]]] = {"µm": "um", "µs": "us", "Å": "angstrom", "s": "sec", "in": "inch"}.get(symbol, symbol)
        said |= {f"{axes[at].lower()}origin": -origin / size} if origin else {}
    said |= {key: sizes[letter] for letter, key in (("Z", "spacing"), ("T", "finterval")) if letter in sizes}
    if names := description.channel_names:
        planes = math.prod(length for letter, length in zip(axes, spec.shape, strict=True) if letter in "TZ")
        said["Labels"] = list(names) * planes
    channels = description.channel_attributes
    if tables := [_ramp(bytes.fromhex(channel["color"])) for channel in channels if "color" in channel]:
        said["LUTs"] = tables
    if ranges := [channel["window"][end] for channel in channels if "window" in channel for end in ("start", "end")]:
        said["Ranges"] = ranges
    return {"imagej": True, "resolution": (1 / sizes["X"], 1 / sizes["Y"]), "metadata": said}
