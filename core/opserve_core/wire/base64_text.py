"""This module decodes base64 in pieces and in place, in all the ways that JSON writers spell it."""

import json
from collections.abc import Iterator
from dataclasses import dataclass

import pybase64

from .formats import CHUNK_BYTES, WireError

_URL_SAFE = bytes.maketrans(b"-_", b"+/")
_LONGEST_ESCAPE = len(r"\u002b")
_COMMON_ERRORS = {
    "data:": "a data: URL; send only the base64 of the elements",
    "b'": "Python's repr of bytes; use b64encode(...).decode()",
    "[": "a list inside a string; send the list itself",
}


def _not_base64(start: str) -> WireError:
    found = "".join(f", but {words}" for prefix, words in _COMMON_ERRORS.items() if start.startswith(prefix))
    return WireError(f"data is not valid base64{found}")


def _bare(text: str) -> bytes:
    return text.encode("ascii").translate(_URL_SAFE, b" \t\r\n")


def _decode_rest(letters: bytes) -> bytes:
    return pybase64.b64decode(letters + b"=" * (-len(letters) % 4), validate=True)


def from_string(text: str) -> bytes:
    """Return the bytes of a string that a JSON parser has already read."""
    try:
        try:
            return pybase64.b64decode(text, validate=True)
        except ValueError:
            return _decode_rest(_bare(text))
    except ValueError:
        raise _not_base64(text) from None


def _decode_spelled(text: memoryview) -> Iterator[bytes]:
    """Decode text that has escapes, line breaks or no padding. This is the slower way."""
    letters, at = b"", 0
    while at < len(text):
        piece = bytes(text[at : at + CHUNK_BYTES])
        if at + len(piece) < len(text) and (escape := piece.rfind(b"\\", -_LONGEST_ESCAPE)) > 0:
            piece = piece[:escape]
        at += len(piece)
        letters += _bare(json.loads(f'"{piece.decode("ascii")}"', strict=False))
        whole = max(0, len(letters) - 4) // 4 * 4  # The last group waits, since it alone may be padded.
        if b"=" in letters[:whole]:
            raise ValueError("padding before the end")
        yield pybase64.b64decode(letters[:whole], validate=True)
        letters = letters[whole:]
    yield _decode_rest(letters)


def _decode_pieces(text: memoryview) -> Iterator[bytes]:
    for at in range(0, len(text), CHUNK_BYTES):
        try:
            piece = pybase64.b64decode(text[at : at + CHUNK_BYTES], validate=True)
        except ValueError:
            piece = b""
        if not piece or (len(piece) % 3 and at + CHUNK_BYTES < len(text)):
            yield from _decode_spelled(text[at:])
            return
        yield piece


@dataclass(repr=False)
class Base64Text:
    """This is a JSON string that still lies in its body. `room` starts at or just before it, and ends with it."""

    text: memoryview
    room: memoryview
    _decoded: memoryview | None = None

    def __len__(self) -> int:
        return len(self.text)

    def decode(self) -> memoryview:
        """Overwrite the text with its bytes, which are fewer and so never overtake it."""
        if self._decoded is None:
            room = memoryview(bytearray(len(self.text))) if self.room.readonly else self.room
            filled, start = 0, bytes(self.text[:8]).decode("latin-1")
            try:
                for piece in _decode_pieces(self.text):
                    room[filled : filled + len(piece)] = piece
                    filled += len(piece)
            except ValueError:
                raise _not_base64(start) from None
            self._decoded = room[:filled]
        return self._decoded
