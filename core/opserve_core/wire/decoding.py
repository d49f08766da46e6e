"""This module decodes a body into a map.

A parser holds the GIL and builds objects many times the size of its input, so it never sees a large body. Tensor data
is lifted out first, and what is left, the text, is measured against the limits before it is parsed.
"""

import functools
import json
import re
import secrets
import sys
from dataclasses import dataclass
from typing import Any, NamedTuple

import msgspec

from opserve_core.errors import shown

from .base64_text import Base64Text
from .formats import ALIGNMENT, CHUNK_BYTES, JSON, LimitError, WireError, kind_of


@dataclass(frozen=True)
class DecodingLimits:
    list_bytes: int = sys.maxsize  # This limits all of a body but its binary and base64 data.
    list_items: int = sys.maxsize  # This limits the entries of all its lists and maps.
    nesting: int = 64

    @functools.cached_property
    def containers(self) -> int:
        """Return the limit on lists, maps or keys. Each holds the GIL several times as long as a number does."""
        return min(self.list_items, max(1 << 17, self.list_items // 4))


_NO_LIMITS = DecodingLimits()
_PARSED_WHOLE_BYTES = 1 << 15
_DATA_STRING = re.compile(rb'"data"\s{0,64}:\s{0,64}"')
_ALL_BUT_MARKS = bytes(set(range(256)) - set(b",[{:"))
_LIFTED = secrets.token_hex(8)  # No sender can know this key.
_JSON_HINTS = dict.fromkeys("/#", "; JSON has no comments") | dict.fromkeys("]}", "; is there a trailing comma?")
# The parser is not strict, because the `base64` command breaks its lines, and shells paste them into strings.
_parse_json = json.JSONDecoder(strict=False).decode


def _too_much_text(cause: str = "") -> LimitError:
    return LimitError(f"the body has too many bytes of lists and fields{cause}", "list_bytes")


def _too_many_items() -> LimitError:
    return LimitError("the body has too many list entries", "list_items")


def _too_deep() -> LimitError:
    return LimitError("the body's lists and maps are nested too deeply", "nesting")


def _closing_quote(body: memoryview, at: int) -> int:
    step = 256
    while at < len(body):
        if (found := bytes(body[at : at + step]).find(b'"')) >= 0:
            return at + found
        at, step = at + step, min(2 * step, CHUNK_BYTES)
    raise WireError("the body is not valid JSON: it ends inside a tensor's data")


def _lift_strings(body: memoryview, room: int) -> tuple[bytes, list[Base64Text]]:
    """Return the JSON with a numbered stand-in for each `data` string, and those strings."""
    text: list[bytes | memoryview] = []
    lifted: list[Base64Text] = []
    at = 0
    while match := _DATA_STRING.search(body, at, min(at + room, len(body))):
        start, end = match.end(), _closing_quote(body, match.end())
        text += body[at : start - 1], b'{"%s":%d}' % (_LIFTED.encode(), len(lifted))
        lifted.append(Base64Text(body[start:end], body[start - start % ALIGNMENT : end]))
        room, at = room - (start - at) - len(_LIFTED), end + 1
    if len(body) - at > room:
        encoding = json.detect_encoding(bytes(body[:4]))
        raise _too_much_text() if "utf-8" in encoding else _too_much_text(f"; it is {encoding}, so save it as UTF-8")
    return b"".join([*text, body[at:]]), lifted


def _without_first_data(text: bytes) -> bytes:
    """Return a small body without its first `data` string, which is most of it and has no lists or maps to count."""
    match = _DATA_STRING.search(text)
    return text[: match.end()] + text[text.find(b'"', match.end()) :] if match else text


def _parse_small(text: bytes) -> object:
    try:
        return msgspec.json.decode(text)
    except (ValueError, msgspec.DecodeError):  # Python's parser is slower, but takes more and explains better.
        return _parse_json(text.decode(json.detect_encoding(text)))


def _decode_json(body: memoryview, limits: DecodingLimits) -> dict[str, Any]:
    small = len(body) <= min(_PARSED_WHOLE_BYTES, limits.list_bytes)
    text, lifted = (bytes(body), []) if small else _lift_strings(body, limits.list_bytes)
    marks = (_without_first_data(text) if small else text).translate(None, _ALL_BUT_MARKS)
    lists, maps = marks.count(b"["), marks.count(b"{")
    if marks.count(b",") > limits.list_items or max(lists, maps, marks.count(b":")) > limits.containers:
        raise _too_many_items()
    message = _as_map(_parse(text, lifted, small))
    if lists + maps > limits.nesting:  # Nothing but the depth can be wrong with what JSON holds.
        _check_contents(message, limits.nesting)
    return message


def _parse(text: bytes, lifted: list[Base64Text], small: bool) -> object:
    try:
        if small:
            return _parse_small(text)
        return json.loads(
            text,
            strict=False,
            object_hook=lambda map: lifted[map[_LIFTED]] if _LIFTED in map else map,
            # Other threads get their turn only while Python code runs, so each number passes through some.
            parse_float=lambda digits: float(digits),
            parse_int=lambda digits: int(digits),
        )
    except json.JSONDecodeError as error:
        place = f"line {error.lineno}, column {error.colno}{', not counting tensor data' if lifted else ''}"
        hint = _JSON_HINTS.get(error.doc[error.pos : error.pos + 1], "")
        raise WireError(f"the body is not valid JSON: {error.msg} ({place}){hint}") from None
    except UnicodeError:
        raise WireError("the body is not UTF-8 text, as JSON is; msgpack needs its own Content-Type") from None
    except ValueError:
        raise WireError("the body has a number with thousands of digits") from None


# For the first byte of a msgpack value of a fixed size, this gives that size.
_FIXED = dict.fromkeys([*range(0x80), *range(0xE0, 0x100), 0xC0, 0xC2, 0xC3], 1)
_FIXED |= {0xCA: 5, 0xCB: 9, 0xCC: 2, 0xCD: 3, 0xCE: 5, 0xCF: 9, 0xD0: 2, 0xD1: 3, 0xD2: 5, 0xD3: 9}
_FIXED |= {0xA0 + length: 1 + length for length in range(32)}
# For any other first byte, this gives the value's kind, and the width of the length that follows. With no width, the
# length is in the first byte.
_SIZED = {0x80 + length: ("map", 0) for length in range(16)} | {0x90 + length: ("list", 0) for length in range(16)}
_SIZED |= {0xC4: ("bin", 1), 0xC5: ("bin", 2), 0xC6: ("bin", 4), 0xD9: ("str", 1), 0xDA: ("str", 2), 0xDB: ("str", 4)}
_SIZED |= {0xDC: ("list", 2), 0xDD: ("list", 4), 0xDE: ("map", 2), 0xDF: ("map", 4)}
_SIZED |= {0xC7: ("extension", 1), 0xC8: ("extension", 2), 0xC9: ("extension", 4)}
_FIXED_EXTENSIONS = {0xD4: 1, 0xD5: 2, 0xD6: 4, 0xD7: 8, 0xD8: 16}  # The values are their lengths.
_SIZED |= dict.fromkeys(_FIXED_EXTENSIONS, ("extension", 0))
_LONGEST_KEY = 32
_STAND_IN = b"\xd6\0"  # This starts an extension of four bytes, which hold a bin's number.


class _Extension:
    """This stands for a msgpack extension until it is known in which field that lies."""


class _Outline(NamedTuple):
    """An outline is a msgpack body without the contents of its bins."""

    text: bytes  # This has a numbered stand-in for each bin.
    bins: list[slice | None]  # An extension has None.
    between: list[slice]  # These cover all of the body that is not in `bins`.
    bytes_between: bytes

    def fits(self, body: memoryview) -> bool:
        return b"".join(map(body.__getitem__, self.between)) == self.bytes_between


# These are the outlines of accepted bodies, by length. A caller's next body mostly differs only in its bins.
_outlines: dict[tuple[int, DecodingLimits], _Outline] = {}
_MOST_OUTLINES, _MOST_OUTLINE_BYTES = 256, 1024


def _outline(body: memoryview, limits: DecodingLimits) -> _Outline:
    text: list[bytes | memoryview] = []
    bins: list[slice | None] = []
    between: list[slice] = []
    at = copied = items = containers = lifted_bytes = 0
    pending, end = 1, len(body)
    while pending and at + pending <= end:
        pending -= 1
        first = body[at]
        if first in _FIXED:
            at += _FIXED[first]
            continue
        if first not in _SIZED:
            raise WireError(f"the body has msgpack's reserved type at byte {at}")
        kind, width = _SIZED[first]
        start, at = at, at + 1 + width
        length = int.from_bytes(body[start + 1 : at]) if width else first & 15
        if kind == "str":
            at += length
        elif kind in ("bin", "extension"):
            text += body[copied:start], _STAND_IN + len(bins).to_bytes(4)
            if kind == "extension":
                length = 1 + _FIXED_EXTENSIONS.get(first, length)  # Its type comes first.
            bins.append(slice(at, at + length) if kind == "bin" else None)
            between.append(slice(copied, at))
            copied = at = at + length
            lifted_bytes += length
        else:
            pending += 2 * length if kind == "map" else length
            items += length
            containers += max(1, length) if kind == "map" else 1
            if (items > limits.list_items or containers > limits.containers + 1) and at + pending <= end:
                raise _too_many_items()
    if pending or at != end:
        cause = "it is cut short" if pending or at > end else f"its first value ends at byte {at} of {end}"
        hint = "; it looks like JSON, which needs its own Content-Type" if body[0] == ord("{") else ""
        raise WireError(f"the body is not valid msgpack: {cause}{hint}")
    if end - lifted_bytes > limits.list_bytes:
        raise _too_much_text()
    between.append(slice(copied, end))
    return _Outline(b"".join([*text, body[copied:]]), bins, between, b"".join(map(body.__getitem__, between)))


def _filled_in(outline: _Outline, body: memoryview) -> dict[str, Any]:
    def lifted(_: int, number: memoryview) -> object:
        if (place := outline.bins[int.from_bytes(number)]) is None:
            return _Extension()
        data = body[place]
        return bytes(data) if len(data) <= _LONGEST_KEY else data  # A view cannot be a key.

    try:
        value = msgspec.msgpack.decode(outline.text, ext_hook=lifted)
    except (msgspec.DecodeError, ValueError, TypeError):
        raise WireError("the body is not valid msgpack: keys must be strings, and strings UTF-8") from None
    return _as_map(value)


def _decode_msgpack(body: memoryview, limits: DecodingLimits) -> dict[str, Any]:
    key = len(body), limits
    if (outline := _outlines.get(key)) and outline.fits(body):
        return _filled_in(outline, body)
    outline = _outline(body, limits)
    message = _filled_in(outline, body)
    _check_contents(message, limits.nesting)
    if len(outline.text) <= _MOST_OUTLINE_BYTES:
        if len(_outlines) >= _MOST_OUTLINES:
            _outlines.clear()
        _outlines[key] = outline
    return message


_KEY_TYPES, _CHECKED_TYPES = {str}, {list, dict, _Extension}
_TENSOR_FORM = "a tensor is a map of dtype, shape and data, with a bin as its data"


def _unsupported_in(value: object, most_levels: int) -> str | None:
    """Describe the first thing within a value that the wire format does not allow, if there is one."""
    level: list[Any] = [value]
    for _ in range(most_levels):
        inner = []
        for parent in level:
            if type(parent) is _Extension:
                return f"a msgpack extension; {_TENSOR_FORM}"
            if type(parent) is dict:
                if b"nd" in parent:
                    return f"an array as msgpack-numpy writes it; {_TENSOR_FORM}"
                if not _KEY_TYPES.issuperset(map(type, parent)):
                    return "a map whose keys are not all strings"
                parent = parent.values()
            for child in parent:
                if type(child) in _CHECKED_TYPES:
                    inner.append(child)
        if not inner:
            return None
        level = inner
    raise _too_deep()


def _as_map(value: object) -> dict[str, Any]:
    if not isinstance(value, dict):
        raise WireError(f"the body must be one map of fields, not {kind_of(value)}")
    return value


def _check_contents(message: dict[str, Any], most_levels: int) -> None:
    if not _KEY_TYPES.issuperset(map(type, message)):
        raise WireError("the body has a map whose keys are not all strings")
    for field, value in message.items():
        if type(value) in _CHECKED_TYPES and (found := _unsupported_in(value, most_levels - 1)):
            raise WireError(f"{shown(field)[1:-1]} holds {found}", field)


def decode(
    body: bytes | bytearray | memoryview, media_type: str, limits: DecodingLimits = _NO_LIMITS
) -> dict[str, Any]:
    """Return the map in a body. Each tensor's `data` is for `to_array`, which may view or overwrite the body."""
    if not len(body):
        raise WireError("the body is empty")
    try:
        return (_decode_json if media_type == JSON else _decode_msgpack)(memoryview(body), limits)
    except RecursionError:
        raise _too_deep() from None
