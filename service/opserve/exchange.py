"""One request and its reply, over ASGI."""

import asyncio
import contextlib
import itertools
import re
import secrets
from collections.abc import Iterable
from typing import NamedTuple

from starlette.types import Message, Receive, Scope, Send

from .connection import CONNECTION_KEY, TURN_BYTES, Connection
from .errors import Disconnected, Headers
from .settings import Settings

SCOPE_KEY = "opserve.exchange"
LINGER_SECONDS = 2

_USABLE_ID = re.compile(rb"[\w.:=+/-]{1,128}")


class Reply(NamedTuple):
    pieces: Iterable[bytes | memoryview]
    nbytes: int
    media_type: str
    headers: Headers = ()
    status: int = 200


class Traffic:
    """What all of one app's exchanges share."""

    def __init__(self, settings: Settings) -> None:
        self.settings = settings
        self._prefix, self._serial = secrets.token_hex(6).encode(), itertools.count(1)
        self._turns = asyncio.Lock()

    async def take_turn(self) -> None:
        """Large transfers move one at a time, so a pass of the event loop is short however many there are.

        A small request needs several passes, and the loop accepts only one new connection in each.
        """
        async with self._turns:
            await asyncio.sleep(0)

    def request_id(self, given: bytes | None) -> bytes:
        return given if given and _USABLE_ID.fullmatch(given) else b"%s-%x" % (self._prefix, next(self._serial))


def _declared_length(headers: dict[bytes, bytes], http_version: str) -> int | None:
    if b"content-length" in headers:
        return int(headers[b"content-length"])
    return 0 if http_version.startswith("1") and b"transfer-encoding" not in headers else None


class Exchange:
    """Its `receive` and `send` stand in for the server's, for every route."""

    def __init__(self, scope: Scope, receive: Receive, send: Send, traffic: Traffic) -> None:
        self.scope, self.settings = scope, traffic.settings
        self._receive, self._send, self._traffic = receive, send, traffic
        self.connection: Connection | None = scope.get(CONNECTION_KEY)
        self.headers: dict[bytes, bytes] = dict(scope["headers"])
        self.id = traffic.request_id(self.headers.get(b"x-request-id"))
        self.length = _declared_length(self.headers, scope.get("http_version", "1.1"))
        self.unread = self.length != 0
        self.subject: str | None = None  # the operator, once a route knows it
        self.stages: dict[str, float] = {}  # seconds
        self.status = self.received_bytes = self.sent_bytes = 0
        self.device: str | None = None

    async def receive(self) -> Message:
        if self.unread and self.received_bytes >= TURN_BYTES:
            await self._traffic.take_turn()
        message = await self._receive()
        self.unread = message.get("more_body", False)
        self.received_bytes += len(message.get("body", b""))
        return message

    async def send(self, message: Message) -> None:
        if message["type"] == "http.response.start":
            self.status = message["status"]
            message["headers"] = [*message.get("headers", ()), (b"x-request-id", self.id)]
            if self.unread:
                message["headers"].append((b"connection", b"close"))
        else:
            self.sent_bytes += len(message.get("body", b""))
            if self.unread and not message.get("more_body"):
                await self._send({**message, "more_body": True})
                await self._linger()
                message = {"type": "http.response.body"}
        await self._send(message)

    async def _linger(self) -> None:
        """Discard what the client is still sending. Closing on it would reset the connection, reply and all."""
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(self.settings.body_timeout):
                while self.unread:
                    async with asyncio.timeout(LINGER_SECONDS):
                        await self.receive()

    async def respond(self, reply: Reply) -> None:
        headers = [(b"content-type", reply.media_type.encode()), (b"content-length", b"%d" % reply.nbytes)]
        if self.stages:
            timing = ", ".join([f"{stage};dur={seconds * 1e3:.3f}" for stage, seconds in self.stages.items()])
            headers.append((b"server-timing", timing.encode()))
        await self.send({"type": "http.response.start", "status": reply.status, "headers": [*headers, *reply.headers]})
        if reply.nbytes <= 1 << 16:
            await self.send({"type": "http.response.body", "body": b"".join(reply.pieces)})
            return
        try:
            async with asyncio.timeout(self.settings.body_timeout):
                await self._stream(reply.pieces)
        except TimeoutError:
            if self.connection:
                self.connection.abort()
            raise Disconnected from None

    async def _stream(self, pieces: Iterable[bytes | memoryview]) -> None:
        yielded_at = 0
        # uvicorn writes a view as it is. Other hosts may pass messages on, and ASGI promises them bytes.
        views = self.connection is not None
        for piece in pieces:
            await self.send({"type": "http.response.body", "body": piece if views else bytes(piece), "more_body": True})
            if self.sent_bytes - yielded_at >= TURN_BYTES:
                yielded_at = self.sent_bytes
                await self._traffic.take_turn()
        await self.send({"type": "http.response.body"})
