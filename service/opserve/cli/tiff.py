"""TIFF files."""

import warnings
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np

from opserve_core.arrays.specs import TensorSpec

from . import geotiff, imagej, ome_tiff, plain_tiff
from .description import ORIENTATION_TAG, ORIENTATIONS, Colours, Description, Image
from .extras import library
from .masks import UNUSED_MASK
from .palettes import WHITE, painted
from .stored_arrays import Blamed
from .tiff_pages import cells_of, mask_of, opened_series
from .tiff_tags import unread_tags

_STRIP_BYTES = 1 << 20  # some readers take a strip whole
_JPEG_COMPRESSIONS = (6, 7, 33007, 34892)
_NEED_OTHER_TAGS = ("cfa", "mask", "logl", "logluv", "linear_raw", "depth_map", "semantic_mask")
# Each reads its own tags, and has `holds`, `fit`, and the `options` with which they are written.
_CONVENTIONS: dict[str | None, Any] = {"ome": ome_tiff, "imagej": imagej, "geotiff": geotiff, "tiff": plain_tiff}


def _tifffile() -> Any:
    return library("tifffile", extra="images")


def _colours_of(page: Any) -> Colours:
    photometric, palette = _tifffile().PHOTOMETRIC(page.photometric).name.lower(), None
    if "PhotometricInterpretation" not in page.tags:  # tifffile's default is white as 0
        photometric = "minisblack"
    if "ColorMap" in page.tags and page.is_geotiff and page.samplesperpixel == 1:  # whatever else it says, for GDAL
        photometric = "palette"
    is_decoded_to_rgb = page.compression in _JPEG_COMPRESSIONS and page.planarconfig == 1 and not page.extrasamples
    if photometric == "ycbcr" and is_decoded_to_rgb:
        photometric = "rgb"
    elif photometric == "palette":
        palette = page.colormap if page.colormap.max() > 255 else page.colormap * 257  # old writers use 8 bits
    elif photometric in ("minisblack", "miniswhite") and page.samplesperpixel == 1 and 1 < page.bitspersample < 8:
        # They are unpacked into bytes, in which they would look nearly black.
        greys = np.linspace(0, WHITE, 2**page.bitspersample).astype(np.uint16)
        photometric, palette = "palette", np.stack([greys if photometric == "minisblack" else greys[::-1]] * 3)
    if palette is not None:
        palette = np.pad(palette, ((0, 0), (0, 256**page.dtype.itemsize - palette.shape[1])), "edge")
    extra_samples = tuple(_tifffile().EXTRASAMPLE(sample).name.lower() for sample in page.extrasamples)
    return Colours(photometric, page.samplesperpixel, extra_samples, palette)


def _by_convention(series: Any, description: Description) -> Description:
    page, tiff = series.keyframe, series.parent
    try:
        if tiff.is_ome:
            return ome_tiff.described(series, description)
        if any(code in page.tags for code in geotiff.TAGS):
            return geotiff.described(page, description)
        if tiff.is_imagej:
            return imagej.described(tiff.imagej_metadata, page, description)
        return plain_tiff.described(page, description)
    except (ArithmeticError, LookupError, SyntaxError, TypeError, ValueError):  # the cells can be read all the same
        return description.dropping("damaged metadata, with any cell sizes or missing value")


def read(source: Path | BinaryIO, name: str | None, blamed: Blamed) -> Image:
    with opened_series(source, name) as series:
        pixels, page = cells_of(series, source, blamed), series.keyframe
        colours, orientation = _colours_of(page), page.tags.valueof(ORIENTATION_TAG)
        description = Description(series.axes, None, colours, int(orientation) if orientation in ORIENTATIONS else 1)
        if (mask := mask_of(series)) is not None:
            description = description._replace(mask=cells_of(mask, source, blamed))
        others = [other.keyframe for other in series.parent.series]
        description = _by_convention(series, description._replace(profile=page.iccprofile or b""))
        description = description.dropping(
            "lookup table" if "ColorMap" in page.tags and colours.palette is None else None,
            "overviews" if series.is_pyramidal or any(other.is_reduced for other in others) else None,
            UNUSED_MASK if mask is None and any(other.is_mask for other in others) else None,
            *unread_tags(series, description),
        )
    if colours.photometric in _NEED_OTHER_TAGS:
        description = description.without_colours()
    if colours.palette is None:
        return Image(pixels, description)
    indexed = Image(np.asarray(pixels, np.uint8) if pixels.dtype == bool else pixels, description)
    return painted(indexed) if colours.extra_samples else indexed  # tifffile cannot write a palette with alpha


def _convention_for(spec: TensorSpec, description: Description) -> str:
    """The input's own where it can hold the result, and otherwise the one that keeps the most."""
    has_holes = description.nodata is not None and not description.channel_names
    is_map = has_holes or any(spacing.size < 0 for spacing in description.spacings.values())
    is_measured = description.spacings or description.channel_names or description.convention == "imagej"
    wishes = [description.convention, "geotiff" if is_map else "ome" if is_measured else None, "tiff"]
    return next(wish for wish in wishes if wish and _CONVENTIONS[wish].holds(spec, description))


def fit(spec: TensorSpec, description: Description) -> Description:
    _tifffile()
    if not description.colours:
        samples = description.samples(spec.shape)
        bands = Colours("minisblack", samples, ("unspecified",) * (samples - 1))
        description = description._replace(colours=Colours.usual(samples) if samples in (3, 4) else bands)
    convention = _convention_for(spec, description)
    fitted: Description = _CONVENTIONS[convention].fit(description)
    return fitted._replace(convention=convention).dropping("transparency" if description.opacities else None)


def _options(spec: TensorSpec, description: Description) -> dict[str, Any]:
    colours = description.colours
    assert colours is not None
    are_samples_last = description.sample_axis(spec.shape) == len(spec.shape) - 1
    own = _CONVENTIONS[description.convention].options(spec, description)
    turning = [(ORIENTATION_TAG, "H", 1, description.orientation, False)] if description.orientation != 1 else []
    return {
        "photometric": colours.photometric,
        "planarconfig": None if colours.samples == 1 else "contig" if are_samples_last else "separate",
        "extrasamples": colours.extra_samples or None,
        "colormap": colours.palette,
        "iccprofile": description.profile or None,
        "metadata": {"axes": description.axes},
        **own,
        "extratags": turning + own.get("extratags", []),
    }


def start(path: Path, spec: TensorSpec, description: Description) -> int:
    """Write all but the cells, and say where they begin. It is not for `bool`, which is packed into bits."""
    row_bytes = spec.shape[(description.axes or "").index("X")] * description.samples(spec.shape) * spec.dtype.itemsize
    options = _options(spec, description) | {"rowsperstrip": max(1, _STRIP_BYTES // row_bytes)}
    with warnings.catch_warnings(action="ignore"):  # that ImageJ's files above 4 GiB have tags for one page alone
        offset, _ = _tifffile().imwrite(path, shape=spec.shape, dtype=spec.dtype, returnoffset=True, **options)
    return int(offset)


def write(file: BinaryIO, image: Image) -> None:
    pixels, description = image
    if description.samples(pixels.shape) > 1 and pixels.dtype == bool:  # one bit a sample is for grey pictures alone
        pixels = pixels * np.uint8(255)
    _tifffile().imwrite(file, pixels, **_options(TensorSpec(pixels.shape, pixels.dtype), description))
