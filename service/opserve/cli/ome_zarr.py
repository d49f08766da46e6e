"""OME-Zarr: a group whose attributes describe the arrays in it, which are the levels of one image."""

import math
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from .description import Description, Spacing
from .overwriting import OWN_ATTRIBUTES
from .zarr_groups import groups_around

_TYPES = {"T": "time", "C": "channel", "S": "channel", "Z": "space", "Y": "space", "X": "space"}
_ORDER = "TCSZYX"
NOT_ATTRIBUTES = ("ome", "multiscales", "omero", "image-label", "nodata", OWN_ATTRIBUTES)


def _said_by(group: Any) -> Any:
    return group.attrs.get("ome", group.attrs)  # 0.5, or before


def level_paths(group: Any) -> list[str]:
    """Of its first pyramid, if it is an image."""
    pyramid, *_ = _said_by(group).get("multiscales") or [{}]
    return [level["path"] for level in pyramid.get("datasets", ())]


def _spacings(axes: list[dict[str, Any]], *owners: Mapping[str, Any]) -> dict[int, Spacing]:
    sizes, origins = np.ones(len(axes)), np.zeros(len(axes))
    for step in (step for owner in owners for step in owner.get("coordinateTransformations") or ()):
        sizes, origins = sizes * step.get("scale", 1), origins * step.get("scale", 1) + step.get("translation", 0)
    spacings = map(Spacing, sizes.tolist(), origins.tolist(), (axis.get("unit") for axis in axes))
    return {
        at: spacing for at, spacing in enumerate(spacings) if spacing != Spacing() or axes[at].get("type") == "space"
    }


def _level_described(group: Any, pyramid: Any, level: Any, array_attributes: Mapping[str, Any]) -> Description:
    # Version 0.3 lists bare names, and earlier ones always have these five.
    axes = [axis if isinstance(axis, dict) else {"name": axis} for axis in pyramid.get("axes", "tczyx")]
    channels = [dict(channel) for channel in (_said_by(group).get("omero") or {}).get("channels", ())]
    nodata = group.attrs.get("nodata")
    description = Description(
        "".join({"time": "T", "channel": "C"}.get(axis.get("type", ""), "Q") for axis in axes),
        tuple(axis["name"] for axis in axes),
        spacings=_spacings(axes, level, pyramid),
        attributes={
            key: value for key, value in {**array_attributes, **group.attrs}.items() if key not in NOT_ATTRIBUTES
        },
        nodata=float(nodata) if isinstance(nodata, str) else nodata,
        convention="ome",
    ).with_channels([channel.pop("label", None) or "" for channel in channels], channels)
    return description.dropping(
        "labels" if "labels" in group else None,
        "label colours and properties"
        if {"colors", "properties"} & set(_said_by(group).get("image-label", ()))
        else None,
    )


def described(path: Path, array_attributes: Mapping[str, Any]) -> Description | None:
    """Of an array that is a level of an image. An axis of space has the letter Q, and is known by its name."""
    for folder, group in groups_around(path).items():
        for pyramid in _said_by(group).get("multiscales", ()):
            for level in pyramid.get("datasets", ()):
                if folder / level["path"] == path:
                    return _level_described(group, pyramid, level, array_attributes)
    return None


def order_of(description: Description) -> list[int] | None:
    """In which an image takes these axes, if it can."""
    axes = description.stack_axes
    if not set("YX") <= set(axes) <= set(_ORDER) or len(set(axes.replace("S", "C"))) < len(axes):
        return None
    return sorted(range(len(axes)), key=lambda at: _ORDER.index(axes[at]))


def fit(description: Description) -> Description:
    covered = {
        name for at, name in enumerate(description.names) if at in (*description.spacings, description.channel_axis)
    }
    others = {name: coordinate for name, coordinate in description.coordinates.items() if name not in covered}
    return description._replace(axes=description.stack_axes, coordinates=others).without("coordinates")


def _channels(description: Description, dtype: np.dtype[Any]) -> list[dict[str, Any]]:
    """The format asks for a colour and a range to show beside each name."""
    least, most = (int(np.iinfo(dtype).min), int(np.iinfo(dtype).max)) if dtype.kind in "iu" else (0, 1)
    plain = {"color": "FFFFFF", "window": {"min": least, "max": most, "start": least, "end": most}}
    return [plain | attributes | ({"label": name} if name else {}) for name, attributes in description.channels]


def group_attributes(
    levels: Sequence[Description], dtype: np.dtype[Any], zarr_format: int = 3, paths: Sequence[str] = ()
) -> dict[str, Any]:
    """The levels' axes must be time, channel and space, in that order. Their paths are by default 0, 1 and so on."""
    first = levels[0]
    places = range(len(first.names))
    axes = [
        {"name": name, "type": _TYPES.get(letter), "unit": first.spacing(at).unit}
        for at, letter, name in zip(places, first.axes or "", first.names, strict=True)
    ]
    # Scales must grow from level to level, so an axis whose coordinates fall is mirrored afterwards, for all levels.
    signs = [math.copysign(1, first.spacing(at).size) for at in places]
    mirroring = {"coordinateTransformations": [{"type": "scale", "scale": signs}]} if -1 in signs else {}
    datasets = [
        {
            "path": paths[number] if paths else str(number),
            "coordinateTransformations": [
                {"type": "scale", "scale": [signs[at] * level.spacing(at).size for at in places]},
                {"type": "translation", "translation": [signs[at] * level.spacing(at).origin for at in places]},
            ],
        }
        for number, level in enumerate(levels)
    ]
    pyramid = {
        "axes": [{key: value for key, value in axis.items() if value} for axis in axes],
        "datasets": datasets,
        **mirroring,
    }
    omero = {"omero": {"channels": channels}} if (channels := _channels(first, dtype)) else {}
    attributes = dict(first.attributes)
    if first.nodata is not None:  # the format has no word for it, and JSON none for NaN
        attributes["nodata"] = first.nodata if math.isfinite(first.nodata) else str(first.nodata)
    if zarr_format == 2:
        attributes |= {"multiscales": [{"version": "0.4", **pyramid}], **omero}
    else:
        attributes["ome"] = {"version": "0.5", "multiscales": [pyramid], **omero}
    return attributes | {OWN_ATTRIBUTES: list(attributes)}
