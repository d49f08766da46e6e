"""JPEG files, which are only read."""

from typing import BinaryIO

import numpy as np

from .description import ORIENTATION_TAG, ORIENTATIONS, Colours, Description, Image
from .extras import library


def read(file: BinaryIO) -> Image:
    with library("PIL.JpegImagePlugin", extra="images").JpegImageFile(file) as picture:
        pixels, orientation = np.asarray(picture), picture.getexif().get(ORIENTATION_TAG)
        description = Description(
            "YXS"[: pixels.ndim],
            colours=Colours("separated", 4) if picture.mode == "CMYK" else Colours.usual(len(picture.getbands())),
            orientation=orientation if orientation in ORIENTATIONS else 1,
            profile=picture.info.get("icc_profile") or b"",
        )
        return Image(pixels, description.dropping("Exif" if set(picture.getexif()) - {ORIENTATION_TAG} else None))
