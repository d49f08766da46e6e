"""This module reads a reply, and decides whether and when to try again."""

import email.utils
import random
import time
from typing import Any

import httpx
import numpy as np
from numpy.typing import NDArray

from ..errors import OpserveError, TransportError, UnavailableError, excerpt, proxy_error, service_error
from .service_address import Request, ServiceAddress

_FIRST_BACKOFF, _LONGEST_BACKOFF = 0.1, 5.0
_LONGEST_RETRY_AFTER = 60.0  # A call that is asked to wait longer fails at once, and leaves the choice to its caller.
_LONGEST_PAGE = 1 << 16  # Only this much of an unexpected reply is looked at.
_WORTH_RETRYING = (httpx.NetworkError, httpx.RemoteProtocolError, httpx.ConnectTimeout)


def _retry_after(header: str) -> float:
    if header.isdecimal():
        return float(header)
    date = email.utils.parsedate_tz(header)
    return max(0.0, email.utils.mktime_tz(date) - time.time()) if date else 0.0


class Attempts:
    """This makes every decision about one request, so that the two sessions only do the I/O."""

    def __init__(self, address: ServiceAddress, request: Request) -> None:
        self._url, self._headers, self._request = address.url, address.headers, request
        self._left = address.retries if request.retry else 0
        self._backoff, self._asked_to_wait = _FIRST_BACKOFF, 0.0

    def result(self, response: httpx.Response, body: NDArray[np.uint8]) -> Any:
        """Return the request's result, or raise the error that the reply stands for."""
        url, status = self._url + self._request.path, response.status_code
        request_id = response.headers.get("x-request-id")
        if status != 200:
            self._asked_to_wait = _retry_after(response.headers.get("retry-after", ""))
            raise service_error(status, body.tobytes(), request_id) or proxy_error(
                url, status, self._page(body), request_id, self._request.body.nbytes if self._request.body else 0
            )
        try:
            return self._request.read(body)
        except (ValueError, LookupError, TypeError) as error:
            message = f"{url} sent a reply that is not opserve's: {excerpt(self._page(body))}"
            raise OpserveError(message, "unexpected_reply", None, 200, request_id) from error

    def _page(self, body: NDArray[np.uint8]) -> bytes:
        return self._headers.without_secrets(body[:_LONGEST_PAGE].tobytes())

    def pause_after(self, error: httpx.TransportError | UnavailableError) -> float:
        """Return the seconds to wait before the next attempt, or raise if there is to be none."""
        asked, self._asked_to_wait = self._asked_to_wait, 0.0
        if self._left and isinstance(error, (UnavailableError, *_WORTH_RETRYING)) and asked <= _LONGEST_RETRY_AFTER:
            # Retry-After gets jitter too, or callers who were refused together would all come back together.
            pause = asked + random.SystemRandom().uniform(0.5, 1) * self._backoff
            self._left, self._backoff = self._left - 1, min(2 * self._backoff, _LONGEST_BACKOFF)
            return pause
        if isinstance(error, UnavailableError):
            raise error
        code = "timeout" if isinstance(error, httpx.TimeoutException) else "connection_failed"
        cause = ": ".join(filter(None, (type(error).__name__, str(error))))
        raise TransportError(f"no reply from opserve at {self._url} ({cause})", code) from error
