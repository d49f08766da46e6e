"""This module puts the ASGI application together."""

import functools
from typing import NoReturn

from fastapi import FastAPI, Request
from starlette.exceptions import HTTPException
from starlette.middleware.cors import CORSMiddleware
from starlette.types import ASGIApp, Receive, Scope, Send

from opserve_core.errors import shown, suggestion
from opserve_core.version import VERSION

from .. import explorer
from ..engine.engine import Engine
from ..errors import Refusal
from ..requests.planning import Planner
from ..settings import Settings, flag, log_unknown_variables
from . import native, openapi, shared_memory, status, triton
from .exchange import SCOPE_KEY
from .gateway import Gateway
from .metrics import Metrics
from .refusals import RefusalWithHeader


async def _refuse_route(request: Request, error: Exception) -> NoReturn:
    assert isinstance(error, HTTPException)
    path = request.scope["path"]
    if error.status_code == 405:
        allowed = (error.headers or {}).get("Allow", "GET")
        allowed = "GET, HEAD" if "GET" in allowed else allowed
        message = f"{shown(path)} takes {allowed}, not {request.scope[SCOPE_KEY].scope['method']}"
        if request.method == "OPTIONS" and "origin" in request.headers:
            message += f"; a page on another origin needs the server's {flag('cors_origin')}"
        raise RefusalWithHeader("method_not_allowed", message, b"allow", allowed.encode())
    hint = suggestion(path, request.app.openapi()["paths"])
    raise Refusal("not_found", f"there is no route {shown(path)}; {hint if '?' in hint else '/docs lists them'}")


async def _leave_to_gateway(request: Request, error: Exception) -> NoReturn:
    raise error


class _App(FastAPI):
    """The gateway stands in front of all of FastAPI, whose own layers most requests need not pass."""

    front: ASGIApp

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        await self.front(scope, receive, send)


def create_app(settings: Settings | None = None) -> FastAPI:
    """Return the app. The default settings come from the environment, and its lifespan opens the devices."""
    log_unknown_variables()
    engine = Engine(settings or Settings())
    planner, metrics = Planner(engine.settings), Metrics(engine)
    app = _App(
        title="opserve",
        version=VERSION,
        summary="Pooling, unpooling and depthwise convolution on POSTed tensors.",
        docs_url=None,
        redoc_url=None,
        redirect_slashes=False,  # Its redirects would lose a proxy's prefix, so the gateway drops the slash instead.
        # FastAPI would otherwise look for providers at each request.
        telemetry={"tracing": False, "metrics": False, "logs": False},
        lifespan=lambda _: engine.running(),
        exception_handlers={HTTPException: _refuse_route, Exception: _leave_to_gateway},
    )
    app.state.engine = engine
    app.openapi = functools.cache(lambda: openapi.document(app))  # type: ignore[method-assign]
    status.add_routes(app, engine, metrics)
    triton.add_routes(app, engine, planner)
    shared_memory.add_routes(app, engine, planner)
    explorer.add_pages(app)
    endpoints = native.endpoints(engine, planner)
    for path, endpoint in endpoints.items():
        endpoint.add_to(app, path)
    app.front = Gateway(super(_App, app).__call__, engine, metrics, shortcuts=endpoints)
    if origins := engine.settings.cors_origin:  # This goes outside the gateway, so that refusals have its headers too.
        app.front = CORSMiddleware(
            app.front,
            allow_origins=origins,
            allow_methods=["GET", "HEAD", "POST"],
            allow_headers=["*"],
            expose_headers=["Inference-Header-Content-Length", "Retry-After", "Server-Timing", "X-Request-Id"],
        )
    return app
