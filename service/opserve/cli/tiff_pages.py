"""Finding the image among a TIFF's pages, and opening its cells."""

import contextlib
import logging
import logging.handlers
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np

from opserve_core.pieces import sizing

from .extras import library
from .stored_arrays import Blamed, ZarrArray

_LOST_CELLS = re.compile("page offset|first page|corrupted|missing \\d+ frames|failed to (read|reshape)")


@contextlib.contextmanager
def _refusing_damage() -> Iterator[None]:
    """tifffile only logs it, and goes on with fewer pages, or with zeros."""
    log, logger = logging.handlers.BufferingHandler(2**62), logging.getLogger("tifffile")
    logger.addHandler(log)
    try:
        yield
    finally:
        logger.removeHandler(log)
    if damage := next(filter(_LOST_CELLS.search, (record.getMessage() for record in log.buffer)), None):
        raise ValueError(f"it is damaged or cut short: {re.sub('^<.*?> ', '', damage)}")


def _images_in(tiff: Any) -> list[Any]:
    whole = [series for series in tiff.series if not (series.keyframe.is_mask or series.keyframe.is_reduced)]
    return whole or list(tiff.series)


def _picked(images: list[Any], asked: str | None) -> Any:
    """By its name, or its number from 0."""
    if not images:
        raise ValueError("it holds no image")
    if not asked and len(images) == 1:
        return images[0]
    numbered = {str(number): series for number, series in enumerate(images)}
    named = {series.name: series for series in images if series.name}
    offered = named if len(named) == len(images) else numbered  # names may be absent, or repeat
    choices = numbered | offered
    if asked is None or asked not in choices:
        listed = ", ".join(f"{name} {list(series.shape)}" for name, series in list(offered.items())[:20])
        raise ValueError(f"it holds {len(images)} series of images; add :NAME to pick one of {listed}")
    return choices[asked]


@contextlib.contextmanager
def opened_series(source: Path | BinaryIO, name: str | None) -> Iterator[Any]:
    tifffile = library("tifffile", extra="images")
    with contextlib.ExitStack() as files:
        with _refusing_damage():
            tiff = files.enter_context(tifffile.TiffFile(source))
            images = _images_in(tiff)
            if not name and len(images) > 1 and tiff.is_shaped and all(len(series) == 1 for series in images):
                # Pages that were appended each claim to be a whole image. Without those claims, like pages are a stack.
                stacks = _images_in(files.enter_context(tifffile.TiffFile(source, offset=0, is_shaped=False)))
                images = stacks if len(stacks) == 1 else images
        with _refusing_damage():
            yield _picked(images, name)


def mask_of(series: Any) -> Any:
    """The series that says which of its pixels are shown, if there is one."""
    pixels = [length for letter, length in zip(series.axes, series.shape, strict=True) if letter != "S"]
    return next((mask for mask in series.parent.series if mask.keyframe.is_mask and list(mask.shape) == pixels), None)


def cells_of(series: Any, source: Path | BinaryIO, blamed: Blamed) -> Any:
    """Those of a large file are read only when they are sliced."""
    for page in filter(None, series if series.dataoffset is None else [series.keyframe]):
        ends = map(sum, zip(page.dataoffsets, page.databytecounts, strict=False))
        if max(ends, default=0) > page.parent.filehandle.size:
            raise ValueError("it is cut short")  # some decoders would make up the rest
    if series.nbytes <= sizing.PIECE_BYTES or not isinstance(source, Path):
        return series.asarray()
    if series.dataoffset is not None:
        dtype = series.dtype.newbyteorder(series.parent.byteorder)
        return np.memmap(series.parent.filehandle.path, dtype, "r", series.dataoffset, series.shape)
    return ZarrArray(library("zarr", extra="images").open(series.aszarr(level=0), mode="r"), blamed)
