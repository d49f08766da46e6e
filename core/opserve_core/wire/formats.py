"""This module names the two media types, and the errors that reading or writing them raises."""

JSON = "application/json"
MSGPACK = "application/msgpack"

# Bulk data is handled this much at a time: a piece stays in cache, and no call holds the GIL for long.
CHUNK_BYTES = 1 << 18
ALIGNMENT = 8


class WireError(ValueError):
    """A body or a tensor is not in the wire format. The message never holds tensor data."""

    def __init__(self, message: str, field: str | None = None) -> None:
        super().__init__(message)
        self.field = field


class LimitError(WireError):
    """A body is past the field of `DecodingLimits` that `limit` names."""

    def __init__(self, message: str, limit: str) -> None:
        super().__init__(message)
        self.limit = limit


_KINDS = {list: "a list", dict: "a map", str: "a string", bool: "a boolean", int: "a number", float: "a number"}


def kind_of(value: object) -> str:
    """Return the kind of a decoded value, in words."""
    return "null" if value is None else _KINDS.get(type(value), "binary data")
