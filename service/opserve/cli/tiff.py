"""TIFF files."""

from typing import Any, BinaryIO

import numpy as np

from opserve_core.tensors import TensorSpec

from .description import ORIENTATION_TAG, ORIENTATIONS, Colours, Description, Image
from .extras import library
from .palettes import WHITE, painted

_JPEG_COMPRESSIONS = (6, 7, 33007, 34892)
_NEED_OTHER_TAGS = ("cfa", "mask", "logl", "logluv", "linear_raw", "depth_map", "semantic_mask")


def _tifffile() -> Any:
    return library("tifffile", extra="images")


def _colours_of(page: Any) -> Colours:
    photometric, palette = _tifffile().PHOTOMETRIC(page.photometric).name.lower(), None
    if "PhotometricInterpretation" not in page.tags:  # tifffile's default is white as 0
        photometric = "minisblack"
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


def read(file: BinaryIO) -> Image:
    with _tifffile().TiffFile(file) as tiff:
        if len(tiff.series) != 1:
            raise ValueError(f"it holds {len(tiff.series)} series of images; save the one that you want alone")
        series = tiff.series[0]
        pixels, page = series.asarray(), series.keyframe
        colours, orientation = _colours_of(page), page.tags.valueof(ORIENTATION_TAG)
        description = Description(series.axes, None, colours, int(orientation) if orientation in ORIENTATIONS else 1)
        description = description.dropping(
            "colour profile" if "InterColorProfile" in page.tags else None,
            "lookup table" if "ColorMap" in page.tags and colours.palette is None else None,
        )
    if colours.photometric in _NEED_OTHER_TAGS:
        description = description.without_colours()
    if colours.palette is None:
        return Image(pixels, description)
    indexed = Image(pixels.astype(np.uint8) if pixels.dtype == bool else pixels, description)
    return painted(indexed) if colours.extra_samples else indexed  # tifffile cannot write a palette with alpha


def fit(spec: TensorSpec, description: Description) -> Description:
    _tifffile()
    if description.colours:
        return description.dropping("transparency" if description.opacities else None)
    samples = description.samples(spec.shape)
    bands = Colours("minisblack", samples, ("unspecified",) * (samples - 1))
    return description._replace(colours=Colours.usual(samples) if samples in (3, 4) else bands)


def write(file: BinaryIO, image: Image) -> None:
    pixels, description = image
    colours = description.colours
    assert colours is not None
    if colours.samples > 1 and pixels.dtype == bool:  # one bit a sample is for grey pictures alone
        pixels = pixels * np.uint8(255)
    are_samples_last = description.sample_axis(pixels.shape) == pixels.ndim - 1
    _tifffile().imwrite(
        file,
        pixels,
        photometric=colours.photometric,
        planarconfig=None if colours.samples == 1 else "contig" if are_samples_last else "separate",
        extrasamples=colours.extra_samples or None,
        colormap=colours.palette,
        extratags=[(ORIENTATION_TAG, "H", 1, description.orientation, False)] if description.orientation != 1 else [],
        metadata={"axes": description.axes},
    )
