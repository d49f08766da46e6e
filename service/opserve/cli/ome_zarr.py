"""OME-Zarr: a group whose attributes describe the arrays in it, which are the levels of one image."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from .description import Description

_TYPES = {"T": "time", "C": "channel", "S": "channel", "Z": "space", "Y": "space", "X": "space"}


def _channels(description: Description, dtype: np.dtype[Any]) -> list[dict[str, Any]]:
    """The format asks for a colour and a range to show beside each name."""
    least, most = (int(np.iinfo(dtype).min), int(np.iinfo(dtype).max)) if dtype.kind in "iu" else (0, 1)
    plain = {"color": "FFFFFF", "window": {"min": least, "max": most, "start": least, "end": most}}
    channels = [plain | dict(look) for look in description.channel_looks or [{}] * len(description.channel_names)]
    for channel, name in zip(channels, description.channel_names, strict=False):
        channel["label"] = name
    return channels


def group_attributes(levels: Sequence[Description], dtype: np.dtype[Any], version: str = "0.5") -> dict[str, Any]:
    """For the arrays 0, 1 and so on. Their axes must be time, channel and space, in that order, and have `names`."""
    first = levels[0]
    places = range(len(first.names))
    axes = [
        {"name": name, "type": _TYPES.get(letter), "unit": first.spacing(at).unit}
        for at, letter, name in zip(places, first.axes or "", first.names, strict=True)
    ]
    datasets = [
        {
            "path": str(number),
            "coordinateTransformations": [
                {"type": "scale", "scale": [level.spacing(at).size for at in places]},
                {"type": "translation", "translation": [level.spacing(at).origin for at in places]},
            ],
        }
        for number, level in enumerate(levels)
    ]
    pyramid = {"axes": [{key: value for key, value in axis.items() if value} for axis in axes], "datasets": datasets}
    omero = {"omero": {"channels": channels}} if (channels := _channels(first, dtype)) else {}
    if version == "0.4":
        return {"multiscales": [{"version": version, **pyramid}], **omero}
    return {"ome": {"version": version, "multiscales": [pyramid], **omero}}
