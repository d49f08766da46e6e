"""Sending a request, with and without asyncio."""

import asyncio
import time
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

# An AsyncClient's calls in flight. httpcore's work for each grows with the square of its connections, and the
# service admits only a few large ones at a time anyway.
_MOST_CALLS, _MOST_LARGE_CALLS, _LARGE_BYTES = 8, 4, 1 << 20
_MOST_CALLS_IN_PIECES = 2  # Each holds a few pieces in memory, also while they wait.


class Session:
    def __init__(self, address: ServiceAddress, transport: Transport | None) -> None:
        self._address = address

        def connect() -> tuple[Transport, SpareBuffer]:
            return transport or httpx.HTTPTransport(**address.transport_options()), SpareBuffer()

        def reconnect() -> tuple[Transport, SpareBuffer]:
            if transport:
                transport.close()  # only the child's copies of its sockets; it then opens others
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


class _AsyncResources:
    def __init__(self, transport: AsyncTransport) -> None:
        self.transport, self.spare = transport, SpareBuffer()
        self.calls, self.large_calls = asyncio.Semaphore(_MOST_CALLS), asyncio.Semaphore(_MOST_LARGE_CALLS)
        self.calls_in_pieces = asyncio.Semaphore(_MOST_CALLS_IN_PIECES)
        self.shared: dict[str, asyncio.Task[Any]] = {}


class AsyncSession:
    def __init__(self, address: ServiceAddress, transport: AsyncTransport | None) -> None:
        self._address = address

        def connect() -> _AsyncResources:
            return _AsyncResources(transport or httpx.AsyncHTTPTransport(**address.transport_options()))

        def reconnect() -> _AsyncResources:
            if transport:
                raise invalid("this transport belongs to the parent process; make an AsyncClient here", "transport")
            return connect()

        self._resources = PerProcess(connect(), reconnect)

    async def converse(self, conversation: Conversation) -> Any:
        return await converse_async(conversation, self.send)

    async def send(self, request: Action) -> Any:
        resources = self._resources.get()
        if isinstance(request, Sending):
            async with resources.calls_in_pieces:
                return await send_from_thread(request, self.send)
        if isinstance(request, Blocking):
            return await asyncio.to_thread(request.work)
        if request.conversation:
            async with resources.large_calls:  # its own requests are small
                return await self.converse(request.conversation(request))
        if request.is_shared:
            if (asking := resources.shared.get(request.path)) is None or asking.done():
                asking = resources.shared[request.path] = asyncio.create_task(self._send(request, resources))
            return await asyncio.shield(asking)
        if request.body is None:  # a probe does not queue behind calls
            return await self._send(request, resources)
        is_large = request.body.nbytes > _LARGE_BYTES
        # A call keeps its place while it waits to retry, so a busy service is not sent others in its stead.
        async with resources.large_calls if is_large else resources.calls:
            return await self._send(request, resources)

    async def _send(self, request: Request, resources: _AsyncResources) -> Any:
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
        await self._resources.get().transport.aclose()
