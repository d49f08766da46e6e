"""These routes say how the server is, and what it has."""

from typing import Any

from fastapi import FastAPI, Response
from prometheus_client import CONTENT_TYPE_PLAIN_0_0_4

from opserve_core.limits import Limits

from ..engine.engine import Engine
from ..errors import Refusal
from .metrics import Metrics
from .openapi import describe_operators


def check_live(engine: Engine) -> None:
    if engine.devices.lost.is_set():
        raise Refusal("unavailable", "a GPU has failed, and this server must restart")


def check_ready(engine: Engine) -> None:
    check_live(engine)
    if engine.draining:
        raise Refusal("unavailable", "the server is shutting down")


def add_routes(app: FastAPI, engine: Engine, metrics: Metrics) -> None:
    # All the handlers are coroutines, so that none waits for a thread.

    async def ready() -> dict[str, str]:
        """Answer 200 while the server can serve on every device that it lists and is not shutting down, else 503."""
        check_ready(engine)
        return {"status": "ok"}

    async def live() -> dict[str, str]:
        """Answer 200 while the process can do its job. After a 503, restart it."""
        check_live(engine)
        return {"status": "ok"}

    for path, name, probe in (
        ("/health", "health", ready),
        ("/health/ready", "ready", ready),
        ("/health/live", "live", live),
    ):
        app.add_api_route(path, probe, name=name, operation_id=name, tags=["Server"])

    @app.get("/devices", operation_id="devices", tags=["Server"])
    async def devices() -> dict[str, Any]:
        """List the devices that the server uses, and say why any GPU is unusable."""
        found = engine.devices
        listed = [found.cpu] if found.lost.is_set() else found.all
        return {"devices": [d.describe() for d in listed], "default": found.default, "problems": found.faults}

    @app.get("/limits", operation_id="limits", tags=["Server"])
    async def limits() -> dict[str, int]:
        """Give the limits on one request, so that a client can cut a larger call into pieces."""
        return engine.settings.model_dump(include=set(Limits._fields))

    @app.get("/operators", operation_id="operators", tags=["Server"])
    async def operators() -> Response:
        """List each operator with its tensors, results, JSON Schema and an example request."""
        return Response(describe_operators(), media_type="application/json")

    @app.get("/metrics", name="metrics", operation_id="metrics", tags=["Server"], response_class=_Prometheus)
    async def scrape() -> Response:
        """Give the metrics in Prometheus's text format."""
        return _Prometheus(metrics.text(), media_type=CONTENT_TYPE_PLAIN_0_0_4)


class _Prometheus(Response):
    media_type = "text/plain"
