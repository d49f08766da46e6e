"""This package is the wire format that the service and the SDK share: maps that hold tensors, as JSON or msgpack.

`encode` turns a map that holds arrays into pieces to send. `decode` turns a body into a map whose tensors are still
maps, and `to_array` turns one of those into an array. None of them copies a large tensor whole.
"""

from .arrays import storage, to_array
from .base64_text import Base64Text
from .decoding import DecodingLimits, decode
from .encoding import Encoded, described, encode
from .formats import JSON, MSGPACK, LimitError, WireError, kind_of
from .lists import count_values, to_list

__all__ = [
    "JSON",
    "MSGPACK",
    "Base64Text",
    "DecodingLimits",
    "Encoded",
    "LimitError",
    "WireError",
    "count_values",
    "decode",
    "described",
    "encode",
    "kind_of",
    "storage",
    "to_array",
    "to_list",
]
