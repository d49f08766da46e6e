"""This module refuses a picture that would take far longer to read than its size and its pixels account for.

A codec cannot be stopped, and it spends time on each part of a file, however little the part holds. The limits are
far above what cameras and editors write.
"""

import collections
import itertools
from collections.abc import Iterator

from ..errors import Refusal

MOST_PNG_CHUNKS = 1 << 17
MOST_COMPRESSED_CHUNKS = 128  # Each profile or text may inflate to megabytes.
MOST_JPEG_SEGMENTS, MOST_JPEG_HEADER_BYTES = 1 << 12, 32 << 20
# Each scan is a pass over all the pixels. A progressive picture has about ten, but a phone may append a video, whose
# bytes look like the start of one by chance.
MOST_JPEG_SCANS = 512
MOST_EXIF_BYTES = 1 << 20

_START_OF_SCAN = b"\xff\xda"
_MARKERS_WITH_LENGTH = frozenset(range(0xC0, 0xFF)) - {0xC8, *range(0xD0, 0xDA), *range(0xF0, 0xFE)}


def _require(count: int, most: int, parts: str) -> None:
    if count > most:
        raise Refusal("too_large", f"the picture has more than {most} {parts}; save it again without them", "input")


def _png_chunks(png: bytes) -> Iterator[tuple[bytes, int]]:
    """Yield each chunk's kind and length."""
    at = 8
    while at + 8 <= len(png) and (kind := png[at + 4 : at + 8]) != b"IEND":
        yield kind, (length := int.from_bytes(png[at : at + 4]))
        at += length + 12


def _check_png(png: bytes) -> None:
    chunks = list(itertools.islice(_png_chunks(png), MOST_PNG_CHUNKS + 1))
    _require(len(chunks), MOST_PNG_CHUNKS, "chunks")
    counts = collections.Counter(kind for kind, _ in chunks)
    _require(counts[b"iCCP"] + counts[b"zTXt"] + counts[b"iTXt"], MOST_COMPRESSED_CHUNKS, "profiles and texts")
    _require(sum(length for kind, length in chunks if kind == b"eXIf"), MOST_EXIF_BYTES, "bytes of Exif")


def _check_jpeg(jpeg: bytes) -> None:
    at, segments, exif_bytes = 2, 0, 0
    while at + 4 <= len(jpeg) and not jpeg.startswith(_START_OF_SCAN, at):
        has_length = jpeg[at] == 0xFF and jpeg[at + 1] in _MARKERS_WITH_LENGTH
        length = 2 + max(2, int.from_bytes(jpeg[at + 2 : at + 4])) if has_length else 1  # Readers skip stray bytes.
        exif_bytes += length if jpeg.startswith(b"Exif\0\0", at + 4) else 0
        at, segments = at + length, segments + 1
        _require(segments, MOST_JPEG_SEGMENTS, "segments")
    _require(at, MOST_JPEG_HEADER_BYTES, "bytes before its pixels")
    _require(exif_bytes, MOST_EXIF_BYTES, "bytes of Exif")
    _require(jpeg.count(_START_OF_SCAN, at), MOST_JPEG_SCANS, "scans")


def check_parts(picture: bytes) -> None:
    """Refuse a PNG or a JPEG with too many parts. Any other fault is left for its reader to describe."""
    if picture.startswith(b"\x89PNG"):
        _check_png(picture)
    elif picture.startswith(b"\xff\xd8"):
        _check_jpeg(picture)
