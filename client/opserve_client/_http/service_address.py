"""This module turns the SDK's requests into httpx's, addressed to one service."""

import functools
import urllib.request
from collections.abc import AsyncIterator, Callable, Iterator, Mapping
from typing import Any, NamedTuple, cast

import httpx
import numpy as np
from numpy.typing import NDArray

from opserve_core.pieces.progress import Progress
from opserve_core.wire import Encoded

from ..errors import invalid
from .download import Download, SpareBuffer
from .headers import Headers

_CONNECT_TIMEOUT = 5.0
# Idle connections expire before the service (75 s) or a typical load balancer (60 s) closes them.
_LIMITS = httpx.Limits(max_connections=100, max_keepalive_connections=100, keepalive_expiry=50.0)


class Request(NamedTuple):
    """A request is a POST if it has a body, and otherwise a GET."""

    path: str
    read: Callable[[NDArray[np.uint8]], Any]  # It turns the reply's bytes into the call's result.
    body: Encoded | None = None
    media_type: str = ""
    retry: bool = True
    progress: Progress | None = None  # It is called in place of the client's own.
    is_shared: bool = False  # Tasks that ask for this path at the same time share one request.
    conversation: Callable[["Request"], Any] | None = None  # It makes the requests that are sent in place of this one.


def service_url(url: str) -> str:
    """Return a service's URL in its one spelling: with a scheme, and with no slash at the end."""
    try:
        base = httpx.URL(url if "://" in url else f"http://{url}")
    except httpx.InvalidURL as error:
        raise invalid(f"the service's URL cannot be read: {error}", "url") from None
    if base.scheme not in ("http", "https") or not base.host or base.userinfo or base.query or base.fragment:
        raise invalid("the service's URL must look like http://host:port, with at most a path after it", "url")
    return str(base).rstrip("/")


class ServiceAddress:
    """This holds a service's URL, and the headers, timeouts and retries of the requests to it."""

    def __init__(
        self,
        url: str,
        api_key: str,
        headers: Mapping[str, str],
        timeout: float | None,
        retries: int,
        progress: Progress | None,
    ) -> None:
        self.url = service_url(url)
        base = httpx.URL(self.url)
        self.headers = Headers(base.netloc.decode(), api_key, headers)
        if timeout is not None and not timeout > 0:
            raise invalid(f"timeout {timeout!r} must be a positive number of seconds, or None", "timeout")
        if retries < 0:
            raise invalid(f"retries {retries!r} must not be negative", "retries")
        self.retries, self.progress = retries, progress
        self._base = base
        self._url_of = functools.lru_cache(256)(lambda path, root=self.url: httpx.URL(root + path))
        connect = min(timeout or _CONNECT_TIMEOUT, _CONNECT_TIMEOUT)
        self._extensions = {"timeout": httpx.Timeout(timeout, connect=connect).as_dict()}

    def transport_options(self) -> dict[str, Any]:
        """Return the arguments of the default transport, which follows the environment's proxy variables."""
        proxy = urllib.request.getproxies().get(self._base.scheme)
        if proxy and "://" not in proxy:
            proxy = f"http://{proxy}"
        if urllib.request.proxy_bypass(self._base.netloc.decode()):
            proxy = None
        # Plain HTTP has nothing to verify, and loading the trusted certificates is most of a new client's cost.
        return {"limits": _LIMITS, "proxy": proxy, "verify": self._base.scheme == "https"}

    def build(self, request: Request) -> httpx.Request:
        # Requests go straight to a transport: httpx.Client's cookies, redirects and URL merging would only add time.
        url = self._url_of(request.path)
        if (body := request.body) is None:
            return httpx.Request("GET", url, headers=self.headers.now(), extensions=self._extensions)
        headers = [*self.headers.now(), ("Content-Type", request.media_type), ("Content-Length", str(body.nbytes))]
        stream = _Upload(body, request.progress or self.progress)
        return httpx.Request("POST", url, headers=headers, stream=stream, extensions=self._extensions)

    def download(self, request: Request, response: httpx.Response, spare: SpareBuffer) -> Download:
        return Download(response.headers.get("content-length"), spare, request.progress or self.progress)


class _Upload(httpx.SyncByteStream, httpx.AsyncByteStream):
    """This streams a body from the arrays' own memory, and reports its progress."""

    def __init__(self, body: Encoded, progress: Progress | None) -> None:
        self._body, self._progress = body, progress

    def __iter__(self) -> Iterator[bytes]:
        sent = 0
        for chunk in self._body:
            yield cast(bytes, chunk)  # It may be a memoryview, which h11 takes too.
            if self._progress:
                sent += len(chunk)
                self._progress("sent", sent, self._body.nbytes)

    async def __aiter__(self) -> AsyncIterator[bytes]:
        for chunk in self:
            yield chunk
