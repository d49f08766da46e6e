"""This module sends requests, with and without asyncio."""

import asyncio
import time
import weakref
from collections.abc import AsyncGenerator
from typing import Any, TypeAlias

import httpx

from ..errors import UnavailableError, invalid
from .attempts import Attempts
from .conversations import (
    Action,
    Blocking,
    Conversation,
    Sending,
    converse,
    converse_async,
    send_from_thread,
)
from .download import SpareBuffer
from .processes import PerProcess
from .service_address import Request, ServiceAddress

Transport: TypeAlias = httpx.BaseTransport
AsyncTransport: TypeAlias = httpx.AsyncBaseTransport

# These bound an AsyncClient's calls in flight. The connection pool's work for each call grows with the square of its
# connections, and the service admits only a few large calls at a time anyway.
_MOST_CALLS, _MOST_LARGE_CALLS, _LARGE_BYTES = 8, 4, 1 << 20
_MOST_CALLS_IN_PIECES = 2  # Each holds a few pieces in memory, also while they wait.


class Session:
    """A session holds a `Client`'s connections, and does what its conversations ask for."""

    def __init__(self, address: ServiceAddress, transport: Transport | None) -> None:
        self._address = address

        def connect() -> tuple[Transport, SpareBuffer]:
            return transport or httpx.HTTPTransport(**address.transport_options()), SpareBuffer()

        def reconnect() -> tuple[Transport, SpareBuffer]:
            if transport:
                transport.close()  # This closes only the child's copies of its sockets, and it then opens others.
            return connect()

        self._resources = PerProcess(connect(), reconnect)

    def converse(self, conversation: Conversation) -> Any:
        return converse(conversation, self.send)

    def send(self, request: Action) -> Any:
        if isinstance(request, Sending):
            return request.work(self.send)
        if isinstance(request, Blocking):
            return request.work()
        if request.conversation:
            return self.converse(request.conversation(request))
        attempts, (transport, spare) = Attempts(self._address, request), self._resources.get()
        while True:
            try:
                response: Any = transport.handle_request(self._address.build(request))
                try:
                    download = self._address.download(request, response, spare)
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


async def _close_with_loop(
    transport: AsyncTransport, session: "weakref.ref[AsyncSession] | None"
) -> AsyncGenerator[None]:
    """Close a transport's connections when their event loop ends, since no other loop can use or close them.

    An event loop has no hook for its end, but it does close every asynchronous generator that is still waiting.
    It also closes one that is garbage. A caller's transport may then be in use elsewhere, so it is left alone if its
    `session` is gone.
    """
    try:
        yield
    finally:
        if session is None or session():
            await transport.aclose()


class _LoopResources:
    """These are the parts of an `AsyncSession` that belong to one event loop."""

    def __init__(self, transport: AsyncTransport, closer: AsyncGenerator[None]) -> None:
        self.transport, self.closer, self.spare = transport, closer, SpareBuffer()
        self.calls, self.large_calls = asyncio.Semaphore(_MOST_CALLS), asyncio.Semaphore(_MOST_LARGE_CALLS)
        self.calls_in_pieces = asyncio.Semaphore(_MOST_CALLS_IN_PIECES)
        self.shared: dict[str, asyncio.Task[Any]] = {}


_ByLoop: TypeAlias = dict[asyncio.AbstractEventLoop, _LoopResources]


class AsyncSession:
    """This is `Session` for asyncio. Each event loop that uses it gets connections of its own."""

    def __init__(self, address: ServiceAddress, transport: AsyncTransport | None) -> None:
        self._address, self._own_transport, self._options = address, transport, address.transport_options()

        def loops_of_child() -> _ByLoop:
            if transport:
                raise invalid("this transport belongs to the parent process; make an AsyncClient here", "transport")
            return {}

        self._by_loop = PerProcess[_ByLoop]({}, loops_of_child)

    async def _resources(self) -> _LoopResources:
        by_loop, loop = self._by_loop.get(), asyncio.get_running_loop()
        if loop not in by_loop:
            for other in list(by_loop):
                if other.is_closed():
                    by_loop.pop(other, None)
            transport = self._own_transport or httpx.AsyncHTTPTransport(**self._options)
            closer = _close_with_loop(transport, weakref.ref(self) if self._own_transport else None)
            by_loop[loop] = _LoopResources(transport, closer)
            await anext(closer)
        return by_loop[loop]

    async def converse(self, conversation: Conversation) -> Any:
        return await converse_async(conversation, self.send)

    async def send(self, request: Action) -> Any:
        resources = await self._resources()
        if isinstance(request, Sending):
            async with resources.calls_in_pieces:
                return await send_from_thread(request, self.send)
        if isinstance(request, Blocking):
            return await asyncio.to_thread(request.work)
        if request.conversation:
            async with resources.large_calls:  # Its own requests are small, so they never wait for this.
                return await self.converse(request.conversation(request))
        if request.is_shared:
            if (asking := resources.shared.get(request.path)) is None or asking.done():
                asking = resources.shared[request.path] = asyncio.create_task(self._send(request, resources))
            return await asyncio.shield(asking)
        if request.body is None:  # A health check does not queue behind calls.
            return await self._send(request, resources)
        is_large = request.body.nbytes > _LARGE_BYTES
        # A call keeps its place while it waits to retry, so a busy service is not sent others in its stead.
        async with resources.large_calls if is_large else resources.calls:
            return await self._send(request, resources)

    async def _send(self, request: Request, resources: _LoopResources) -> Any:
        attempts = Attempts(self._address, request)
        while True:
            try:
                response: Any = await resources.transport.handle_async_request(self._address.build(request))
                try:
                    download = self._address.download(request, response, resources.spare)
                    async for chunk in response.stream:
                        download.add(chunk)
                finally:
                    await response.aclose()
                return attempts.result(response, download.body())
            except (httpx.TransportError, UnavailableError) as error:
                pause = attempts.pause_after(error)
            await asyncio.sleep(pause)

    async def close(self) -> None:
        resources = await self._resources()
        del self._by_loop.get()[asyncio.get_running_loop()]
        await resources.closer.aclose()
