"""Requests on the network: the only module that imports httpx."""

import asyncio
import email.utils
import os
import random
import time
import urllib.request
from collections.abc import AsyncIterator, Callable, Iterator
from typing import Any, Generic, NamedTuple, TypeAlias, TypeVar, cast

import httpx
import numpy as np
from numpy.typing import NDArray

from ._download import Download, Progress, SpareBuffer
from .errors import OpserveError, TransportError, UnavailableError, excerpt, invalid, refusal
from .wire import Encoded
from .wire.formats import PIECE_BYTES

Transport: TypeAlias = httpx.BaseTransport
AsyncTransport: TypeAlias = httpx.AsyncBaseTransport

_CONNECT_TIMEOUT = 5.0
_FIRST_BACKOFF, _LONGEST_BACKOFF = 0.1, 5.0
_LONGEST_RETRY_AFTER = 60.0  # asked to wait longer, a call fails at once and leaves the choice to its caller
_WORTH_RETRYING = (httpx.NetworkError, httpx.RemoteProtocolError, httpx.ConnectTimeout)
# Idle connections expire before the service (75 s) or a typical load balancer (60 s) closes them.
_LIMITS = httpx.Limits(max_connections=100, max_keepalive_connections=100, keepalive_expiry=50.0)
# An AsyncClient's calls in flight. httpcore's work for each grows with the square of its connections, and the
# service admits only a few large ones at a time anyway.
_MOST_CALLS, _MOST_LARGE_CALLS, _LARGE_BYTES = 8, 4, 1 << 20

_Resources = TypeVar("_Resources")


class Request(NamedTuple):
    path: str
    read: Callable[[NDArray[np.uint8]], Any]  # from the reply's bytes to the call's result
    body: Encoded | None = None
    media_type: str = ""
    retry: bool = True


class Endpoint:
    """Where the service is, and how patiently it is called."""

    def __init__(
        self, url: str, api_key: str | None, timeout: float | None, retries: int, progress: Progress | None
    ) -> None:
        try:
            base = httpx.URL(url if "://" in url else f"http://{url}")
        except httpx.InvalidURL as error:
            raise invalid(f"the service's URL cannot be read: {error}", "url") from None
        if base.scheme not in ("http", "https") or not base.host or base.userinfo or base.query or base.fragment:
            raise invalid("the service's URL must look like http://host:port, with at most a path after it", "url")
        if api_key and not (api_key.isascii() and api_key.isprintable()):
            raise invalid("api_key must be printable ASCII", "api_key")
        if timeout is not None and not timeout > 0:
            raise invalid(f"timeout {timeout!r} must be a positive number of seconds, or None", "timeout")
        if retries < 0:
            raise invalid(f"retries {retries!r} must not be negative", "retries")
        self.url, self.retries, self.progress = str(base).rstrip("/"), retries, progress
        self._base = base
        self._urls: dict[str, httpx.URL] = {}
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
        url = self._urls.get(request.path) or self._urls.setdefault(request.path, httpx.URL(self.url + request.path))
        if (body := request.body) is None:
            return httpx.Request("GET", url, headers=self._headers, extensions=self._extensions)
        media_type, length = request.media_type.encode(), b"%d" % body.nbytes
        headers = [*self._headers, (b"Content-Type", media_type), (b"Content-Length", length)]
        stream = _Upload(body, self.progress)
        return httpx.Request("POST", url, headers=headers, stream=stream, extensions=self._extensions)

    def download(self, response: httpx.Response, spare: SpareBuffer) -> Download:
        download = Download(response.headers.get("content-length"), spare, self.progress)
        if (download.total or 0) > PIECE_BYTES:
            _widen_reads(response.extensions.get("network_stream"))
        return download


def _widen_reads(stream: Any) -> None:
    """httpcore reads 64 KiB at a time, with no option for more, and its work per read is a tenth of a large call."""
    if stream is not None and "read" not in vars(stream):
        read = stream.read
        stream.read = lambda max_bytes, timeout=None: read(max(max_bytes, PIECE_BYTES), timeout)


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


def _retry_after(header: str) -> float:
    if header.isdecimal():
        return float(header)
    date = email.utils.parsedate_tz(header)
    return max(0.0, email.utils.mktime_tz(date) - time.time()) if date else 0.0


class _Attempts:
    """Every decision about one request, so that the two sessions below hold nothing but the I/O."""

    def __init__(self, endpoint: Endpoint, request: Request) -> None:
        self._url, self._request = endpoint.url, request
        self._left = endpoint.retries if request.retry else 0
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


class _PerProcess(Generic[_Resources]):
    """What a forked child must make anew, or it would read replies that are meant for its parent."""

    def __init__(self, first: _Resources, make_for_child: Callable[[], _Resources]) -> None:
        # A parent's are kept, since closing an event loop's sockets in the child would unregister them in the parent.
        self._by_process = {os.getpid(): first}
        self._make_for_child = make_for_child

    def get(self) -> _Resources:
        process = os.getpid()
        return self._by_process.get(process) or self._by_process.setdefault(process, self._make_for_child())


class Session:
    def __init__(self, endpoint: Endpoint, transport: Transport | None) -> None:
        self._endpoint = endpoint

        def connect() -> tuple[Transport, SpareBuffer]:
            return transport or httpx.HTTPTransport(**endpoint.transport_options()), SpareBuffer()

        def reconnect() -> tuple[Transport, SpareBuffer]:
            if transport:
                transport.close()  # only the child's copies of its sockets; it then opens others
            return connect()

        self._resources = _PerProcess(connect(), reconnect)

    def send(self, request: Request) -> Any:
        attempts, (transport, spare) = _Attempts(self._endpoint, request), self._resources.get()
        while True:
            try:
                response: Any = transport.handle_request(self._endpoint.build(request))
                try:
                    download = self._endpoint.download(response, spare)
                    for chunk in response.stream:
                        download.add(chunk)
                finally:
                    response.close()
                return attempts.result(response, download.body())
            except (httpx.TransportError, UnavailableError) as error:
                pause = attempts.pause_after(error)
            time.sleep(pause)

    def close(self) -> None:
        transport, _ = self._resources.get()
        transport.close()


class _AsyncResources:
    def __init__(self, transport: AsyncTransport) -> None:
        self.transport, self.spare = transport, SpareBuffer()
        self.calls, self.large_calls = asyncio.Semaphore(_MOST_CALLS), asyncio.Semaphore(_MOST_LARGE_CALLS)


class AsyncSession:
    def __init__(self, endpoint: Endpoint, transport: AsyncTransport | None) -> None:
        self._endpoint = endpoint

        def connect() -> _AsyncResources:
            return _AsyncResources(transport or httpx.AsyncHTTPTransport(**endpoint.transport_options()))

        def reconnect() -> _AsyncResources:
            if transport:
                raise invalid("this transport belongs to the parent process; make an AsyncClient here", "transport")
            return connect()

        self._resources = _PerProcess(connect(), reconnect)

    async def send(self, request: Request) -> Any:
        resources = self._resources.get()
        if request.body is None:  # a probe does not queue behind calls
            return await self._send(request, resources)
        is_large = request.body.nbytes > _LARGE_BYTES
        # A call keeps its place while it waits to retry, so a busy service is not sent others in its stead.
        async with resources.large_calls if is_large else resources.calls:
            return await self._send(request, resources)

    async def _send(self, request: Request, resources: _AsyncResources) -> Any:
        attempts = _Attempts(self._endpoint, request)
        while True:
            try:
                response: Any = await resources.transport.handle_async_request(self._endpoint.build(request))
                try:
                    download = self._endpoint.download(response, resources.spare)
                    async for chunk in response.stream:
                        download.add(chunk)
                finally:
                    await response.aclose()
                return attempts.result(response, download.body())
            except (httpx.TransportError, UnavailableError) as error:
                pause = attempts.pause_after(error)
            await asyncio.sleep(pause)

    async def close(self) -> None:
        await self._resources.get().transport.aclose()
