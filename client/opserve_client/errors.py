"""This module has the errors that the SDK raises."""

import contextlib
import json
import reprlib
from collections.abc import Iterator

from opserve_core.errors import ArgumentError


class OpserveError(Exception):
    """A call failed. `str(error)` is the service's message, or the SDK's where the service gave none.

    `status` and `request_id` are None when no reply came.
    """

    def __init__(
        self,
        message: str,
        code: str = "internal",
        field: str | None = None,
        status: int | None = None,
        request_id: str | None = None,
    ) -> None:
        super().__init__(message)
        self.code, self.field, self.status, self.request_id = code, field, status, request_id

    @property
    def message(self) -> str:
        return str(self)


class InvalidArgumentError(OpserveError, ArgumentError):
    """An argument, tensor, index or device is wrong. `field` names it."""


class TooLargeError(OpserveError):
    """The body, a tensor, the output or the work is over one of the service's limits."""


class UnauthorizedError(OpserveError):
    """The service wants an API key that the call lacks."""


class UnavailableError(OpserveError):
    """The service is overloaded, draining or out of memory, and still was after the retries."""


class TransportError(OpserveError):
    """No whole reply came. `code` is "connection_failed" or "timeout"."""


_BY_STATUS: dict[int, type[OpserveError]] = {
    401: UnauthorizedError,
    413: TooLargeError,
    422: InvalidArgumentError,
    429: UnavailableError,
    502: UnavailableError,  # A proxy lost its connection to a replica.
    503: UnavailableError,
}


def invalid(message: str, field: str | None) -> InvalidArgumentError:
    """Return the error for a mistake that is caught before anything is sent."""
    return InvalidArgumentError(message, "invalid_argument", field)


@contextlib.contextmanager
def as_sdk_errors() -> Iterator[None]:
    """Turn any plain `ArgumentError` into the SDK's own kind of it."""
    try:
        yield
    except ArgumentError as error:
        if isinstance(error, OpserveError):
            raise
        raise invalid(str(error), error.field) from None


def excerpt(body: bytes) -> str:
    """Return the start of a body that was not understood, safe to print."""
    short = reprlib.Repr()
    short.maxstring = 200
    return short.repr(" ".join(body[:2000].decode(errors="replace").split()))


def refusal(url: str, status: int, body: bytes, request_id: str | None) -> OpserveError:
    """Return the exception for a reply that is not a 200, from the service or from a proxy in front of it."""
    kind = _BY_STATUS.get(status, OpserveError)
    try:
        envelope = json.loads(body)
    except ValueError:
        envelope = None
    match envelope:
        case {"error": str(message), "code": str(code)}:
            return kind(message, code, envelope.get("field"), status, request_id)
    if status == 500:  # With no envelope it is a proxy's. Ray Serve's sends it when a replica dies in mid-request.
        kind = UnavailableError
    return kind(f"{url} answered with status {status}: {excerpt(body)}", "unexpected_reply", None, status, request_id)
