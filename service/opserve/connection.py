"""uvicorn's HTTP protocol, with what it lacks: limits on headers and on stalled peers, and JSON refusals."""

import asyncio
import time
from collections.abc import Callable

import httptools
from uvicorn.protocols.http.httptools_impl import STATUS_LINE, HttpToolsProtocol

from .errors import Refusal
from .settings import Settings

CONNECTION_KEY = "opserve.connection"  # in the scope under `opserve serve`, but not under another host
TURN_BYTES = 1 << 20  # what a large transfer moves before others get their turn
MAX_HEADER_BYTES = 1 << 18  # more than one read brings, so the tail of a body is never taken for headers


class Connection(HttpToolsProtocol):
    _sink: Callable[[bytes], None] | None = None
    _sink_room = 0
    _header_bytes = 0
    _headers_due_from: float | None = None
    _unsent = (0, 0.0)  # bytes that the peer has yet to take, and since when it has been that many

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self._headers_due_from = time.monotonic()

    def data_received(self, data: bytes) -> None:
        self._unset_keepalive_if_required()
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

    def _should_upgrade(self) -> bool:
        return True  # so that uvicorn leaves a request that asks for one to `_decline_upgrade`

    def _decline_upgrade(self, rest: bytes) -> None:
        """Java's client and `curl --http2` offer HTTP/2 with a POST, and the parser would drop its body."""
        kept = [b"%s: %s\r\n" % header for header in self.headers if header[0] != b"upgrade"]
        if len(kept) == len(self.headers):
            self._refuse(Refusal("method_not_allowed", "this server is not a proxy"))
            return
        line = b"%s %s HTTP/1.1\r\n" % (self.parser.get_method(), self.url)
        self.parser = httptools.HttpRequestParser(self)
        self._header_bytes = 0
        self.data_received(b"".join([line, *kept, b"\r\n", rest]))

    def on_headers_complete(self) -> None:
        self._header_bytes, self._headers_due_from = 0, None
        self.scope[CONNECTION_KEY] = self  # type: ignore[literal-required]
        super().on_headers_complete()

    @property
    def has_whole_body(self) -> bool:
        return not self.cycle.more_body and not self.pipeline

    def divert_body(self, sink: Callable[[bytes], None] | None) -> None:
        """Hand the next turn's worth of the current body to `sink`. Going through ASGI would copy it twice more.

        What follows goes the usual way, which wakes the app and pauses the socket.
        """
        self._sink, self._sink_room = sink, TURN_BYTES

    def on_body(self, body: bytes) -> None:
        self._header_bytes = 0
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
        super().connection_lost(exc)

    def resume_writing(self) -> None:
        self._unsent = (0, 0.0)
        super().resume_writing()

    def abort(self) -> None:
        """Close at once, and let go of what is unsent."""
        if self.cycle is not None:
            self.cycle.disconnected = True
        self.transport.abort()

    def drop_if_stalled(self, settings: Settings) -> None:
        """Called now and then, which costs a request nothing. The app itself times a body on its way in."""
        now, unsent = time.monotonic(), self.transport.get_write_buffer_size()
        if unsent != self._unsent[0]:
            self._unsent = unsent, now
        if unsent and now - self._unsent[1] > settings.stall_timeout:
            self.abort()
        elif self._headers_due_from is not None and now - self._headers_due_from > settings.stall_timeout:
            if self._header_bytes:
                sentence = f"the headers did not arrive in time; {settings.cite('stall_timeout')} seconds"
                self._refuse(Refusal("timeout", sentence))
            self.transport.close()  # with no reply if it never spoke: a pool would take that for its next request's

    def _refuse(self, refusal: Refusal) -> None:
        replying = self.cycle is not None and self.cycle.response_started and not self.cycle.response_complete
        if not replying and not self.transport.is_closing():
            body = refusal.envelope()
            head = b"content-type: application/json\r\ncontent-length: %d\r\nconnection: close\r\n\r\n" % len(body)
            self.transport.write(STATUS_LINE[refusal.status] + head + body)
        if self.cycle is not None:
            self.cycle.disconnected = True
        self.transport.close()
