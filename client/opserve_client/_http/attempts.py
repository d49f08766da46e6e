"""Reading a reply, and whether and when to try again."""

import email.utils
import random
import time
from typing import Any

import httpx
import numpy as np
from numpy.typing import NDArray

from ..errors import OpserveError, TransportError, UnavailableError, excerpt, refusal
from .service_address import Request, ServiceAddress

_FIRST_BACKOFF, _LONGEST_BACKOFF = 0.1, 5.0
_LONGEST_RETRY_AFTER = 60.0  # asked to wait longer, a call fails at once and leaves the choice to its caller
_WORTH_RETRYING = (httpx.NetworkError, httpx.RemoteProtocolError, httpx.ConnectTimeout)


def _retry_after(header: str) -> float:
    if header.isdecimal():
        return float(header)
    date = email.utils.parsedate_tz(header)
    return max(0.0, email.utils.mktime_tz(date) - time.time()) if date else 0.0


class Attempts:
    """Every decision about one request, so that the two sessions hold nothing but the I/O."""

    def __init__(self, address: ServiceAddress, request: Request) -> None:
        self._url, self._request = address.url, request
        self._left = address.retries if request.retry else 0
        self._backoff, self._asked_to_wait = _FIRST_BACKOFF, 0.0

    def result(self, response: httpx.Response, body: NDArray[np.uint8]) -> Any:
        url, headers = self._url + self._request.path, response.headers
        if response.status_code != 200:
            self._asked_to_wait = _retry_after(headers.get("retry-after", ""))
            raise refusal(url, response.status_code, body.tobytes(), headers.get("x-request-id"))
        try:
            return self._request.read(body)
        except (ValueError, LookupError, TypeError) as error:
            message = f"{url} sent a reply that is not opserve's: {excerpt(body[:200].tobytes())}"
            raise OpserveError(message, "unexpected_reply", None, 200, headers.get("x-request-id")) from error

    def pause_after(self, error: httpx.TransportError | UnavailableError) -> float:
        """Seconds to wait before the next attempt. Raises if there is to be none."""
        asked, self._asked_to_wait = self._asked_to_wait, 0.0
        if self._left and isinstance(error, (UnavailableError, *_WORTH_RETRYING)) and asked <= _LONGEST_RETRY_AFTER:
            # Jitter on top of Retry-After too, or all who were refused together would come back together.
            pause = asked + random.SystemRandom().uniform(0.5, 1) * self._backoff
            self._left, self._backoff = self._left - 1, min(2 * self._backoff, _LONGEST_BACKOFF)
            return pause
        if isinstance(error, UnavailableError):
            raise error
        code = "timeout" if isinstance(error, httpx.TimeoutException) else "connection_failed"
        cause = ": ".join(filter(None, (type(error).__name__, str(error))))
        raise TransportError(f"no reply from opserve at {self._url} ({cause})", code) from error
