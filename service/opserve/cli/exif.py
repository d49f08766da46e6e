"""The Exif of a JPEG or a PNG."""

import struct
import warnings
from typing import Any

from . import resolutions
from .description import ORIENTATION_TAG, ORIENTATIONS, Description
from .extras import library

_DOTS_TAGS, _UNIT_TAG, _INCH = (282, 283), 296, 2


def _no_tags() -> Any:
    return library("PIL.Image", extra="images").Exif()


def described(content: bytes, description: Description) -> Description:
    exif = _no_tags()
    try:
        with warnings.catch_warnings(action="error"):  # Pillow only warns of some damage
            exif.load(content)
            tags = dict(exif)
        orientation, unit = tags.pop(ORIENTATION_TAG, 1), resolutions.UNITS.get(tags.pop(_UNIT_TAG, _INCH))
        description = resolutions.described([tags.pop(tag, 0) for tag in _DOTS_TAGS], unit, description)
    except (SyntaxError, TypeError, UserWarning, ValueError, struct.error):  # viewers show the picture all the same
        return description.dropping("damaged Exif")
    turned = description._replace(orientation=orientation if orientation in ORIENTATIONS else 1)
    return turned.dropping("Exif" if tags else None)


def content_for(orientation: int) -> bytes:
    exif = _no_tags()
    exif[ORIENTATION_TAG] = orientation
    return bytes(exif.tobytes()).removeprefix(b"Exif\0\0")
