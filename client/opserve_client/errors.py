"""This module has the errors that the SDK raises."""

import contextlib
import json
import re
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
    """The body, a tensor, the output or the work is over a limit of the service, or of a proxy in front of it.

    `limit` is the name of the service's setting, such as "max_body_bytes". It is None if the service named none.
    """

    limit: str | None = None


class UnauthorizedError(OpserveError):
    """The service wants an API key that the call lacks."""


class UnavailableError(OpserveError):
    """The service is overloaded, draining, out of memory or out of a proxy's reach, even after the retries."""


class TransportError(OpserveError):
    """No whole reply came. `code` is "connection_failed" or "timeout"."""


_BY_STATUS: dict[int, type[OpserveError]] = {
    401: UnauthorizedError,
    413: TooLargeError,
    422: InvalidArgumentError,
    429: UnavailableError,
    502: UnavailableError,  # A proxy lost its connection to a replica.
    503: UnavailableError,
    504: UnavailableError,  # A proxy gave up waiting for a replica.
}


def invalid(message: str, field: str | None) -> InvalidArgumentError:
    """Return the error for a bad argument that is caught before anything is sent."""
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
    """Return the start of a body that was not understood, as one line with no HTML that is safe to print."""
    text = re.sub(r"<[^>]*>?", " ", body.decode(errors="replace"))
    short = reprlib.Repr()
    short.maxstring = 200
    return short.repr(" ".join(text.split()))


def service_error(status: int, body: bytes, request_id: str | None) -> OpserveError | None:
    """Return the exception for one of the service's own refusals, or None if the reply is not one."""
    try:
        envelope = json.loads(body)
    except ValueError:
        return None
    match envelope:
        # A gateway's JSON may have the same fields, and its 413 must not be taken for the service's.
        case {"error": str(message), "code": str(code)} if status != 413 or code == "too_large":
            error = _BY_STATUS.get(status, OpserveError)(message, code, envelope.get("field"), status, request_id)
            if isinstance(error, TooLargeError):
                error.limit = envelope.get("limit")
            return error
    return None


def proxy_error(url: str, status: int, page: bytes, request_id: str | None, sent_bytes: int) -> OpserveError:
    """Return the exception for a refusal that came from something in front of the service."""
    # Ray Serve's proxy sends a 500 when a replica dies in the middle of a request.
    kind = UnavailableError if status == 500 else _BY_STATUS.get(status, OpserveError)
    if kind is TooLargeError:
        message = (
            f"a proxy in front of {url} refused a body of {sent_bytes} bytes with status 413 "
            "(its limit is client_max_body_size, if it is nginx)"
        )
    else:
        message = f"{url} answered with status {status}: {excerpt(page)}"
    return kind(message, "unexpected_reply", None, status, request_id)
