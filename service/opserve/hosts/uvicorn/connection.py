"""This module extends uvicorn's HTTP protocol.

It adds limits on headers, on pipelining and on stalled peers, and gives its refusals as JSON. It also hands a large
body straight to the app's buffer.
"""

import asyncio
import logging
import time
from collections.abc import Callable
from typing import Any

import httptools
from uvicorn.protocols.http.flow_control import FlowControl
from uvicorn.protocols.http.httptools_impl import STATUS_LINE, HttpToolsProtocol, RequestResponseCycle

from ...errors import Refusal
from ...http.exchange import CONNECTION_KEY, TURN_BYTES, declared_length
from ...http.refusals import STATUS, Headers, envelope
from ...settings import Settings

MAX_HEADER_BYTES = 1 << 18
# Outside a body, bytes are parsed this many at a time, so that few pipelined requests are ever parsed ahead.
SLICE_BYTES = 1 << 12
MOST_BACKLOG_BYTES = 1 << 16

log = logging.getLogger(__name__)


def _reply(status: int, headers: Headers, body: bytes) -> bytes:
    return b"%s%s\r\n\r\n%s" % (STATUS_LINE[status], b"\r\n".join(map(b": ".join, headers)), body)


class _Flow(FlowControl):
    """This flow control waits for the backlog to shrink. uvicorn's own reads on after every reply."""

    def __init__(self, transport: asyncio.Transport, backlog: bytearray) -> None:
        super().__init__(transport)
        self._backlog = backlog

    def resume_reading(self) -> None:
        if len(self._backlog) < MOST_BACKLOG_BYTES:
            super().resume_reading()


class Connection(HttpToolsProtocol):
    _sink: Callable[[bytes], None] | None = None
    _sink_room = 0
    _header_bytes = 0
    _body_due = 0  # This many bytes of the body's declared length have yet to arrive.
    _headers_due_from: float | None = None
    _unsent = (0, 0.0)  # This holds the bytes that the peer has yet to take, and since when it has been that many.
    _answering: RequestResponseCycle | None = None  # With pipelining, uvicorn's own `cycle` belongs to a later request.

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self._backlog = bytearray()  # These bytes have been received, but not yet parsed.
        self.flow = _Flow(transport, self._backlog)
        self._headers_due_from = time.monotonic()

    def data_received(self, data: bytes) -> None:
        self._unset_keepalive_if_required()
        if not self._backlog and not self.pipeline and len(data) <= self._body_due + SLICE_BYTES:
            self._parse(data)
        else:
            self._backlog += data
        self._parse_backlog()

    def _parse_backlog(self) -> None:
        backlog = self._backlog
        while backlog and not self.pipeline and not self.transport.is_closing():
            data = bytes(backlog[: self._body_due + SLICE_BYTES])
            del backlog[: len(data)]
            self._parse(data)
        if len(backlog) >= MOST_BACKLOG_BYTES:
            self.flow.pause_reading()

    def _parse(self, data: bytes) -> None:
        self._header_bytes += len(data)
        if self._headers_due_from is None and (self.cycle is None or self.cycle.response_complete):
            self._headers_due_from = time.monotonic()
        try:
            self.parser.feed_data(data)
        except httptools.HttpParserError:
            self._refuse(Refusal("malformed_body", "the request is not valid HTTP/1.1"))
        except httptools.HttpParserUpgrade as upgrade:
            self._decline_upgrade(data[upgrade.args[0] :])
        if self._header_bytes > MAX_HEADER_BYTES:
            self._refuse(Refusal("too_large", f"the request's headers are over {MAX_HEADER_BYTES} bytes"))

    def _start_asgi_task(self, cycle: RequestResponseCycle, app: Any) -> None:
        self._answering = cycle
        super()._start_asgi_task(cycle, app)

    def on_response_complete(self) -> None:
        super().on_response_complete()
        if self._backlog:
            self._unset_keepalive_if_required()
            self._parse_backlog()

    def _should_upgrade(self) -> bool:
        return True  # uvicorn then leaves a request that asks for an upgrade to `_decline_upgrade`.

    def _decline_upgrade(self, rest: bytes) -> None:
        """Parse a request again without its Upgrade header.

        Java's client and `curl --http2` offer HTTP/2 with a POST, and the parser would drop its body.
        """
        kept = [b"%s: %s\r\n" % header for header in self.headers if header[0] != b"upgrade"]
        if len(kept) == len(self.headers):
            self._refuse(Refusal("method_not_allowed", "this server is not a proxy"))
            return
        line = b"%s %s HTTP/1.1\r\n" % (self.parser.get_method(), self.url)
        self.parser = httptools.HttpRequestParser(self)
        self._header_bytes = 0
        self._backlog[:0] = b"".join([line, *kept, b"\r\n", rest])

    def on_headers_complete(self) -> None:
        self._header_bytes, self._headers_due_from = 0, None
        self.scope[CONNECTION_KEY] = self  # type: ignore[literal-required]
        super().on_headers_complete()
        if not self.parser.should_upgrade():
            self._body_due = declared_length(dict(self.headers), "1.1") or 0

    @property
    def is_closed(self) -> bool:
        return self.transport.is_closing()

    def divert_body(self, sink: Callable[[bytes], None] | None) -> None:
        # What follows the turn's worth goes the usual way, which wakes the app and pauses the socket.
        self._sink, self._sink_room = sink, TURN_BYTES

    def on_body(self, body: bytes) -> None:
        self._header_bytes, self._body_due = 0, max(0, self._body_due - len(body))
        if self._sink and self._sink_room > 0:
            self._sink_room -= len(body)
            self._sink(body)
        else:
            super().on_body(body)

    def on_message_complete(self) -> None:
        self._sink = None
        super().on_message_complete()

    def connection_lost(self, exc: Exception | None) -> None:
        self._sink = None
        self._tell_app_of_disconnect()
        super().connection_lost(exc)

    def _tell_app_of_disconnect(self) -> None:
        if self._answering is not None and not self._answering.response_complete:
            self._answering.disconnected = True
            self._answering.message_event.set()

    def resume_writing(self) -> None:
        self._unsent = (0, 0.0)
        super().resume_writing()

    def abort(self) -> None:
        self._tell_app_of_disconnect()
        self.transport.abort()

    def drop_if_stalled(self, settings: Settings) -> None:
        """Close the connection if its headers or its reply have stalled.

        The server calls this periodically, which costs a request nothing. The app itself times an incoming body.
        """
        now, unsent = time.monotonic(), self.transport.get_write_buffer_size()
        if unsent != self._unsent[0]:
            self._unsent = unsent, now
        if unsent and now - self._unsent[1] > settings.stall_timeout:
            self.abort()
        elif self._headers_due_from is not None and now - self._headers_due_from > settings.stall_timeout:
            if self._header_bytes:
                message = f"the headers did not arrive in time; {settings.cite('stall_timeout')} seconds"
                self._refuse(Refusal("timeout", message))
            # A silent peer gets no reply, which a connection pool would take for that of its next request.
            self.transport.close()

    def _refuse(self, refusal: Refusal) -> None:
        cycle = self._answering
        replying = cycle is not None and cycle.response_started and not cycle.response_complete
        if not replying and not self.is_closed:
            fields = {"peer": self.client and self.client[0], "status": STATUS[refusal.code], "code": refusal.code}
            log.info("request refused before its route", extra={"fields": fields})
            body = envelope(refusal)
            headers = [(b"content-type", b"application/json"), (b"content-length", b"%d" % len(body))]
            self.transport.write(_reply(STATUS[refusal.code], [*headers, (b"connection", b"close")], body))
        self._tell_app_of_disconnect()
        self.transport.close()
