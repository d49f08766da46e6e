"""This module has OME-Zarr: a group whose attributes describe the arrays in it, which are the levels of one image."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from opserve_core.arrays.dtypes import Dtype
from opserve_core.images.axes import letter_for
from opserve_core.images.image import Image, Packing, held_values
from opserve_core.images.labelled import ENCODING_ATTRIBUTES, packing_in

from ...addresses import Address
from ...description import Channel, Description, Spacing, channel_axis, with_depth
from .groups import OWN_ATTRIBUTES, SIGNATURE, groups_around, open_node
from .labelled import NAMES

LABELS = "labels"  # This group of an image holds its label images.
_TYPES = {"T": "time", "C": "channel", "S": "channel", "Z": "space", "Y": "space", "X": "space"}
_ORDER = "TCSZYX"
_NOT_ATTRIBUTES = (
    "ome",
    "multiscales",
    "omero",
    "image-label",
    OWN_ATTRIBUTES,
    NAMES,
    *SIGNATURE,
    *ENCODING_ATTRIBUTES,
)
_RGB = (("red", "FF0000"), ("green", "00FF00"), ("blue", "0000FF"))


class Metadata(NamedTuple):
    said: Mapping[str, Any]  # These are the group's attributes that belong to the format.
    pyramid: Mapping[str, Any]
    lesser_levels: list[tuple[int, ...]]  # For each, this has the cells of the level before that make one of its own.
    was_named_as_array: bool = False  # The user gave one level, and not the image.


def said_by(group: Any) -> Any:
    return group.attrs.get("ome", group.attrs)  # Version 0.5 has the key, and earlier ones do not.


def pyramid_of(group: Any) -> Any:
    """Return the description of a group's first pyramid, or None if it is no image."""
    pyramid, *_ = said_by(group).get("multiscales") or [None]
    return pyramid if pyramid and pyramid.get("datasets") else None


def axes_of(pyramid: Any) -> list[dict[str, Any]]:
    # Version 0.3 lists bare names, and earlier ones always have these five.
    return [axis if isinstance(axis, dict) else {"name": axis} for axis in pyramid.get("axes", "tczyx")]


def letters_of(pyramid: Any) -> str:
    kinds = {"time": "T", "channel": "C"}
    return "".join(kinds.get(axis.get("type", "")) or letter_for(axis["name"]) for axis in axes_of(pyramid))


def level_at(path: Path) -> tuple[Path, Any, Any, int] | None:
    """Return the folder, the group, the pyramid and the number of the level that an array is, if it is one."""
    for folder, group in groups_around(path).items():
        for pyramid in said_by(group).get("multiscales", ()):
            for number, level in enumerate(pyramid.get("datasets", ())):
                if folder / level["path"] == path:
                    return folder, group, pyramid, number
    return None


def level_shapes(folder: Path, pyramid: Any) -> list[tuple[int, ...]]:
    return [level.shape for each in pyramid["datasets"] if (level := open_node(folder / each["path"])) is not None]


def steps_between(larger: Sequence[int], smaller: Sequence[int]) -> tuple[int, ...]:
    """Return how many cells of one level make one of the next, whose lengths may have been rounded either way."""
    return tuple(
        1 if old == new else next((n for n in (2, 4, 3, 8) if new in (old // n, -(-old // n))), round(old / new) or 1)
        for old, new in zip(larger, smaller, strict=True)
    )


def _spacings(axes: list[dict[str, Any]], *owners: Mapping[str, Any]) -> dict[int, Spacing]:
    sizes, origins = np.ones(len(axes)), np.zeros(len(axes))
    for step in (step for owner in owners for step in owner.get("coordinateTransformations") or ()):
        sizes, origins = sizes * step.get("scale", 1), origins * step.get("scale", 1) + step.get("translation", 0)
    spacings = map(Spacing, sizes.tolist(), origins.tolist(), (axis.get("unit") for axis in axes))
    return {at: each for at, each in enumerate(spacings) if each != Spacing() or axes[at].get("type") == "space"}


def read(
    array: Any, path: Path, cells: Any, description: Description, address: Address
) -> tuple[Image, Description] | None:
    """Return what an array means as a level of an image, or None if it is none."""
    if (found := level_at(path)) is None or len(axes_of(found[2])) != array.ndim:
        return None
    folder, group, pyramid, number = found
    said, attributes, axes = said_by(group), {**array.attrs, **group.attrs}, axes_of(pyramid)
    nodata = attributes.get("nodata")  # The format has no word for it, and JSON has none for NaN.
    missing = held_values([float(nodata) if isinstance(nodata, str) else nodata], cells.dtype)
    names, packing = tuple(axis["name"] for axis in axes), packing_in(attributes, cells.dtype)
    channels = [dict(channel) for channel in (said.get("omero") or {}).get("channels", ())]
    if any("scale" in channel or "offset" in channel for channel in channels):  # Release 0.2 kept a map's packing so.
        scales, offsets = (
            np.array([float(each.pop(*pair)) for each in channels]) for pair in (("scale", 1), ("offset", 0))
        )
        at = channel_axis(letters_of(pyramid))
        packing = Packing(scales[0], offsets[0]) if at is None else Packing(scales, offsets, at)
    shapes = level_shapes(folder, pyramid)[number:]
    return Image(cells, letters_of(pyramid), names, missing, packing=packing), replace(
        description,
        convention="ome",
        spacings=_spacings(axes, pyramid["datasets"][number], pyramid),
        channels=tuple(Channel(channel.pop("label", None) or "", channel) for channel in channels),
        attributes={key: value for key, value in attributes.items() if key not in _NOT_ATTRIBUTES},
        is_labels="image-label" in said,
        storage=description.storage._replace(overviews=tuple(2**at for at in range(1, len(shapes)))),
        native=Metadata(said, pyramid, list(map(steps_between, shapes, shapes[1:])), address.path == path),
        native_parts=("label colours and properties",)
        if {"colors", "properties"} & set(said.get("image-label", ()))
        else (),
        dropped=("labels",) if (folder / LABELS).is_dir() else (),
    )


def order_of(axes: str) -> list[int] | None:
    """Return the order in which an image takes these axes, if it can take them."""
    axes = with_depth(axes)
    if not set("YX") <= set(axes) <= set(_ORDER) or len(set(axes.replace("S", "C"))) < len(axes):
        return None
    return sorted(range(len(axes)), key=lambda at: _ORDER.index(axes[at]))


def lost_in_image(description: Description) -> list[str]:
    own = ["native"] if isinstance(description.native, Metadata) else []
    return description.lost_without("spacings", "channel_names", "channel_attributes", "attributes", *own)


def _channels(description: Description, dtype: Dtype, count: int) -> list[dict[str, Any]]:
    """Return the channels with the colour and the range that the format asks for beside each name."""
    least, most = (int(np.iinfo(dtype).min), int(np.iinfo(dtype).max)) if dtype.kind in "iu" else (0, 1)
    colours, channels = description.colours, description.channels if len(description.channels) == count else ()
    most = 2**colours.bits - 1 if colours and colours.bits else most
    usual: list[dict[str, Any]] = [{}] * count
    if colours and colours.photometric == "rgb" and colours.samples == count:
        usual = [{"label": name, "color": colour, "active": True} for name, colour in _RGB]
        usual += [{"label": "alpha" if "alpha" in kind else "", "active": False} for kind in colours.extra_samples]
    elif not any(channel.name or channel.attributes for channel in channels):
        return []
    plain = {"color": "FFFFFF", "window": {"min": least, "max": most, "start": least, "end": most}}
    return [
        {**plain, **own, **channel.attributes, **({"label": channel.name} if channel.name else {})}
        for own, channel in zip(usual, channels or [Channel()] * count, strict=False)
    ]


class Levels(NamedTuple):
    """These are the levels of a new image, with their axes in the format's order."""

    axes: str
    names: Sequence[str | None]
    spacings: Sequence[Sequence[Spacing]]  # For each level, there is one for each axis.
    paths: Sequence[str]

    def pyramid(self) -> dict[str, Any]:
        """Return the entry of `multiscales`."""
        axes = [
            {"name": name, "type": _TYPES.get(letter), "unit": spacing.unit}
            for letter, name, spacing in zip(self.axes, self.names, self.spacings[0], strict=True)
        ]
        # Scales must grow from level to level, so an axis whose coordinates fall is mirrored afterwards, for all.
        signs = np.array([math.copysign(1, spacing.size) for spacing in self.spacings[0]])
        datasets = [
            {
                "path": path,
                "coordinateTransformations": [
                    {"type": "scale", "scale": (signs * [spacing.size for spacing in level]).tolist()},
                    {"type": "translation", "translation": (signs * [spacing.origin for spacing in level]).tolist()},
                ],
            }
            for path, level in zip(self.paths, self.spacings, strict=True)
        ]
        mirroring = {"coordinateTransformations": [{"type": "scale", "scale": signs.tolist()}]} if -1 in signs else {}
        named = [{key: value for key, value in axis.items() if value} for axis in axes]
        return {"axes": named, "datasets": datasets, **mirroring}


def group_attributes(
    pyramid: Mapping[str, Any],
    description: Description,
    dtype: Dtype,
    nodata: Any,
    channel_count: int,
    *,
    zarr_format: int = 3,
    is_label_of_image: bool = False,
) -> dict[str, Any]:
    """Return the attributes of a new image's group."""
    native = description.native if isinstance(description.native, Metadata) else Metadata({}, {}, [])
    said: dict[str, Any] = {
        "multiscales": [{key: native.pyramid[key] for key in ("name",) if key in native.pyramid} | dict(pyramid)]
    }
    if channels := [] if is_label_of_image else _channels(description, dtype, channel_count):
        said["omero"] = {**(native.said.get("omero") or {}), "channels": channels}
    if is_label_of_image or ("image-label" in native.said and dtype.kind in "iu"):
        label = {
            key: value for key, value in native.said.get("image-label", {}).items() if key in ("colors", "properties")
        }
        said["image-label"] = label | ({"source": {"image": "../../"}} if is_label_of_image else {})
    attributes = dict(description.attributes)
    if nodata is not None:
        attributes["nodata"] = nodata if math.isfinite(nodata) else str(nodata)
    if zarr_format == 2:
        said["multiscales"][0]["version"] = "0.4"
    attributes |= said if zarr_format == 2 else {"ome": {"version": "0.5", **said}}
    return attributes | {OWN_ATTRIBUTES: list(attributes)}
