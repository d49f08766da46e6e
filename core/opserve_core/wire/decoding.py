"""From a body to a map.

A parser holds the GIL and builds objects many times the size of its input, so it never sees a large body. Tensor data
is lifted out first, and what is left, the text, is measured against the limits before it is parsed.
"""

import json
import re
import secrets
import sys
from dataclasses import dataclass
from typing import Any

import msgspec

from .base64_text import Base64Text
from .formats import ALIGNMENT, JSON, PIECE_BYTES, LimitError, WireError


@dataclass(frozen=True)
class Limits:
    list_bytes: int = sys.maxsize  # all of a body but its binary and base64 data
    list_items: int = sys.maxsize  # the entries of all its lists and maps
    nesting: int = 64


_NO_LIMITS = Limits()
_PARSED_WHOLE_BYTES = 1 << 15
_DATA_STRING = re.compile(rb'"data"\s{0,64}:\s{0,64}"')
_LIFTED = secrets.token_hex(8)  # a key that no sender can know
_JSON_HINTS = dict.fromkeys("/#", "; JSON has no comments") | dict.fromkeys("]}", "; is there a trailing comma?")
_parse_json = json.JSONDecoder(strict=False).decode  # not strict: `base64` breaks its lines, and shells paste them


def _too_much_text(advice: str = "send large tensors as base64 or msgpack bin data") -> LimitError:
    return LimitError(f"the body has too many bytes of lists and fields; {advice}", "list_bytes")


def _too_many_items() -> LimitError:
    return LimitError("the body has too many list entries; send large tensors as base64 or msgpack bin", "list_items")


def _too_deep() -> LimitError:
    return LimitError("the body's lists and maps are nested too deeply", "nesting")


def _closing_quote(body: memoryview, at: int) -> int:
    step = 256
    while at < len(body):
        if (found := bytes(body[at : at + step]).find(b'"')) >= 0:
            return at + found
        at, step = at + step, min(2 * step, PIECE_BYTES)
    raise WireError("the body is not valid JSON: it ends inside a tensor's data")


def _lift_strings(body: memoryview, room: int) -> tuple[bytes, list[Base64Text]]:
    """The JSON with a numbered stand-in for each `data` string, and those strings."""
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
        raise _too_much_text() if "utf-8" in encoding else _too_much_text(f"it is {encoding}, so save it as UTF-8")
    return b"".join([*text, body[at:]]), lifted


def _decode_json(body: memoryview, limits: Limits) -> object:
    small = len(body) <= min(_PARSED_WHOLE_BYTES, limits.list_bytes)
    text, lifted = (bytes(body), []) if small else _lift_strings(body, limits.list_bytes)
    if len(text) > limits.list_items and max(text.count(b","), text.count(b"[")) > limits.list_items:
        raise _too_many_items()
    try:
        if not lifted:
            return _parse_json(text.decode(json.detect_encoding(text)))
        return json.loads(text, strict=False, object_hook=lambda map: lifted[map[_LIFTED]] if _LIFTED in map else map)
    except json.JSONDecodeError as error:
        place = f"line {error.lineno}, column {error.colno}{', not counting tensor data' if lifted else ''}"
        hint = _JSON_HINTS.get(error.doc[error.pos : error.pos + 1], "")
        raise WireError(f"the body is not valid JSON: {error.msg} ({place}){hint}") from None
    except UnicodeError:
        raise WireError("the body is not UTF-8 text, as JSON is; msgpack needs its own Content-Type") from None
    except ValueError:
        raise WireError("the body has a number with thousands of digits") from None


# By a msgpack value's first byte: the size of a value that has a fixed one, ...
_FIXED = dict.fromkeys([*range(0x80), *range(0xE0, 0x100), 0xC0, 0xC2, 0xC3], 1)
_FIXED |= {0xCA: 5, 0xCB: 9, 0xCC: 2, 0xCD: 3, 0xCE: 5, 0xCF: 9, 0xD0: 2, 0xD1: 3, 0xD2: 5, 0xD3: 9}
_FIXED |= {0xA0 + length: 1 + length for length in range(32)}
# ... or else its kind, and the width of the length that follows. With no width, the length is in the first byte.
_SIZED = {0x80 + length: ("map", 0) for length in range(16)} | {0x90 + length: ("list", 0) for length in range(16)}
_SIZED |= {0xC4: ("bin", 1), 0xC5: ("bin", 2), 0xC6: ("bin", 4), 0xD9: ("str", 1), 0xDA: ("str", 2), 0xDB: ("str", 4)}
_SIZED |= {0xDC: ("list", 2), 0xDD: ("list", 4), 0xDE: ("map", 2), 0xDF: ("map", 4)}
_STAND_IN = b"\xd6\0"  # an extension with four bytes, which number a bin


def _lift_bins(body: memoryview, limits: Limits) -> tuple[bytes, list[memoryview]]:
    """The msgpack with a numbered stand-in for each bin, and those bins."""
    text: list[bytes | memoryview] = []
    lifted: list[memoryview] = []
    at = copied = items = lifted_bytes = 0
    pending, end = 1, len(body)
    while pending and at + pending <= end:
        pending -= 1
        first = body[at]
        if first in _FIXED:
            at += _FIXED[first]
            continue
        if first not in _SIZED:
            raise WireError(f"the body has a msgpack extension or reserved type at byte {at}; tensor data is a bin")
        kind, width = _SIZED[first]
        start, at = at, at + 1 + width
        length = int.from_bytes(body[start + 1 : at]) if width else first & 15
        if kind == "str":
            at += length
        elif kind == "bin":
            text += body[copied:start], _STAND_IN + len(lifted).to_bytes(4)
            lifted.append(body[at : at + length])
            copied = at = at + length
            lifted_bytes += length
        else:
            pending += 2 * length if kind == "map" else length
            items += length
            if items > limits.list_items and at + pending <= end:
                raise _too_many_items()
    if pending or at != end:
        cause = "it is cut short" if pending or at > end else f"its first value ends at byte {at} of {end}"
        hint = "; it looks like JSON, which needs its own Content-Type" if body[0] == ord("{") else ""
        raise WireError(f"the body is not valid msgpack: {cause}{hint}")
    if end - lifted_bytes > limits.list_bytes:
        raise _too_much_text()
    return b"".join([*text, body[copied:]]), lifted


def _decode_msgpack(body: memoryview, limits: Limits) -> object:
    text, lifted = _lift_bins(body, limits)
    try:
        return msgspec.msgpack.decode(text, ext_hook=lambda _, number: lifted[int.from_bytes(number)])
    except (msgspec.DecodeError, ValueError, TypeError):
        raise WireError("the body is not valid msgpack: keys must be strings, and strings UTF-8") from None


_KEY_TYPES, _CONTAINERS = {str}, {list, dict}


def _check_nesting(message: dict[str, Any], most: int) -> None:
    level: list[Any] = [message]
    for _ in range(most):
        inner = []
        for parent in level:
            if type(parent) is dict:
                if not _KEY_TYPES.issuperset(map(type, parent)):
                    raise WireError("the body has a map whose keys are not all strings")
                parent = parent.values()
            for child in parent:
                if type(child) in _CONTAINERS:
                    inner.append(child)
        if not inner:
            return
        level = inner
    raise _too_deep()


def decode(body: bytes | bytearray | memoryview, media_type: str, limits: Limits = _NO_LIMITS) -> dict[str, Any]:
    """The map in a body. Each tensor's `data` is for `to_array`, which may view or overwrite the body."""
    if not len(body):
        raise WireError("the body is empty")
    try:
        message = (_decode_json if media_type == JSON else _decode_msgpack)(memoryview(body), limits)
    except RecursionError:
        raise _too_deep() from None
    if not isinstance(message, dict):
        raise WireError("the body must be one map of fields")
    _check_nesting(message, limits.nesting)
    return message
