"""Noticing that a client has left while its request is being worked on."""

import asyncio

from .exchange import Disconnected, Exchange

UNWATCHED_SECONDS = 0.05  # most requests end sooner, and never pay for a task that watches their client


class CancelledOnHangUp:
    """Enter it once the body has been read. If the client leaves, what it wraps ends in `Disconnected`."""

    def __init__(self, exchange: Exchange) -> None:
        self._exchange = exchange
        self._watcher: asyncio.Task[None] | None = None
        self._hung_up = False

    def __enter__(self) -> None:
        request = asyncio.current_task()
        assert request is not None
        self._request = request
        self._timer = request.get_loop().call_later(UNWATCHED_SECONDS, self._start_watching)

    def __exit__(self, *_: object) -> None:
        self._timer.cancel()
        if self._watcher:
            self._watcher.cancel()
        if self._hung_up and not self._request.uncancel():  # else the server, too, has cancelled it
            raise Disconnected from None

    def _start_watching(self) -> None:
        self._watcher = asyncio.create_task(self._watch())

    async def _watch(self) -> None:
        while (await self._exchange.receive())["type"] != "http.disconnect":
            pass
        self._hung_up = True
        self._request.cancel()
