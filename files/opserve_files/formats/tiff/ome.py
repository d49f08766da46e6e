"""This module reads an OME-TIFF's XML, and edits it for a result. What the steps do not change stays as it is."""

import copy
import itertools
import math
import re
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any, NamedTuple
from xml.etree import ElementTree
from xml.etree.ElementTree import Element

import numpy as np

from opserve_core.arrays.dtypes import Dtype
from opserve_core.images.grids import Resampling

from ...description import Channel, Description, Product, Spacing, with_depth
from ...units import SYMBOLS, converted, unit_named

_SIZES = {"X": "PhysicalSizeX", "Y": "PhysicalSizeY", "Z": "PhysicalSizeZ", "T": "TimeIncrement"}
_POSITIONS = {"X": "PositionX", "Y": "PositionY", "Z": "PositionZ", "T": "DeltaT"}
_IMAGE_FIELDS = ("Name", "AcquisitionDate", "Description")
_WAVELENGTHS = ("EmissionWavelength", "ExcitationWavelength")
_CHANNEL_FIELDS = ("Fluor", *_WAVELENGTHS, *(f"{field}Unit" for field in _WAVELENGTHS))
_PARTS = {"Instrument": "instrument settings", "ROI": "regions", "Plate": "plate", "XMLAnnotation": "annotations"}
_TYPES = {name: name for name in ("int8", "int16", "int32", "uint8", "uint16", "uint32")}
_TYPES |= {"bool": "bit", "float32": "float", "float64": "double"}


class Metadata(NamedTuple):
    root: Element
    image_number: int
    file_axes: str  # These are the series' axes.


def _planes(pixels: Element) -> dict[tuple[int, ...], Element]:
    """Return the `Plane` elements by their Z, T and C."""
    return {tuple(int(plane.get(f"The{each}", 0)) for each in "ZTC"): plane for plane in pixels.iterfind("{*}Plane")}


def _spacing(letter: str, pixels: Element) -> Spacing:
    size, position, planes = _SIZES[letter], _POSITIONS[letter], _planes(pixels)
    unit = unit_named(pixels.get(f"{size}Unit", "s" if letter == "T" else "µm"))
    first, above = (planes[place].attrib if place in planes else {} for place in (min(planes, default=()), (1, 0, 0)))
    origin = converted(float(first.get(position, 0)), unit_named(first.get(f"{position}Unit")), unit)
    goes_down = letter == "Z" and float(above.get(position, math.inf)) < float(first.get(position, -math.inf))
    return Spacing(float(pixels.attrib[size]) * (-1 if goes_down else 1), origin, unit)


def _channel(said: Mapping[str, str]) -> Channel:
    colour = {"color": f"{int(said['Color']) % 2**32 >> 8:06X}"} if "Color" in said else {}  # It is signed RGBA.
    return Channel(said.get("Name", ""), colour | {field: said[field] for field in _CHANNEL_FIELDS if field in said})


def _annotations_of_others(root: Element, image: Element) -> set[str | None]:
    """Return the IDs of the annotations that belong only to the file's other images."""
    own = {link.get("ID") for link in image.iterfind(".//{*}AnnotationRef")}
    return {link.get("ID") for link in root.iterfind("{*}Image//{*}AnnotationRef")} - own


def described(series: Any, description: Description) -> Description:
    root, all_series = ElementTree.fromstring(series.parent.ome_metadata), series.parent.series
    if series.kind != "ome" or not (images := root.findall("{*}Image[{*}Pixels]")):
        return description.dropping("OME metadata, which lies in another file")
    if len(images) != len(all_series):  # tifffile passes by those whose pages are elsewhere.
        images = [image for image in images if image.get("Name") == series.name] or images
    image = images[all_series.index(series) if len(images) == len(all_series) else 0]
    (pixels,) = image.findall("{*}Pixels")
    channels = tuple(_channel(channel.attrib) for channel in pixels.iterfind("{*}Channel"))
    attributes = {field: image.get(field) or image.findtext("{*}" + field) for field in _IMAGE_FIELDS}
    for found in root.iterfind(".//{*}MapAnnotation"):
        if found.get("ID") not in _annotations_of_others(root, image):
            attributes |= {entry.attrib["K"]: entry.text for entry in found.iterfind(".//{*}M[@K]")}
    sized = {at: letter for at, letter in enumerate(series.axes) if float(pixels.get(_SIZES.get(letter, ""), 0))}
    return replace(
        description,
        convention="ome",
        spacings={at: _spacing(letter, pixels) for at, letter in sized.items()},
        channels=() if "S" in series.axes and "C" not in series.axes else channels,  # Those samples are one channel.
        attributes={key: value for key, value in attributes.items() if value not in (None, "Image0")},
        native=Metadata(root, root.findall("{*}Image").index(image), series.axes),
        native_parts=tuple(part for tag, part in _PARTS.items() if root.find(".//{*}" + tag) is not None),
    )


def _is_editable(product: Product) -> bool:
    """Return whether the input's XML can describe the result: only along Z, T, Y and X may its cells have moved."""
    native, grid = product.description.native, product.result.grid
    if not isinstance(native, Metadata) or grid is None or native.file_axes != product.axes:
        return False
    resized = [at for at, length in enumerate(product.shape) if length != product.source.image.shape[at]]
    moved = {product.axes[at] for at in (*grid, *resized)}
    return moved <= set("ZTYX") and not any(native.root.findall(f".//{{*}}ModuloAlong{each}") for each in moved)


def holds(product: Product, dtype: Dtype) -> bool:
    fits = _is_editable(product) or re.fullmatch("[TZCRMAPHE]*(YXS?|SYX)", with_depth(product.axes))
    return dtype.name in _TYPES and bool(fits)


def options(product: Product, dtype: Dtype) -> tuple[dict[str, Any], list[str]]:
    """Return tifffile's arguments for an OME-TIFF of a result, and the names of what they do not keep."""
    if _is_editable(product):
        xml, lost = _edited(product, dtype)
        return {"description": xml, "metadata": None, "ome": False}, lost
    return {"ome": True, "metadata": _new_metadata(product)}, list(product.description.native_parts)


def _remove(root: Element, is_unwanted: Any) -> None:
    for parent in list(root.iter()):
        parent[:] = [child for child in parent if not is_unwanted(child.tag.rpartition("}")[2], child)]


def _edited(product: Product, dtype: Dtype) -> tuple[bytes, list[str]]:
    native, grid = product.description.native, product.result.grid or {}
    root = copy.deepcopy(native.root)
    images = root.findall("{*}Image")
    image, others = images[native.image_number], _annotations_of_others(root, images[native.image_number])
    (pixels,) = image.findall("{*}Pixels")
    moves = {product.axes[at]: (resampling, product.shape[at]) for at, resampling in grid.items()}
    planes = list(_moved_planes(pixels, moves))
    unwanted = {"TiffData", "Plane", "BinData", "MetadataOnly", *(("ROI", "ROIRef") if moves else ())}
    unwanted |= {"Plate", "Screen"} if len(images) > 1 else set()
    _remove(root, lambda tag, each: tag in unwanted or (tag == "Image" and each is not image))
    _remove(
        root, lambda tag, each: each.get("ID") in others or (tag == "ImageRef" and each.get("ID") != image.get("ID"))
    )
    for letter, (resampling, count) in moves.items():
        pixels.set(f"Size{letter}", str(count))
        if _SIZES[letter] in pixels.attrib:
            pixels.set(_SIZES[letter], str(float(pixels.attrib[_SIZES[letter]]) * resampling.step))
    if not product.result.keeps_range:
        pixels.attrib.pop("SignificantBits", None)
    pixels.attrib.pop("BigEndian", None)
    pixels.set("Type", _TYPES[dtype.name])
    namespace = pixels.tag.removesuffix("Pixels")
    count = math.prod(length for letter, length in zip(product.axes, product.shape, strict=True) if letter not in "YXS")
    at = len(pixels.findall("{*}Channel"))
    pixels[at:at] = [Element(f"{namespace}TiffData", IFD="0", PlaneCount=str(count)), *planes]
    root.attrib.pop("UUID", None)  # It named the input's file.
    for element in root.iter():  # Readers look for `<OME`, so its namespace must have no prefix.
        element.tag = element.tag.removeprefix(namespace)
    root.set("xmlns", namespace.strip("{}"))
    lost = [part for tag, part in _PARTS.items() if tag in unwanted and part in product.description.native_parts]
    return ElementTree.tostring(root, "UTF-8", xml_declaration=True), lost


def _moved_planes(pixels: Element, moves: Mapping[str, tuple[Resampling, int]]) -> Iterator[Element]:
    """Yield a result's `Plane` elements. Each is like the input's nearest, but lies at its window's centre."""
    old, tag = _planes(pixels), pixels.tag.removesuffix("Pixels") + "Plane"
    if not moves:
        yield from old.values()
        return
    sizes = {letter: int(pixels.get(f"Size{letter}", 1)) for letter in "ZT"}
    sizes["C"] = max(1, len(pixels.findall("{*}Channel")))
    counts = {letter: moves[letter][1] if letter in moves else size for letter, size in sizes.items()}
    slowest_first = pixels.get("DimensionOrder", "XYZCT")[:1:-1]
    for numbers in itertools.product(*(range(counts[letter]) for letter in slowest_first)):
        place = dict(zip(slowest_first, numbers, strict=True))
        centre = {each: moves[each][0].places(at + 1)[-1] if each in moves else at for each, at in place.items()}
        nearest = {each: min(max(int(at), 0), sizes[each] - 1) for each, at in centre.items()}
        model = old.get(tuple(nearest[each] for each in "ZTC"))
        plane = Element(tag) if model is None else copy.deepcopy(model)
        for letter, (resampling, _) in moves.items():
            beyond = centre[letter] - nearest[letter] if letter in centre else resampling.first
            way = 1 if nearest.get(letter, 0) + 1 < sizes.get(letter, 0) else -1
            neighbour = old.get(tuple(nearest[each] + way * (each == letter) for each in "ZTC"))
            field = _POSITIONS[letter]
            if letter in centre and model is not None and neighbour is not None and field in plane.attrib:
                step = way * (float(neighbour.get(field, plane.attrib[field])) - float(plane.attrib[field]))
                plane.set(field, str(float(plane.attrib[field]) + step * beyond))
            elif _SIZES[letter] in pixels.attrib:
                _move_by_cells(plane, pixels, letter, beyond if field in plane.attrib else centre.get(letter, beyond))
        if len(plane.attrib):
            plane.attrib |= {f"The{letter}": str(number) for letter, number in place.items()}
            yield plane


def _move_by_cells(plane: Element, pixels: Element, letter: str, cells: float) -> None:
    """Move a plane's position by so many of the input's cells. One with no position is at 0."""
    field, size = _POSITIONS[letter], _SIZES[letter]
    symbol = pixels.get(f"{size}Unit", "s" if letter == "T" else "µm")
    if field not in plane.attrib:
        plane.set(f"{field}Unit", symbol)
    distance = converted(float(pixels.attrib[size]) * cells, unit_named(symbol), unit_named(plane.get(f"{field}Unit")))
    plane.set(field, str(float(plane.get(field, 0)) + distance))


def _new_channel(channel: Channel) -> dict[str, Any]:
    said = {field: channel.attributes[field] for field in _CHANNEL_FIELDS if field in channel.attributes}
    if "color" in channel.attributes:
        said["Color"] = int.from_bytes(bytes.fromhex(channel.attributes["color"].lstrip("#")[:6] + "FF"), signed=True)
    return said | ({"Name": channel.name} if channel.name else {})


def _new_metadata(product: Product) -> dict[str, Any]:
    """Return what tifffile makes new XML from."""
    description, axes = product.description, with_depth(product.axes)
    stacked = [at for at, letter in enumerate(axes) if letter not in "YXS"]
    places = np.indices([product.shape[at] for at in stacked])
    planes: list[dict[str, Any]] = [{} for _ in range(math.prod(product.shape[at] for at in stacked))]
    attributes = {key: str(value) for key, value in description.attributes.items()}
    metadata: dict[str, Any] = {field: attributes.pop(field) for field in _IMAGE_FIELDS if field in attributes}
    for at, (size, origin, unit) in description.spacings.items():
        if axes[at] not in _SIZES:
            continue
        field, position = _SIZES[axes[at]], _POSITIONS[axes[at]]
        symbol = SYMBOLS.get(unit or "", "s" if axes[at] == "T" else "reference frame")
        if axes[at] == "T" and unit and unit not in SYMBOLS:  # It is a date, such as "days since 2020-01-01".
            continue
        metadata |= {field: abs(size), f"{field}Unit": symbol}
        steps = places[stacked.index(at)].ravel().tolist() if at in stacked else [0] * len(planes)
        for plane, step in zip(planes, steps, strict=True):
            plane |= {position: origin + size * step, f"{position}Unit": symbol} if origin or size < 0 else {}
    channels = list(map(_new_channel, description.channels)) if "S" not in axes or "C" in axes else []
    parts = {"Channel": channels, "Plane": any(planes) and planes, "MapAnnotation": attributes}
    return {"axes": axes, **metadata, **{tag: part for tag, part in parts.items() if part}}
