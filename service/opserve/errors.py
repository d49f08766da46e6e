"""These errors say why the service refuses a request, or cannot start."""

from typing import Literal, TypeAlias

Code: TypeAlias = Literal[
    "malformed_body",
    "unauthorized",
    "forbidden",
    "not_found",
    "method_not_allowed",
    "timeout",
    "too_large",
    "unsupported_media_type",
    "invalid_argument",
    "no_such_device",
    "no_such_region",
    "overloaded",
    "internal",
    "unavailable",
    "out_of_memory",
]


class Refusal(Exception):
    """A request is refused. `field` names its field that is at fault, and `limit` the setting that it has passed."""

    def __init__(self, code: Code, message: str, field: str | None = None, *, limit: str | None = None) -> None:
        super().__init__(message)
        self.code, self.message, self.field, self.limit = code, message, field, limit


class StartupError(RuntimeError):
    """The service cannot start as it was asked to."""
