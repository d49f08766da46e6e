"""This module receives a body into one buffer, within the limits on its size and time."""

import asyncio
import functools
import time
import zlib
from collections.abc import Iterator

from starlette.types import Message

from opserve_core.errors import shown
from opserve_kernels.api import current_stop_flag

from ..engine.admission import TINY_INPUT_BYTES, Ticket
from ..engine.cost import Allowance
from ..engine.engine import Engine
from ..errors import Refusal
from ..settings import Settings
from .exchange import Disconnected, Exchange

WORK_PER_INFLATED_BYTE = 4
WORK_PER_PIECE = 1 << 12
PACKED_PIECE_BYTES, INFLATED_PIECE_BYTES = 1 << 15, 1 << 18


def _too_large(size: str, settings: Settings) -> Refusal:
    return Refusal("too_large", f"the body is {size}; {settings.cite('max_body_bytes')}", limit="max_body_bytes")


def _chunk_of(message: Message) -> bytes:
    if message["type"] != "http.request":
        raise Disconnected
    chunk: bytes = message.get("body", b"")
    return chunk


class _Upload:
    """An upload is a body that is being received."""

    def __init__(self, exchange: Exchange, ticket: Ticket) -> None:
        self._exchange, self._ticket = exchange, ticket
        self._started = self._moved = time.monotonic()
        self._buffer = memoryview(b"")
        self._filled = 0

    async def _next_chunk(self) -> bytes:
        settings = self._exchange.settings
        while True:
            whole, stall = self._started + settings.body_timeout, self._moved + settings.stall_timeout
            if (left := min(whole, stall) - time.monotonic()) <= 0:
                cause, setting = ("is too slow", "body_timeout") if whole <= stall else ("stalled", "stall_timeout")
                reason = f"the body {cause} after {self._exchange.received_bytes} bytes"
                raise Refusal("timeout", f"{reason}; {settings.cite(setting)} seconds")
            try:
                async with asyncio.timeout(left):
                    message = await self._exchange.receive()
            except TimeoutError:
                continue  # Bytes may have gone straight to the buffer meanwhile.
            self._moved = time.monotonic()
            return _chunk_of(message)

    def _write(self, chunk: bytes) -> None:
        self._buffer[self._filled : self._filled + len(chunk)] = chunk
        self._filled += len(chunk)
        self._ticket.moved(len(chunk))

    def _write_direct(self, chunk: bytes) -> None:
        self._write(chunk)
        self._exchange.received_bytes += len(chunk)
        self._moved = time.monotonic()

    async def fill(self, buffer: memoryview | bytearray) -> memoryview:
        self._buffer = memoryview(buffer)
        connection = self._exchange.connection
        try:
            while self._exchange.unread:
                self._write(await self._next_chunk())
                if connection and self._exchange.unread:
                    connection.divert_body(self._write_direct)
        finally:
            if connection and self._exchange.unread:
                connection.divert_body(None)
        return self._buffer[: self._filled]

    async def gather(self) -> memoryview:
        """Receive a body of unknown length, which is admitted as it comes."""
        body = bytearray()
        while self._exchange.unread:
            chunk = await self._next_chunk()
            if len(body) + len(chunk) > self._exchange.settings.max_body_bytes:
                raise _too_large(f"over {len(body) + len(chunk) - 1} bytes", self._exchange.settings)
            self._ticket.moved(len(chunk))
            await self._ticket.add_input(len(chunk), pooled=False)
            self._moved = time.monotonic()  # Time in the queue does not count as the client's stall.
            body += chunk
        return memoryview(body)


def _inflated(packed: memoryview) -> Iterator[bytes]:
    """Yield the inflated body in pieces, some of which may be empty."""
    at = 0
    try:
        while not at or at < len(packed):  # A gzip stream may have several members.
            inflater = zlib.decompressobj(zlib.MAX_WBITS | 32)  # This accepts a gzip or a zlib header.
            while not inflater.eof:
                current_stop_flag().check()
                given = packed[at : at + PACKED_PIECE_BYTES]
                piece = inflater.decompress(given, INFLATED_PIECE_BYTES)
                if not (given or piece or inflater.eof):
                    raise zlib.error("it is cut short")
                at += len(given) - len(inflater.unused_data if inflater.eof else inflater.unconsumed_tail)
                yield piece
    except zlib.error as error:
        raise Refusal("malformed_body", f"the body does not inflate as its Content-Encoding says: {error}") from None


def _measure(packed: memoryview, settings: Settings, allowance: Allowance) -> tuple[int, int]:
    """Return a body's size once inflated, and the work of inflating it."""
    allowance.require(len(packed) * WORK_PER_INFLATED_BYTE)
    size = work = 0
    for piece in _inflated(packed):
        size, work = size + len(piece), work + max(WORK_PER_PIECE, len(piece) * WORK_PER_INFLATED_BYTE)
        if size > settings.max_body_bytes:
            raise _too_large(f"over {size - 1} bytes once inflated", settings)
        allowance.require(work)
    return size, work


def _inflate_into(buffer: memoryview, packed: memoryview) -> memoryview:
    filled = 0
    for piece in _inflated(packed):
        buffer[filled : filled + len(piece)] = piece
        filled += len(piece)
    return buffer[:filled]


async def _inflate(packed: memoryview, ticket: Ticket, engine: Engine) -> memoryview:
    # The body is inflated twice. The first pass only measures it, so that a bomb is refused with nothing allocated.
    size, work = await engine.perform_unmeasured(functools.partial(_measure, packed, engine.settings), ticket)
    buffer = await engine.input_buffer(size, ticket)
    work = max(work, len(packed) * WORK_PER_INFLATED_BYTE)
    return await engine.perform(functools.partial(_inflate_into, buffer.data, packed), work, ticket)


async def read_body(exchange: Exchange, ticket: Ticket, engine: Engine) -> memoryview:
    settings, length = exchange.settings, exchange.length
    coding = exchange.headers.get(b"content-encoding", b"").lower()
    if coding not in (b"", b"identity", b"gzip", b"x-gzip", b"deflate"):
        reason = f"Content-Encoding {shown(coding.decode('latin-1'))} is not supported; use gzip, deflate or none"
        raise Refusal("unsupported_media_type", reason)
    if length is None:
        async with ticket.transfer():
            body = await _Upload(exchange, ticket).gather()
    elif length > settings.max_body_bytes:
        raise _too_large(f"{length} bytes", settings)
    elif length <= TINY_INPUT_BYTES:  # A tiny body takes no room, so it needs no pooled buffer and cannot be evicted.
        await ticket.add_input(length)
        body = await _Upload(exchange, ticket).fill(bytearray(length))
    else:
        buffer = await engine.input_buffer(length, ticket)
        async with ticket.transfer():
            body = await _Upload(exchange, ticket).fill(buffer.data)
    return body if coding in (b"", b"identity") else await _inflate(body, ticket, engine)
