"""Every request passes the gateway, which handles its id, its key, its refusal, its metrics and its log line."""

import asyncio
import logging
import time
import traceback
from collections.abc import Mapping

from starlette.types import ASGIApp, Receive, Scope, Send

from opserve_core.wire import JSON

from ..engine.engine import Engine
from ..errors import Refusal
from .auth import ApiKeys
from .endpoint import Endpoint
from .exchange import SCOPE_KEY, Disconnected, Exchange, Reply, SharedByExchanges
from .metrics import Metrics
from .refusals import STATUS, as_refusal, envelope, headers_of

CLIENT_GONE = 499  # This is nginx's number for it. It is counted, but never sent.

log = logging.getLogger(__name__)


def _release_frames(error: BaseException | None) -> None:
    """Clear an error's frames. They hold tensors, often in a cycle that only a later collection would free."""
    while error is not None:
        traceback.clear_frames(error.__traceback__)
        error.__traceback__ = None
        error = error.__context__


def _for_router(exchange: Exchange, path: str) -> Scope:
    """Return the scope with no final slash, and with HEAD as GET. The server still leaves out a HEAD's body."""
    scope = exchange.scope
    method = "GET" if scope["method"] == "HEAD" else scope["method"]
    return {**scope, "path": scope.get("root_path", "").rstrip("/") + path, "method": method, SCOPE_KEY: exchange}


class Gateway:
    """The gateway wraps the app. It calls `shortcuts` directly, since routing costs more than a small request."""

    def __init__(self, app: ASGIApp, engine: Engine, metrics: Metrics, shortcuts: Mapping[str, Endpoint]) -> None:
        self._app, self._engine, self._metrics, self._shortcuts = app, engine, metrics, shortcuts
        self._keys, self._shared = ApiKeys(engine.settings.api_key), SharedByExchanges(engine.settings)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            await self._app(scope, receive, send)
            return
        started = time.perf_counter()
        exchange = Exchange(scope, receive, send, self._shared)
        path = scope["path"].removeprefix(scope.get("root_path", "").rstrip("/")).rstrip("/") or "/"
        shortcut = self._shortcuts.get(path) if scope["method"] == "POST" else None
        refusal, route = None, "other"
        routed: Scope = {}
        try:
            exchange.key_digest = self._keys.check(path, exchange.headers.get(b"authorization", b""))
            if not self._engine.started:
                raise Refusal("unavailable", "the server is starting")
            if shortcut:
                route = path
                await shortcut.serve(exchange)
            else:
                routed = _for_router(exchange, path)
                await self._app(routed, exchange.receive, exchange.send)
        except Disconnected as error:
            exchange.status = CLIENT_GONE
            _release_frames(error)
        except asyncio.CancelledError:
            if not self._engine.draining or exchange.status:
                raise
            refusal = Refusal("unavailable", "the server shut down before this request finished; retry")
        except Exception as error:
            refusal = as_refusal(error, exchange.id.decode())
            if refusal.code == "internal":
                log.exception("unexpected error", extra={"fields": {"request_id": exchange.id.decode()}})
            _release_frames(error)
        if routed:
            del routed[SCOPE_KEY]
            route = getattr(routed.get("route"), "path", route)
        if refusal and not exchange.status:
            body = envelope(refusal, exchange.subject)
            # The refusal is counted first, because sending it may wait for the rest of a body.
            exchange.status = STATUS[refusal.code]
            self._record(exchange, route, refusal, started)
            await exchange.respond(Reply([body], len(body), JSON, headers_of(refusal), exchange.status))
        else:
            self._record(exchange, route, refusal, started)

    def _record(self, exchange: Exchange, route: str, refusal: Refusal | None, started: float) -> None:
        seconds = time.perf_counter() - started
        self._metrics.record(exchange, route, seconds)
        level = logging.DEBUG if exchange.status < 400 else logging.INFO if exchange.status < 500 else logging.WARNING
        if log.isEnabledFor(level):
            # The line has the route and the code. The path and the message may hold what the caller sent.
            fields = {
                "request_id": exchange.id.decode(),
                "method": exchange.scope["method"],
                "route": route,
                "status": exchange.status,
                "code": refusal and refusal.code,
                "device": exchange.device,
                "received_bytes": exchange.received_bytes,
                "ms": round(seconds * 1e3, 3),
            }
            log.log(level, "request", extra={"fields": fields})
