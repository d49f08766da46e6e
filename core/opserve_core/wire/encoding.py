"""This module encodes a map that holds arrays as the pieces of a body."""

from collections.abc import Iterator, Mapping
from typing import Any

import msgspec
import numpy as np
import pybase64
from numpy.typing import NDArray

from .arrays import NAMES, storage
from .formats import ALIGNMENT, CHUNK_BYTES, JSON, WireError
from .lists import to_list

_JOINED_BYTES = 1 << 16  # Up to this size, copying a tensor costs less than a write of its own.
_GAP = msgspec.Raw(b'"\0"')  # This stands for a large tensor's data. JSON has this byte nowhere else.


def _plain(value: object) -> object:
    if isinstance(value, np.generic | np.ndarray):
        return value.tolist()
    raise TypeError(f"a {type(value).__name__} cannot be sent")


_to_json = msgspec.json.Encoder(enc_hook=_plain).encode
_to_msgpack = msgspec.msgpack.Encoder(enc_hook=_plain).encode

# msgpack may spell a short string with 1, 2 or 4 more bytes. Entry n spells a tensor's keys with n more in all,
# which lets its data start on a boundary, where a reader can use it in place.
_PADDED_KEYS = [
    (
        (b"\xd9\x05" if extra & 1 else b"\xa5") + b"dtype",
        (b"\xda\0\x05" if extra & 2 else b"\xa5") + b"shape",
        (b"\xdb\0\0\0\x04" if extra & 4 else b"\xa4") + b"data",
    )
    for extra in range(ALIGNMENT)
]


class Encoded:
    """This is a body of `nbytes` bytes. Iterating gives its pieces, and may be repeated if the arrays are unchanged."""

    def __init__(self, as_base64: bool = False) -> None:
        self.nbytes = 0
        self._as_base64 = as_base64
        self._text: list[bytes] = []  # This is the text since the last large tensor.
        self._parts: list[list[bytes] | memoryview] = [self._text]

    def add_text(self, text: bytes) -> None:
        self.nbytes += len(text)
        self._text.append(text)

    def add_data(self, flat: NDArray[Any]) -> None:
        if flat.nbytes <= _JOINED_BYTES and not self._as_base64:
            self.add_text(flat.tobytes())
        else:
            self.nbytes += -(-flat.nbytes // 3) * 4 if self._as_base64 else flat.nbytes
            self._text = []
            self._parts += flat.view(np.uint8).data, self._text

    def __iter__(self) -> Iterator[bytes | memoryview]:
        step = CHUNK_BYTES // 4 * 3 if self._as_base64 else CHUNK_BYTES
        for part in self._parts:
            if isinstance(part, memoryview):
                for at in range(0, len(part), step):
                    yield pybase64.b64encode(part[at : at + step]) if self._as_base64 else part[at : at + step]
            elif text := b"".join(part):
                yield text

    def __bytes__(self) -> bytes:
        return b"".join(self)


def described(array: NDArray[Any], always_strides: bool) -> tuple[dict[str, Any], NDArray[Any]]:
    """Return a tensor's map without its data, and its elements as they are to be sent."""
    flat, row_major = storage(array)
    header: dict[str, Any] = {"dtype": NAMES[flat.dtype], "shape": array.shape}
    if always_strides or not row_major:
        laid_out = array if array.flags.c_contiguous or not row_major else flat.reshape(array.shape)
        header["strides"] = [max(stride, 0) // array.itemsize for stride in laid_out.strides]
    return header, flat


def _with_lists(value: object, strides: bool) -> object:
    if isinstance(value, np.ndarray):
        header, flat = described(value, strides)
        return header | {"data": to_list(flat)}
    return {key: _with_lists(item, strides) for key, item in value.items()} if isinstance(value, dict) else value


def _write_json(body: Encoded, message: dict[str, Any], strides: bool) -> None:
    large: list[NDArray[Any]] = []

    def tensor(value: object) -> object:
        if not isinstance(value, np.ndarray):
            return _plain(value)
        header, flat = described(value, strides)
        if flat.nbytes <= _JOINED_BYTES:
            header["data"] = msgspec.Raw(b'"%s"' % pybase64.b64encode(flat.tobytes()))
        else:
            header["data"] = _GAP
            large.append(flat)
        return header

    text = msgspec.json.encode(message, enc_hook=tensor)
    for flat in large:
        before, _, text = text.partition(b"\0")
        body.add_text(before)
        body.add_data(flat)
    body.add_text(text)


def _write_msgpack(body: Encoded, value: NDArray[Any] | dict[str, Any], strides: bool) -> None:
    if isinstance(value, np.ndarray):
        header, flat = described(value, strides)
        start = b"\x84\xa7strides" + _to_msgpack(header["strides"]) if "strides" in header else b"\x83"
        values = _to_msgpack(header["dtype"]), _to_msgpack(header["shape"]), b"\xc6" + flat.nbytes.to_bytes(4)
        keys = _PADDED_KEYS[-(body.nbytes + len(start) + sum(map(len, values + _PADDED_KEYS[0]))) % ALIGNMENT]
        body.add_text(b"".join((start, keys[0], values[0], keys[1], values[1], keys[2], values[2])))
        body.add_data(flat)
    else:
        body.add_text(bytes([0x80 + len(value)]) if len(value) < 16 else b"\xdf" + len(value).to_bytes(4))
        for key, item in value.items():
            if isinstance(item, (np.ndarray, dict)):
                body.add_text(_to_msgpack(key))
                _write_msgpack(body, item, strides)
            else:
                body.add_text(_to_msgpack(key) + _to_msgpack(item))


def encode(message: Mapping[str, Any], media_type: str, *, lists: bool = False, strides: bool = False) -> Encoded:
    """Encode a message. Each array that is one of its values, or a value of a dict within it, becomes a tensor.

    An array that is dense but not row-major, such as a channels-last one, goes as it lies, with its strides.
    `strides` gives every tensor its strides, and `lists` writes data as lists of numbers.
    """
    as_json = media_type == JSON
    body = Encoded(as_base64=as_json)
    try:
        if lists:
            body.add_text((_to_json if as_json else _to_msgpack)(_with_lists(dict(message), strides)))
        else:
            (_write_json if as_json else _write_msgpack)(body, dict(message), strides)
    except (TypeError, OverflowError, UnicodeError) as error:
        raise WireError(f"cannot write this as {media_type}: {error}") from None
    return body
