"""Where the service is, and a call as httpx's request to it."""

import functools
import urllib.request
from collections.abc import AsyncIterator, Callable, Iterator
from typing import Any, NamedTuple, cast

import httpx
import numpy as np
from numpy.typing import NDArray

from opserve_core.pieces.progress import Progress
from opserve_core.wire import Encoded
from opserve_core.wire.formats import CHUNK_BYTES

from ..errors import invalid
from .download import Download, SpareBuffer

_CONNECT_TIMEOUT = 5.0
# Idle connections expire before the service (75 s) or a typical load balancer (60 s) closes them.
_LIMITS = httpx.Limits(max_connections=100, max_keepalive_connections=100, keepalive_expiry=50.0)


class Request(NamedTuple):
    path: str
    read: Callable[[NDArray[np.uint8]], Any]  # from the reply's bytes to the call's result
    body: Encoded | None = None
    media_type: str = ""
    retry: bool = True
    progress: Progress | None = None  # in place of the client's own
    is_shared: bool = False  # tasks that ask for its path at the same time get one answer
    conversation: Callable[["Request"], Any] | None = None  # makes the requests that take its place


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
    """Where the service is, and how patiently it is called."""

    def __init__(
        self, url: str, api_key: str | None, timeout: float | None, retries: int, progress: Progress | None
    ) -> None:
        self.url = service_url(url)
        base = httpx.URL(self.url)
        if api_key and not (api_key.isascii() and api_key.isprintable()):
            raise invalid("api_key must be printable ASCII", "api_key")
        if timeout is not None and not timeout > 0:
            raise invalid(f"timeout {timeout!r} must be a positive number of seconds, or None", "timeout")
        if retries < 0:
            raise invalid(f"retries {retries!r} must not be negative", "retries")
        self.retries, self.progress = retries, progress
        self._base = base
        self._url_of = functools.lru_cache(256)(lambda path, root=self.url: httpx.URL(root + path))
        self._headers = [(b"Host", base.netloc)]
        if api_key:
            self._headers.append((b"Authorization", f"Bearer {api_key}".encode()))
        connect = min(timeout or _CONNECT_TIMEOUT, _CONNECT_TIMEOUT)
        self._extensions = {"timeout": httpx.Timeout(timeout, connect=connect).as_dict()}

    def transport_options(self) -> dict[str, Any]:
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
            return httpx.Request("GET", url, headers=self._headers, extensions=self._extensions)
        media_type, length = request.media_type.encode(), b"%d" % body.nbytes
        headers = [*self._headers, (b"Content-Type", media_type), (b"Content-Length", length)]
        stream = _Upload(body, request.progress or self.progress)
        return httpx.Request("POST", url, headers=headers, stream=stream, extensions=self._extensions)

    def download(self, request: Request, response: httpx.Response, spare: SpareBuffer) -> Download:
        download = Download(response.headers.get("content-length"), spare, request.progress or self.progress)
        if (download.total or 0) > CHUNK_BYTES:
            _widen_reads(response.extensions.get("network_stream"))
        return download


def _widen_reads(stream: Any) -> None:
    """httpcore reads 64 KiB at a time, with no option for more, and its work per read is a tenth of a large call.

    `network_stream` and its `read` are documented, but not that replies are read through it, so httpcore is pinned.
    """
    if stream is not None and "read" not in vars(stream):
        read = stream.read
        stream.read = lambda max_bytes, timeout=None: read(max(max_bytes, CHUNK_BYTES), timeout)


class _Upload(httpx.SyncByteStream, httpx.AsyncByteStream):
    def __init__(self, body: Encoded, progress: Progress | None) -> None:
        self._body, self._progress = body, progress

    def __iter__(self) -> Iterator[bytes]:
        sent = 0
        for chunk in self._body:
            yield cast(bytes, chunk)  # h11 takes a view too
            if self._progress:
                sent += len(chunk)
                self._progress("sent", sent, self._body.nbytes)

    async def __aiter__(self) -> AsyncIterator[bytes]:
        for chunk in self:
            yield chunk
