"""This module reads a footprint that may be in a file."""

import codecs
import contextlib
from typing import Any

import numpy as np

from opserve_core.images.lazy import cells_in, whole

from . import formats
from .addresses import Address
from .fields import parse_footprint
from .palettes import painted

_TEXT_SUFFIXES = (".txt", ".csv", ".tsv", ".json")


def names_a_file(address: Address) -> bool:
    return address.suffix in _TEXT_SUFFIXES or formats.format_named_by(address) is not None


def read_footprint(address: Address) -> Any:
    """Return the footprint in a table, an array, or a picture in which white is 1."""
    if address.suffix in _TEXT_SUFFIXES:
        with address.errors():
            data = address.given_path.read_bytes()
            is_wide = data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))  # Windows saves "Unicode text" so.
            return parse_footprint(data.decode("utf-16" if is_wide else "utf-8-sig"))
    with contextlib.ExitStack() as resources:
        source = formats.read(address, resources)
        colours = source.description.colours
        image = painted(source).image if colours and colours.palette is not None else source.image
        cells = cells_in(image.cells, whole(image.shape))
    if colours and image.axes == "YXS" and (cells[..., :3] == cells[..., :1]).all():  # It was drawn in RGB.
        cells = cells[..., 0]
    return cells != 0 if colours and np.isin(cells, (0, 255)).all() else cells
