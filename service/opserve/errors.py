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
    def __init__(self, code: Code, message: str, field: str | None = None) -> None:
        super().__init__(message)
        self.code, self.message, self.field = code, message, field


class StartupError(RuntimeError):
    """The service cannot start as it was asked to."""
