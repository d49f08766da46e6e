"""This module decides which format a request is in, and which its reply is to have."""

import functools
import re

from opserve_core.errors import shown
from opserve_core.wire import JSON, MSGPACK

from ..errors import Refusal

NPY, PNG, JPEG = "application/x-npy", "image/png", "image/jpeg"
FILE_TYPES = (NPY, PNG, JPEG)  # A body of one of these types is the input itself.

_ALIASES = {"application/x-msgpack": MSGPACK, "application/vnd.msgpack": MSGPACK, "image/jpg": JPEG}
_NAMED = {name: name for name in (JSON, MSGPACK, *FILE_TYPES)} | _ALIASES
# `curl -d` and Python's urllib send these types when nobody has set one.
_UNSET = ("", "application/x-www-form-urlencoded")
_READ_BYTES = 4096  # Only this much of each header is read, which bounds the time and the cache's size.
_QUALITY = re.compile(r";\s*q\s*=\s*([01](?:\.[0-9]*)?)")


def _bare(media_type: str) -> str:
    return media_type.partition(";")[0].strip()


def negotiate(content_type: bytes, accept: bytes) -> tuple[str, str]:
    """Return the request's media type, and the one that a reply in JSON or msgpack is to have."""
    return _negotiate(content_type[:_READ_BYTES], accept[:_READ_BYTES])


@functools.lru_cache(64)
def _negotiate(content_type: bytes, accept: bytes) -> tuple[str, str]:
    given = _bare(content_type.decode("latin-1").lower())
    if given not in _NAMED and given not in _UNSET:
        rule = f"use {JSON} or {MSGPACK}, or for a file {', '.join(FILE_TYPES)}"
        raise Refusal("unsupported_media_type", f"Content-Type {shown(given)} is not supported; {rule}")
    request = _NAMED.get(given, JSON)
    qualities = {}
    for entry in accept.decode("latin-1").lower().split(","):
        quality = _QUALITY.search(entry)
        qualities[_NAMED.get(_bare(entry), _bare(entry))] = float(quality[1]) if quality else 1.0
    of_any = qualities.get("application/*", qualities.get("*/*", 0.0))

    def liking(media_type: str) -> tuple[float, bool, bool]:
        """Rank a format. In a tie, a type that is named beats a wildcard, and then the request's own wins."""
        quality = qualities.get(media_type, of_any)
        return quality, quality > 0 and media_type in qualities, media_type == request

    return request, max((JSON, MSGPACK), key=liking)
