"""This module puts the FastAPI app together."""

from typing import Any

from fastapi import FastAPI
from starlette.middleware.cors import CORSMiddleware
from starlette.types import ASGIApp

from opserve_core.version import VERSION

from .. import explorer
from ..engine.engine import Engine
from ..requests.planning import Planner
from ..settings import Settings, log_unknown_variables
from . import native, openapi, shared_memory, status, tracing, triton
from .gateway import Gateway
from .metrics import Metrics
from .routes import DropFinalSlash, OwnRoutes, refuse_method


class _App(FastAPI):
    own_routes: OwnRoutes

    def build_middleware_stack(self) -> ASGIApp:
        """Put two layers outside any middleware that is added, since that may read the path, or answer by itself."""
        stack = tracing.HideCallersText(super().build_middleware_stack(), self.own_routes)
        return DropFinalSlash(stack, self.own_routes)

    def openapi(self) -> dict[str, Any]:
        document = super().openapi()  # FastAPI keeps this until a route is added.
        if "/pipeline" not in document["paths"]:
            openapi.complete(document)
        return document


def create_app(settings: Settings | None = None) -> FastAPI:
    """Return the service as a FastAPI app, with the settings that the OPSERVE_* variables give.

    The app opens its devices in its lifespan. A mounted app is given no lifespan, so its first request opens them.
    """
    log_unknown_variables()
    engine = Engine(settings or Settings())
    planner, metrics = Planner(engine.settings), Metrics(engine)
    app = _App(
        title="opserve",
        version=VERSION,
        summary="Pooling, unpooling and depthwise convolution on POSTed tensors.",
        docs_url=None,
        redoc_url=None,
        redirect_slashes=False,  # A redirect would lose a proxy's prefix.
        telemetry=tracing.telemetry_config(),
        lifespan=lambda _: engine.running(),
        exception_handlers={405: refuse_method},
    )
    app.state.engine = engine
    native.add_routes(app, engine, planner)  # The router tries the routes in order, so the busiest come first.
    status.add_routes(app, engine, metrics)
    triton.add_routes(app, engine, planner)
    shared_memory.add_routes(app, engine, planner)
    explorer.add_pages(app)
    app.own_routes = OwnRoutes(app.routes)
    app.router.default = app.own_routes.refuse_path
    app.add_middleware(Gateway, engine=engine, metrics=metrics, routes=app.own_routes)
    if origins := engine.settings.cors_origin:  # This goes outside the gateway, so that refusals have its headers too.
        app.add_middleware(
            CORSMiddleware,
            allow_origins=origins,
            allow_methods=["GET", "HEAD", "POST"],
            allow_headers=["*"],
            expose_headers=["Inference-Header-Content-Length", "Retry-After", "Server-Timing", "X-Request-Id"],
        )
    return app
