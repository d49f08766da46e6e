"""The two media types, and what reading or writing them raises."""

JSON = "application/json"
MSGPACK = "application/msgpack"

# Bulk data is handled this much at a time: a piece stays in cache, and no call holds the GIL for long.
PIECE_BYTES = 1 << 18
ALIGNMENT = 8


class WireError(ValueError):
    """A body or a tensor is not in the wire format. The sentence never holds tensor data."""


class LimitError(WireError):
    """A body is past the field of `Limits` that `limit` names."""

    def __init__(self, message: str, limit: str) -> None:
        super().__init__(message)
        self.limit = limit
