"""What a GeoTIFF says, with GDAL's tags for the missing value, attributes and bands."""

from collections.abc import Mapping, Sequence
from typing import Any
from xml.etree import ElementTree
from xml.sax.saxutils import escape, unescape

import numpy as np

from opserve_core.arrays.specs import TensorSpec

from .description import Description, Projection, Spacing

_SCALE, _TIE_POINTS, _MATRIX, _METADATA, _NODATA, _CAMERA = 33550, 33922, 34264, 42112, 42113, 50844
_KEY_TYPES = {34735: "H", 34736: "d", 34737: "s"}
TAGS = (_SCALE, _TIE_POINTS, _MATRIX, _METADATA, _NODATA, *_KEY_TYPES)
_POINT, _METRE = 2, 9001
_BAND_ROLES = ("description", "scale", "offset", "unittype", "colorinterp")
_PACKING = {"scale_factor": "scale", "add_offset": "offset"}


def _matrix(tags: Any) -> Any:
    """From a column and a row to the map."""
    if _SCALE in tags and len(tags.valueof(_TIE_POINTS, ())) == 6:
        (across, down, *_), (column, row, _, x, y, _) = tags.valueof(_SCALE), tags.valueof(_TIE_POINTS)
        return np.array([[across, 0, 0, x - column * across], [0, -down, 0, y + row * down], [0] * 4, [0, 0, 0, 1]])
    return np.reshape(tags.valueof(_MATRIX), (4, 4)) if _MATRIX in tags else None


def _placed(page: Any, description: Description) -> Description:
    if (matrix := _matrix(page.tags)) is None:
        return description.dropping("ground control points" if _TIE_POINTS in page.tags else None)
    said = page.geotiff_tags or {}
    keys = {code: page.tags.valueof(code) for code in _KEY_TYPES if code in page.tags}
    is_rotated = matrix[0, 1] or matrix[1, 0]
    projection = Projection(keys, said.get("GTRasterTypeGeoKey") == _POINT, matrix if is_rotated else None)
    unit = "meter" if said.get("ProjLinearUnitsGeoKey") == _METRE and not is_rotated else None
    upright, centre = (np.eye(4) if is_rotated else matrix).tolist(), 0 if projection.is_point else 0.5
    spacings = {
        (description.axes or "").index(letter): Spacing(row[at], row[3] + centre * row[at], unit)
        for at, (letter, row) in enumerate(zip("XY", upright, strict=False))
    }
    return description._replace(spacings=spacings, projection=projection)


def described(page: Any, description: Description) -> Description:
    attributes: dict[str, str] = {}
    bands: list[dict[str, str]] = [{} for _ in range(page.samplesperpixel)]
    for item in ElementTree.fromstring(page.tags.valueof(_METADATA, "<none/>")):
        name = item.get("role") or item.get("name", "")
        if not item.get("domain") and not name.startswith(("STATISTICS_", "OVR_")):  # which pooling makes untrue
            owner = bands[int(item.attrib["sample"])] if "sample" in item.attrib else attributes
            owner[name] = unescape(item.text or "", {"&quot;": '"'})  # GDAL escapes twice
    nodata = page.tags.valueof(_NODATA, "").strip().replace(",", ".")
    nodata = None if not nodata else int(nodata) if nodata.lstrip("-").isdigit() else float(nodata)
    description = _placed(page, description)._replace(attributes=attributes, nodata=nodata, convention="geotiff")
    names = [band.pop("description", "") for band in bands]
    return description.with_channels(names, bands).dropping("camera model" if _CAMERA in page.tags else None)


def holds(spec: TensorSpec, description: Description) -> bool:
    return True


def _with_band_scales(description: Description) -> Description:
    """GDAL unpacks values by each band's scale and offset, and not by the attributes that xarray uses."""
    roles = {role: description.attributes[name] for name, role in _PACKING.items() if name in description.attributes}
    count = description.colours.samples if description.colours else 1
    bands: Sequence[Mapping[str, Any]] = description.channel_attributes or [{}] * count
    return description.with_channels(description.channel_names, [{**roles, **band} for band in bands])


def fit(description: Description) -> Description:
    bands = () if "C" in (description.axes or "") else ("channel_names", "channel_attributes")  # pages are no bands
    kept = _with_band_scales(description.keeping("spacings", "projection", "nodata", "attributes", "profile", *bands))
    is_map = {"X", "Y"} <= {(kept.axes or "")[at] for at in kept.spacings}
    return (kept if is_map else kept.without("projection")).keeping_spacings(
        lambda letter, _: is_map and letter in "XY"
    )


def _place_tags(description: Description) -> list[tuple[int, str, Any]]:
    projection, matrix = description.projection or Projection({}), np.diag([0.0, 0, 0, 1])
    for at, letter in enumerate("XY"):
        size, origin, _ = description.spacing((description.axes or "").index(letter))
        matrix[at, at], matrix[at, 3] = size, origin - (0 if projection.is_point else size / 2)
    matrix = matrix if projection.rotation is None else projection.rotation @ matrix
    keys = [(code, _KEY_TYPES[code], value) for code, value in projection.keys.items()]
    (across, _, _, x), (_, down, _, y) = matrix[:2].tolist()
    if projection.rotation is None and down < 0 < across:
        return [*keys, (_SCALE, "d", (across, -down, 0)), (_TIE_POINTS, "d", (0, 0, 0, x, y, 0))]
    return [*keys, (_MATRIX, "d", matrix.ravel().tolist())]


def _metadata(description: Description) -> ElementTree.Element:
    root = ElementTree.Element("GDALMetadata")
    for name, value in description.attributes.items():
        ElementTree.SubElement(root, "Item", name=name).text = escape(str(value))
    for band, (band_name, attributes) in enumerate(description.channels):
        for name, value in (attributes | ({"description": band_name} if band_name else {})).items():
            naming = {"name": name.upper(), "role": name} if name in _BAND_ROLES else {"name": name}
            ElementTree.SubElement(root, "Item", naming, sample=str(band)).text = escape(str(value))
    return root


def options(spec: TensorSpec, description: Description) -> dict[str, Any]:
    """Arguments for `tifffile.imwrite`."""
    tags = _place_tags(description) if description.spacings else []
    if len(metadata := _metadata(description)):
        tags.append((_METADATA, "s", ElementTree.tostring(metadata, "unicode")))
    if description.nodata is not None:
        tags.append((_NODATA, "s", str(description.nodata)))
    values = [(code, kind, value.encode() if isinstance(value, str) else value) for code, kind, value in tags]
    return {"extratags": [(code, kind, np.size(value), value, False) for code, kind, value in values]}
