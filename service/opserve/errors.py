"""Refusals, and the one table from their codes to HTTP statuses."""

import json
from collections.abc import Sequence
from typing import Literal, TypeAlias

from opserve_kernels import ArgumentError, DeviceLostError, NoSuchDeviceError

Code: TypeAlias = Literal[
    "malformed_body",
    "unauthorized",
    "not_found",
    "method_not_allowed",
    "timeout",
    "too_large",
    "unsupported_media_type",
    "invalid_argument",
    "no_such_device",
    "overloaded",
    "internal",
    "unavailable",
    "out_of_memory",
]
Headers: TypeAlias = Sequence[tuple[bytes, bytes]]

STATUS: dict[Code, int] = {
    "malformed_body": 400,
    "unauthorized": 401,
    "not_found": 404,
    "method_not_allowed": 405,
    "timeout": 408,
    "too_large": 413,
    "unsupported_media_type": 415,
    "invalid_argument": 422,
    "no_such_device": 422,
    "overloaded": 429,
    "internal": 500,
    "unavailable": 503,
    "out_of_memory": 503,
}


class Refusal(Exception):
    def __init__(self, code: Code, sentence: str, field: str | None = None, headers: Headers = ()) -> None:
        super().__init__(sentence)
        self.code, self.sentence, self.field, self.status = code, sentence, field, STATUS[code]
        self.headers = [*headers, (b"retry-after", b"1")] if self.status in (429, 503) else headers

    def envelope(self, subject: str | None = None) -> bytes:
        """The reply's body. The sentence starts with `subject`, the operator, whichever layer refused."""
        named = subject is None or self.sentence.startswith(f"{subject}: ")
        sentence = self.sentence if named else f"{subject}: {self.sentence}"
        # A field's name is the caller's text: of any length, and not always valid Unicode.
        field = self.field and self.field[:80].encode(errors="replace").decode()
        return json.dumps({"error": sentence, "code": self.code, "field": field}).encode()


class Disconnected(Exception):
    """The client has gone, or has stopped reading, so there is nobody to answer."""


class StartupError(RuntimeError):
    """The service cannot start as it was asked to."""


def as_refusal(error: Exception, request_id: str) -> Refusal:
    if isinstance(error, Refusal):
        return error
    if isinstance(error, ArgumentError):
        code: Code = "no_such_device" if isinstance(error, NoSuchDeviceError) else "invalid_argument"
        return Refusal(code, str(error), error.field)
    if isinstance(error, MemoryError):
        return Refusal("out_of_memory", "there is not enough free memory for this request; retry, or send less")
    if isinstance(error, DeviceLostError):
        return Refusal("unavailable", "a GPU has failed, and this server must restart; retry")
    return Refusal("internal", f"this is a bug in opserve; its log has the trace under request id {request_id}")
