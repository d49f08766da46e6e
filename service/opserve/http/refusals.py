"""This module turns a refusal into HTTP: a status, headers and one JSON envelope."""

import json
from collections.abc import Sequence
from typing import TypeAlias

from opserve_kernels import ArgumentError, DeviceLostError, NoSuchDeviceError

from ..errors import Code, Refusal, StartupError

Headers: TypeAlias = Sequence[tuple[bytes, bytes]]

STATUS: dict[Code, int] = {
    "malformed_body": 400,
    "unauthorized": 401,
    "forbidden": 403,
    "not_found": 404,
    "method_not_allowed": 405,
    "timeout": 408,
    "too_large": 413,
    "unsupported_media_type": 415,
    "invalid_argument": 422,
    "no_such_device": 422,
    "no_such_region": 422,
    "overloaded": 429,
    "internal": 500,
    "unavailable": 503,
    "out_of_memory": 503,
}


class RefusalWithHeader(Refusal):
    def __init__(self, code: Code, message: str, name: bytes, value: bytes) -> None:
        super().__init__(code, message)
        self.header = name, value


def headers_of(refusal: Refusal) -> Headers:
    if isinstance(refusal, RefusalWithHeader):
        return [refusal.header]
    return [(b"retry-after", b"1")] if STATUS[refusal.code] in (429, 503) else []


def envelope(refusal: Refusal, subject: str | None = None) -> bytes:
    """Return the reply's body. Its message starts with `subject`, the operator, whichever layer refused."""
    named = subject is None or refusal.message.startswith(f"{subject}: ")
    message = refusal.message if named else f"{subject}: {refusal.message}"
    # A field's name is the caller's text: of any length, and not always valid Unicode.
    field = refusal.field and refusal.field[:80].encode(errors="replace").decode()
    limit = {"limit": refusal.limit} if refusal.code == "too_large" else {}
    return json.dumps({"error": message, "code": refusal.code, "field": field, **limit}).encode()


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
    if isinstance(error, StartupError):
        return Refusal("unavailable", f"the service cannot start: {error}")
    return Refusal("internal", f"this is a bug in opserve; its log has the trace under request id {request_id}")
