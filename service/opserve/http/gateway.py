"""The gateway is the middleware that handles each request's id, key, refusal, metrics and log line."""

import asyncio
import logging
import time
import traceback

from starlette.types import ASGIApp, Receive, Scope, Send

from opserve_core.wire import JSON

from ..engine.engine import Engine
from ..errors import Refusal
from .auth import ApiKeys
from .exchange import SCOPE_KEY, Disconnected, Exchange, Reply, SharedByExchanges
from .metrics import Metrics
from .refusals import STATUS, as_refusal, envelope, headers_of
from .reports import describe_in_span, log_request
from .routes import OwnRoutes, path_in_app

CLIENT_GONE = 499  # This is nginx's number for it.

log = logging.getLogger(__name__)


def _release_frames(error: BaseException | None) -> None:
    """Clear an error's frames. They hold tensors, often in a cycle that only a later collection would free."""
    while error is not None:
        traceback.clear_frames(error.__traceback__)
        error.__traceback__ = None
        error = error.__context__


def _reply_to(refusal: Refusal, subject: str | None) -> Reply:
    body = envelope(refusal, subject)
    return Reply([body], len(body), JSON, headers_of(refusal), STATUS[refusal.code])


class Gateway:
    def __init__(self, app: ASGIApp, engine: Engine, metrics: Metrics, routes: OwnRoutes) -> None:
        self.app, self._engine, self._metrics, self._routes = app, engine, metrics, routes
        self._keys, self._shared = ApiKeys(engine.settings.api_key), SharedByExchanges(engine.settings)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            await self.app(scope, receive, send)
            return
        started, path = time.perf_counter(), path_in_app(scope)
        exchange, own_route = Exchange(scope, receive, send, self._shared), self._routes.template_of(path)
        if own_route and scope["method"] == "HEAD":
            scope = {**scope, "method": "GET"}  # The server still leaves out the body.
        scope[SCOPE_KEY] = exchange
        reply = None  # The gateway sends this in place of a route that has sent nothing.
        try:
            exchange.key_digest = self._keys.check(path, exchange.headers.get(b"authorization", b""))
            if not self._engine.started:
                await self._engine.start()
            await self.app(scope, exchange.receive, exchange.send)
        except asyncio.CancelledError:
            if not self._engine.draining or exchange.status:
                raise
            shut_down = Refusal("unavailable", "the server shut down before this request finished; retry")
            reply = self._reply_after(shut_down, exchange)
        except Exception as error:
            if not own_route and not isinstance(error, Refusal):
                exchange.status = exchange.status or 500
                raise  # The route is one that a program has added, so its errors are for that program's handlers.
            reply = self._reply_after(error, exchange)
        finally:
            del scope[SCOPE_KEY]
            # The request is counted before a refusal is sent, because sending may wait for the rest of a body.
            route, seconds = own_route or getattr(scope.get("route"), "path", "other"), time.perf_counter() - started
            self._metrics.record(exchange, "other" if exchange.status == 405 else route, seconds)
            log_request(exchange, route, seconds)
        if reply:
            describe_in_span(exchange)
            await exchange.respond(reply)

    def _reply_after(self, error: Exception, exchange: Exchange) -> Reply | None:
        """Note an error in the exchange, and return the reply to send, unless another has already begun."""
        has_begun = bool(exchange.status)
        if isinstance(error, Disconnected):
            # Nobody reads this reply, but middleware expects one.
            reply, exchange.status, exchange.unread = Reply([], 0, JSON, status=CLIENT_GONE), CLIENT_GONE, False
        else:
            exchange.refusal = as_refusal(error, exchange.id.decode())
            if exchange.refusal.code == "internal":
                log.exception("unexpected error", extra={"fields": {"request_id": exchange.id.decode()}})
            reply = _reply_to(exchange.refusal, exchange.subject)
            exchange.status = exchange.status or reply.status
        _release_frames(error)
        return None if has_begun else reply
