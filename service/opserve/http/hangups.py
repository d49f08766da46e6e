"""This module notices that a client has left while its request is being worked on."""

import asyncio

from ..engine.admission import Ticket
from .exchange import Disconnected, Exchange


class CancelledOnHangUp:
    """This context ends in `Disconnected` if the client leaves. Enter it once the body has been read."""

    _watcher: asyncio.Task[None] | None = None
    _hung_up = False

    def __init__(self, exchange: Exchange, ticket: Ticket) -> None:
        self._exchange, self._ticket = exchange, ticket

    def __enter__(self) -> None:
        self._ticket.before_waiting = self._start_watching  # Most requests never wait, and need no watcher.

    def __exit__(self, *_: object) -> None:
        self._ticket.before_waiting = None
        if self._watcher:
            self._watcher.cancel()
        # If a cancellation remains, the server has cancelled the request too.
        if self._hung_up and not self._request.uncancel():
            raise Disconnected from None

    def _start_watching(self) -> None:
        request = asyncio.current_task()
        assert request is not None
        self._ticket.before_waiting = None
        self._request, self._watcher = request, asyncio.create_task(self._watch())

    async def _watch(self) -> None:
        while (await self._exchange.receive())["type"] != "http.disconnect":
            pass
        self._hung_up = True
        self._request.cancel()
