"""What an OME-TIFF says in its XML."""

import math
import re
from typing import Any
from xml.etree import ElementTree

import numpy as np

from opserve_core.arrays.specs import TensorSpec

from .description import Description, Spacing
from .units import SYMBOLS, converted, unit_named

_SIZES = {"X": "PhysicalSizeX", "Y": "PhysicalSizeY", "Z": "PhysicalSizeZ", "T": "TimeIncrement"}
_POSITIONS = {"X": "PositionX", "Y": "PositionY", "Z": "PositionZ", "T": "DeltaT"}
_IMAGE_FIELDS = ("Name", "AcquisitionDate", "Description")
_WAVELENGTHS = ("EmissionWavelength", "ExcitationWavelength")
_CHANNEL_FIELDS = ("Fluor", *_WAVELENGTHS, *(f"{field}Unit" for field in _WAVELENGTHS))
_NOT_CARRIED = {"Instrument": "instrument settings", "ROI": "regions", "Plate": "plate", "XMLAnnotation": "annotations"}
_DTYPES = ("bool", "int8", "int16", "int32", "uint8", "uint16", "uint32", "float32", "float64")


def _spacing(letter: str, pixels: ElementTree.Element) -> Spacing:
    size, position = _SIZES[letter], _POSITIONS[letter]
    unit = unit_named(pixels.get(f"{size}Unit", "s" if letter == "T" else "µm"))
    first = next((plane.attrib for plane in pixels.iterfind("{*}Plane")), {})
    origin = converted(float(first.get(position, 0)), unit_named(first.get(f"{position}Unit")), unit)
    return Spacing(float(pixels.attrib[size]), origin, unit)


def _channel_attributes(channel: dict[str, str]) -> dict[str, str]:
    colour = {"color": f"{int(channel['Color']) % 2**32 >> 8:06X}"} if "Color" in channel else {}  # from signed RGBA
    return colour | {field: channel[field] for field in _CHANNEL_FIELDS if field in channel}


def _annotations(root: ElementTree.Element, image: ElementTree.Element) -> dict[str, str | None]:
    """Without those that belong to the file's other images alone."""
    own = {link.get("ID") for link in image.iterfind(".//{*}AnnotationRef")}
    all_used = {link.get("ID") for link in root.iterfind("{*}Image//{*}AnnotationRef")}
    maps = (found for found in root.iterfind(".//{*}MapAnnotation") if found.get("ID") not in all_used - own)
    return {entry.attrib["K"]: entry.text for found in maps for entry in found.iterfind(".//{*}M[@K]")}


def described(series: Any, description: Description) -> Description:
    root = ElementTree.fromstring(series.parent.ome_metadata)
    if not (images := root.findall("{*}Image[{*}Pixels]")):
        return description.dropping("OME metadata, which lies in another file")
    if len(images) != len(series.parent.series):  # tifffile passes by those whose pages are elsewhere
        images = [image for image in images if image.get("Name") == series.name] or images
    image = images[series.parent.series.index(series) if len(images) == len(series.parent.series) else 0]
    (pixels,) = image.findall("{*}Pixels")
    channels = [channel.attrib for channel in pixels.iterfind("{*}Channel")]
    if "C" not in (description.axes or "") and description.colours:  # all samples are one channel
        channels = channels[:1] * description.colours.samples
    attributes = {field: image.get(field) or image.findtext("{*}" + field) for field in _IMAGE_FIELDS}
    attributes |= _annotations(root, image)
    described = description._replace(
        spacings={
            at: _spacing(letter, pixels)
            for at, letter in enumerate(description.axes or "")
            if letter in _SIZES and float(pixels.get(_SIZES[letter], 0))
        },
        attributes={key: value for key, value in attributes.items() if value not in (None, "Image0")},
        convention="ome",
    ).with_channels([channel.get("Name", "") for channel in channels], list(map(_channel_attributes, channels)))
    return described.dropping(*(part for tag, part in _NOT_CARRIED.items() if root.find(".//{*}" + tag) is not None))


def holds(spec: TensorSpec, description: Description) -> bool:
    return spec.dtype in _DTYPES and bool(re.fullmatch("[TZC]*(YXS?|SYX)", description.stack_axes))


def fit(description: Description) -> Description:
    axes = description.stack_axes
    kept = description.keeping("spacings", "channel_names", "channel_attributes", "attributes", "profile")
    if "C" not in axes:  # all samples are one channel
        kept = kept.without(
            *(["channel_names", "channel_attributes"] if kept.channels[1:] != kept.channels[:-1] else [])
        )
        kept = kept.with_channels(kept.channel_names[:1], kept.channel_attributes[:1])
    return kept._replace(axes=axes).keeping_spacings(
        lambda letter, spacing: letter in _SIZES and spacing.size > 0 and spacing.unit in (None, *SYMBOLS)
    )


def _channel(name: str, attributes: dict[str, Any]) -> dict[str, Any]:
    channel = {field: attributes[field] for field in _CHANNEL_FIELDS if field in attributes}
    if "color" in attributes:
        channel["Color"] = int.from_bytes(bytes.fromhex(attributes["color"].lstrip("#")[:6] + "FF"), signed=True)
    return channel | ({"Name": name} if name else {})


def options(spec: TensorSpec, description: Description) -> dict[str, Any]:
    """Arguments for `tifffile.imwrite`."""
    axes = description.axes or ""
    stacked = [at for at, letter in enumerate(axes) if letter not in "YXS"]
    places = np.indices([spec.shape[at] for at in stacked])
    planes: list[dict[str, Any]] = [{} for _ in range(math.prod(spec.shape[at] for at in stacked))]
    attributes = {key: str(value) for key, value in description.attributes.items()}
    metadata: dict[str, Any] = {field: attributes.pop(field) for field in _IMAGE_FIELDS if field in attributes}
    for at, (size, origin, unit) in description.spacings.items():
        field, position = _SIZES[axes[at]], _POSITIONS[axes[at]]
        symbol = SYMBOLS[unit] if unit else "s" if axes[at] == "T" else "reference frame"
        metadata |= {field: size, f"{field}Unit": symbol}
        steps = places[stacked.index(at)].ravel().tolist() if at in stacked else [0] * len(planes)
        for plane, step in zip(planes, steps, strict=True):
            plane |= {position: origin + size * step, f"{position}Unit": symbol} if origin else {}
    channels = [_channel(*channel) for channel in description.channels]
    parts = {"Channel": channels, "Plane": any(planes) and planes, "MapAnnotation": attributes}
    return {"ome": True, "metadata": {"axes": axes, **metadata, **{tag: part for tag, part in parts.items() if part}}}
