"""An exchange is one request and its reply, over ASGI."""

import asyncio
import contextlib
import itertools
import re
import secrets
from collections.abc import Callable, Iterable, Mapping
from types import MappingProxyType
from typing import NamedTuple, Protocol
from urllib.parse import unquote_plus

from starlette.types import Message, Receive, Scope, Send

from opserve_core.errors import shown

from ..engine.admission import Ticket
from ..engine.callers import Caller, caller_of
from ..errors import Refusal
from ..settings import Settings
from .refusals import Headers

CONNECTION_KEY = "opserve.connection"  # Only `opserve serve` puts this key in the scope.
TURN_BYTES = 1 << 20  # A large transfer moves this much before others get their turn.
SCOPE_KEY = "opserve.exchange"
LINGER_SECONDS = 2
STAGES = ("receive", "decode", "queue", "compute", "encode")

_USABLE_ID = re.compile(rb"[\w.:=+/-]{1,128}")
_SERVER_TIMING = ", ".join(f"{stage};dur=%.3f" for stage in STAGES).encode()
_FORWARDED_FOR = re.compile(rb'(?:^|;)\s*for="?([^";]*)', re.IGNORECASE)
_PORT = re.compile(rb"(?:(?<=\])|(?<=\.\d)|(?<=\.\d\d)|(?<=\.\d{3})):\d+$")
_READ_FORWARDING_BYTES = 1024


class Disconnected(Exception):
    """The client has gone, or has stopped reading, so there is nobody to answer."""


class HostConnection(Protocol):
    """A host may offer these methods, which let large transfers do what ASGI cannot."""

    @property
    def is_closed(self) -> bool: ...

    def divert_body(self, sink: Callable[[bytes], None] | None) -> None:
        """Hand the next turn's worth of the current body to `sink`. Going through ASGI would copy it twice more."""

    def abort(self) -> None:
        """Close at once, and let go of what is unsent."""


class Reply(NamedTuple):
    pieces: Iterable[bytes | memoryview]
    nbytes: int
    media_type: str
    headers: Headers = ()
    status: int = 200


class SharedByExchanges:
    """This holds one app's settings, its request ids, and the turns that its large transfers take."""

    def __init__(self, settings: Settings) -> None:
        self.settings = settings
        self._prefix, self._serial = secrets.token_hex(6).encode(), itertools.count(1)
        self._turns = asyncio.Lock()

    async def take_turn(self) -> None:
        """Wait for a turn. Large transfers move one at a time, which keeps each pass of the event loop short.

        A small request needs several passes, and the loop accepts only one new connection in each.
        """
        async with self._turns:
            await asyncio.sleep(0)

    def request_id(self, given: bytes | None) -> bytes:
        return given if given and _USABLE_ID.fullmatch(given) else b"%s-%x" % (self._prefix, next(self._serial))


def declared_length(headers: dict[bytes, bytes], http_version: str) -> int | None:
    if b"content-length" in headers:
        # `int` refuses thousands of digits, even if they are zeros.
        return int(headers[b"content-length"].lstrip(b"0") or b"0")
    return 0 if http_version.startswith("1") and b"transfer-encoding" not in headers else None


class Exchange:
    """An exchange holds one request's state. Every route uses its `receive` and `send` in place of the server's."""

    key_digest = b""
    path_params: Mapping[str, str] = MappingProxyType({})  # These are set once the router has found them.
    subject: str | None = None  # This is the operator's name, once a route knows it.
    device: str | None = None
    refusal: Refusal | None = None
    stage_milliseconds: tuple[float, ...] = ()  # If a job ran, there is one figure for each of `STAGES`.
    status = received_bytes = sent_bytes = 0

    def __init__(self, scope: Scope, receive: Receive, send: Send, shared: SharedByExchanges) -> None:
        self.scope, self.settings = scope, shared.settings
        self._receive, self._send, self._shared = receive, send, shared
        self.connection: HostConnection | None = scope.get(CONNECTION_KEY)
        self.headers: dict[bytes, bytes] = dict(scope["headers"])
        self.id = shared.request_id(self.headers.get(b"x-request-id"))
        self.length = declared_length(self.headers, scope.get("http_version", "1.1"))
        self.unread = self.length != 0

    @property
    def peer(self) -> str:
        """Return the address at the other end of the connection."""
        address: str = (self.scope.get("client") or ("", 0))[0]
        return address

    @property
    def forwarded_for(self) -> bytes:
        """Return the address that the nearest proxy saw. The sender may have made up any entry before the last."""
        name = self.settings.forwarded_header
        entry = self.headers.get(name.encode(), b"")[-_READ_FORWARDING_BYTES:].rpartition(b",")[2]
        if name == "forwarded":
            entry = found[1] if (found := _FORWARDED_FOR.search(entry)) else b""
        return _PORT.sub(b"", entry.strip())

    def caller(self) -> Caller:
        return caller_of(self.key_digest, self.peer, self.forwarded_for)

    def refuse_query(self, advice: str) -> None:
        """Refuse a query string on a route that does not read one. The message shows no value, which may be a key."""
        query = self.scope.get("query_string", b"").strip(b"&")
        if query:
            name = unquote_plus(query.partition(b"&")[0].partition(b"=")[0].decode("latin-1"))
            raise Refusal("invalid_argument", f"the URL's query string has {shown(name)}; {advice}", name or None)

    async def receive(self) -> Message:
        if self.unread and self.received_bytes >= TURN_BYTES:
            await self._shared.take_turn()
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
        """Send a short reply, with no limit on the time."""
        await self._send_head(reply)
        await self.send({"type": "http.response.body", "body": b"".join(reply.pieces)})

    async def stream(self, reply: Reply, ticket: Ticket) -> None:
        """Send a reply of any length, to a client that must keep up."""
        try:
            async with ticket.transfer(), asyncio.timeout(self.settings.body_timeout):
                await self._send_head(reply)
                await self._send_pieces(reply.pieces, ticket)
        # It is too late to send a refusal, and the host may not know of the failure yet.
        except (TimeoutError, Refusal, Disconnected):
            if self.connection:
                self.connection.abort()
            raise Disconnected from None

    def _headers_of(self, reply: Reply) -> Headers:
        headers = [(b"content-type", reply.media_type.encode()), (b"content-length", b"%d" % reply.nbytes)]
        if self.stage_milliseconds:
            headers.append((b"server-timing", _SERVER_TIMING % self.stage_milliseconds))
        return [*headers, *reply.headers]

    async def _send_head(self, reply: Reply) -> None:
        await self.send({"type": "http.response.start", "status": reply.status, "headers": self._headers_of(reply)})

    async def _send_pieces(self, pieces: Iterable[bytes | memoryview], ticket: Ticket) -> None:
        yielded_at = 0
        for piece in pieces:
            if self.connection and self.connection.is_closed:
                raise Disconnected
            # uvicorn writes a view as it is. Other hosts may pass messages on, and ASGI promises them bytes.
            body = piece if self.connection else bytes(piece)
            await self.send({"type": "http.response.body", "body": body, "more_body": True})
            ticket.moved(len(piece))
            if self.sent_bytes - yielded_at >= TURN_BYTES:
                yielded_at = self.sent_bytes
                await self._shared.take_turn()
        await self.send({"type": "http.response.body"})
