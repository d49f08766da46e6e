"""This module finds the image among a TIFF's pages, checks that the file holds it, and opens its cells."""

import logging
import math
import struct
from typing import Any

import numpy as np

from opserve_core.pieces import sizing

from ...chunked_arrays import ChunkedArray
from ...description import WHITE, Colours, Storage
from ...errors import library
from ..base import Opening
from ..zarr.arrays import reader_of

_JPEG_COMPRESSIONS = (6, 7, 33007, 34892)
_KEPT_COMPRESSIONS = {1: None, 5: "lzw", 34925: "lzma", 50000: "zstd"}  # The others are deflate, lossy or rare.


def tifffile() -> Any:
    logger = logging.getLogger("tifffile")
    if not logger.handlers:  # It logs the damage that it passes by, which is looked for here.
        logger.addHandler(logging.NullHandler())
    return library("tifffile", extra="images")


def _images_in(tiff: Any) -> list[Any]:
    whole = [series for series in tiff.series if not (series.keyframe.is_mask or series.keyframe.is_reduced)]
    return whole or list(tiff.series)


def _picked(images: list[Any], asked: str | None) -> Any:
    """Return a series by its name, or by its number from 0."""
    if not images:
        raise ValueError("it holds no image")
    if not asked and len(images) == 1:
        return images[0]
    numbered = {str(number): series for number, series in enumerate(images)}
    named = {series.name: series for series in images if series.name}
    offered = named if len(named) == len(images) else numbered  # Names may be absent, or repeat.
    choices = numbered | offered
    if asked is None or asked not in choices:
        listed = ", ".join(f"{name} {list(series.shape)}" for name, series in list(offered.items())[:20])
        raise ValueError(f"it holds {len(images)} series of images; add :NAME to pick one of {listed}")
    return choices[asked]


def _check_no_page_is_lost(tiff: Any) -> None:
    """Refuse a file whose last page points past its end, where tifffile would go on with fewer pages."""
    file, size = tiff.filehandle, tiff.tiff.offsetsize
    if not len(tiff.pages):
        raise ValueError("it is cut short, or holds no image")
    file.seek(tiff.pages.next_page_offset)
    if len(offset := file.read(size)) == size and not tiff.is_scanimage and not tiff.is_ndpi:
        (following,) = struct.unpack(tiff.tiff.offsetformat, offset)
        if following and following + tiff.tiff.tagnosize + tiff.tiff.tagsize > file.size:
            raise ValueError("it is cut short")
        if following > tiff.pages[-1].offset:
            raise ValueError("it is damaged or cut short: one of its pages cannot be read")


def check_cells_are_there(series: Any) -> None:
    """Refuse a series that claims more than its file holds. Decoders would make up the rest."""
    tiff, keyframe = series.parent, series.keyframe
    planes = series.size // max(1, math.prod(keyframe.shape))
    if tiff.is_imagej and len(tiff.series) == 1 and planes < tiff.imagej_metadata.get("images", 1) > len(tiff.pages):
        raise ValueError("it is cut short")
    if series.dataoffset is not None and series.dataoffset + series.nbytes > tiff.filehandle.size:
        raise ValueError("it is cut short")
    for page in series if series.dataoffset is None else [keyframe]:
        if page is None:
            raise ValueError("it is damaged or cut short: some of its planes are missing")
        is_all_there = keyframe.compression == 1 and sum(page.databytecounts) >= keyframe.nbytes
        if min(len(page.dataoffsets), len(page.databytecounts)) < math.prod(keyframe.chunked) and not is_all_there:
            raise ValueError("it lists fewer strips or tiles than its size needs")
        if max(map(sum, zip(page.dataoffsets, page.databytecounts, strict=False))) > page.parent.filehandle.size:
            raise ValueError("it is cut short")


def open_series(opening: Opening) -> Any:
    """Return the series that the user named, or the file's only one."""
    source, name = opening.file if opening.is_pipe else opening.address.given_path, opening.address.member
    try:
        tiff = opening.resources.enter_context(tifffile().TiffFile(source))
        _check_no_page_is_lost(tiff)
        images = _images_in(tiff)
        if not name and len(images) > 1 and tiff.is_shaped and all(len(series) == 1 for series in images):
            # Pages that were appended each claim to be a whole image. Without those claims, like pages are a stack.
            plain = opening.resources.enter_context(tifffile().TiffFile(source, offset=0, is_shaped=False))
            images = stacks if len(stacks := _images_in(plain)) == 1 else images
    except struct.error:
        raise ValueError("it is cut short") from None
    series = _picked(images, name)
    if series.keyframe.dtype is None:
        raise ValueError("its samples are of a type that cannot be read")
    check_cells_are_there(series)
    return series


def mask_of(series: Any) -> Any:
    """Return the series that says which of this one's pixels are shown, if there is one."""
    pixels = [length for letter, length in zip(series.axes, series.shape, strict=True) if letter != "S"]
    return next((mask for mask in series.parent.series if mask.keyframe.is_mask and list(mask.shape) == pixels), None)


def cells_of(series: Any, opening: Opening) -> Any:
    """Return a series' cells. Those of a large file are read only when they are sliced."""
    if series.nbytes <= sizing.PIECE_BYTES:
        return series.asarray()
    if series.dataoffset is not None and not opening.is_pipe:
        dtype = series.dtype.newbyteorder(series.parent.byteorder)
        return np.memmap(series.parent.filehandle.path, dtype, "r", series.dataoffset, series.shape)
    array = library("zarr", extra="images").open(opening.resources.enter_context(series.aszarr(level=0)), mode="r")
    return ChunkedArray(
        array.shape, array.dtype, array.chunks, reader_of(array), opening.address.errors, opening.scratch
    )


def colours_of(page: Any) -> Colours:
    photometric, palette = tifffile().PHOTOMETRIC(page.photometric).name.lower(), None
    if "PhotometricInterpretation" not in page.tags:  # tifffile's default is white as 0.
        photometric = "minisblack"
    if (
        "ColorMap" in page.tags and page.is_geotiff and page.samplesperpixel == 1
    ):  # GDAL shows it, whatever else is said.
        photometric = "palette"
    is_decoded_to_rgb = page.compression in _JPEG_COMPRESSIONS and page.planarconfig == 1 and not page.extrasamples
    # Samples of 1 bit are read as bool, and those of other odd sizes are unpacked into a larger type.
    is_odd = (
        page.dtype.kind == "u" and isinstance(page.bitspersample, int) and page.bitspersample < 8 * page.dtype.itemsize
    )
    if photometric == "palette" and page.colormap is None:
        raise ValueError("it is damaged, as it lacks its palette")
    if photometric == "ycbcr" and is_decoded_to_rgb:
        photometric = "rgb"
    elif photometric == "palette":
        palette = page.colormap if page.colormap.max() > 255 else page.colormap * (WHITE // 255)  # Some have 8 bits.
        palette = np.pad(palette, ((0, 0), (0, max(0, 256**page.dtype.itemsize - palette.shape[1]))), "edge")
    extra_samples = tuple(tifffile().EXTRASAMPLE(sample).name.lower() for sample in page.extrasamples)
    bits = page.bitspersample if is_odd and palette is None else None
    return Colours(photometric, page.samplesperpixel, extra_samples, palette, bits=bits)


def storage_of(series: Any) -> Storage:
    page, levels = series.keyframe, [level.keyframe for level in series.levels[1:]]
    if not levels and len(_images_in(series.parent)) == 1:
        levels = [other.keyframe for other in series.parent.series if other.keyframe.is_reduced]
    return Storage(
        _KEPT_COMPRESSIONS.get(page.compression, "deflate"),
        page.predictor != 1,
        (page.tilelength, page.tilewidth) if page.is_tiled else None,
        overview_factors(page, levels),
    )


def overview_factors(page: Any, overviews: Any) -> tuple[int, ...]:
    """Return how many times smaller than a page each of these is."""
    side = "imagewidth" if page.imagewidth >= page.imagelength else "imagelength"
    ratios = (getattr(page, side) / getattr(other, side) for other in overviews if not other.is_mask)
    # A level's length is rounded up, which makes the ratio of a small one less than its power of 2.
    factors = (2 ** round(math.log2(ratio)) if ratio > 6 else round(ratio) for ratio in ratios)
    return tuple(sorted({factor for factor in factors if factor > 1}))
