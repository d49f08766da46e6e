"""JPEG files, which are only read."""

from typing import BinaryIO

import numpy as np

from . import exif, resolutions
from .description import Colours, Description, Image
from .extras import library

_JFIF_UNITS = {1: "inch", 2: "centimeter"}
_NOT_CARRIED = {"comment": "comment", "xmp": "XMP", "photoshop": "IPTC", "mp": "later frames"}


def read(file: BinaryIO) -> Image:
    with library("PIL.JpegImagePlugin", extra="images").JpegImageFile(file) as picture:
        pixels, said = np.asarray(picture), picture.info
        colours = Colours("separated", 4) if picture.mode == "CMYK" else Colours.usual(len(picture.getbands()))
    description = Description("YXS"[: pixels.ndim], colours=colours, profile=said.get("icc_profile") or b"")
    description = exif.described(said.get("exif", b""), description)
    description = resolutions.described(
        said.get("jfif_density", (0, 0)), _JFIF_UNITS.get(said.get("jfif_unit")), description
    )
    return Image(pixels, description.dropping(*map(_NOT_CARRIED.get, said)))
