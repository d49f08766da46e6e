"""FastAPI makes an OpenTelemetry span for each request. This module configures that, and says what a span holds."""

import os
from http import HTTPMethod

from fastapi.telemetry import TelemetryConfig
from opentelemetry import trace
from starlette.types import ASGIApp, Receive, Scope, Send

from .routes import OwnRoutes, path_in_app

_HIDDEN = "REDACTED"  # This is the word that OpenTelemetry's conventions use.


def telemetry_config() -> TelemetryConfig:
    """Return FastAPI's settings for telemetry. Spans are exported if the OTEL_* variables name a collector."""
    # A program that has set up its own provider also has its own exporter, and a second would send each span twice.
    has_provider = not isinstance(trace.get_tracer_provider(), trace.ProxyTracerProvider)
    is_declined = os.environ.get("FASTAPI_OTEL_AUTO_CONFIGURE", "").lower() == "false"
    return {
        "auto_configure": not (has_provider or is_declined),
        "logs": False,  # FastAPI's log records hold the messages of exceptions, which may quote a caller.
        "metrics": False,  # They are at /metrics.
        "operation_spans": False,
    }


class HideCallersText:
    """This middleware overwrites the attributes that FastAPI copies from a request. Any of them might hold a key."""

    def __init__(self, app: ASGIApp, routes: OwnRoutes) -> None:
        self.app, self._routes = app, routes

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "http" and (span := trace.get_current_span()).is_recording():
            template = self._routes.template_of(path_in_app(scope))
            route = template and scope.get("root_path", "") + template
            span.set_attribute("url.path", route or _HIDDEN)
            span.set_attribute("server.address", (scope.get("server") or [_HIDDEN])[0])
            if scope.get("query_string"):
                span.set_attribute("url.query", _HIDDEN)
            if scope["method"] not in HTTPMethod.__members__:
                span.set_attribute("http.request.method_original", _HIDDEN)
            elif route:  # The router names the span too, but a request with no key never reaches it.
                span.set_attribute("http.route", route)
                span.update_name(f"{scope['method']} {route}")
        await self.app(scope, receive, send)
