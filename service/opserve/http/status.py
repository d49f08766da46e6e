"""These routes say how the server is, and what it has."""

import functools
from typing import Any, Literal

from fastapi import FastAPI, Response
from prometheus_client import CONTENT_TYPE_PLAIN_0_0_4
from pydantic import BaseModel, Field

from opserve_core.operators import OPERATORS
from opserve_core.wire import JSON

from ..engine.engine import Engine
from ..errors import Refusal
from ..requests.schemas import request_model
from .metrics import Metrics


class HealthReply(BaseModel):
    status: Literal["ok"]


class DeviceDescription(BaseModel):
    device: str = Field(description='What a request calls it: "cpu" or "cuda:N".')
    index: int = Field(description="A GPU's index, or -1 for the CPU.")
    name: str
    backend: str
    threads: int | None = Field(default=None, description="For the CPU: the threads that one call uses.")
    active_requests: int
    compiled_kernels: int
    memory_bytes: int | None = Field(default=None, description="For a GPU: all of its memory.")
    memory_used_bytes: int | None = Field(default=None, description="For a GPU: what this server holds of it.")


class DevicesReply(BaseModel):
    devices: list[DeviceDescription]
    default: str = Field(description="Where a request that names no device runs.")
    problems: list[str] = Field(description="Why any GPU is unusable.")


class LimitsReply(BaseModel):
    max_body_bytes: int
    max_output_bytes: int
    max_work: int


class OperatorDescription(BaseModel):
    name: str
    summary: str
    rank: int
    tensors: list[str]
    results: list[str]
    request_schema: dict[str, Any] = Field(serialization_alias="schema", description="The JSON Schema of a request.")
    example: dict[str, Any]


class OperatorsReply(BaseModel):
    operators: list[OperatorDescription]


@functools.cache
def operator_list() -> bytes:
    """Return the reply to `GET /operators`."""
    schema_of = functools.cache(lambda model: model.model_json_schema())
    operators = [
        OperatorDescription(
            name=name,
            summary=operator.summary,
            rank=operator.rank,
            tensors=list(operator.tensors),
            results=list(operator.results),
            request_schema=schema_of(request_model(operator)),
            example=operator.example,
        )
        for name, operator in OPERATORS.items()
    ]
    return OperatorsReply(operators=operators).model_dump_json(by_alias=True).encode()


def check_live(engine: Engine) -> None:
    if engine.devices.lost.is_set():
        raise Refusal("unavailable", "a GPU has failed, and this server must restart")


def check_ready(engine: Engine) -> None:
    check_live(engine)
    if engine.draining:
        raise Refusal("unavailable", "the server is shutting down")


def add_routes(app: FastAPI, engine: Engine, metrics: Metrics) -> None:
    # All the handlers are coroutines, so that none waits for a thread.

    async def ready() -> HealthReply:
        """Answer 200 while the server can serve on every device that it lists and is not shutting down, else 503."""
        check_ready(engine)
        return HealthReply(status="ok")

    async def live() -> HealthReply:
        """Answer 200 while the process can do its job. After a 503, restart it."""
        check_live(engine)
        return HealthReply(status="ok")

    for path, name, probe in (
        ("/health", "health", ready),
        ("/health/ready", "ready", ready),
        ("/health/live", "live", live),
    ):
        app.add_api_route(path, probe, name=name, operation_id=name, tags=["Server"])

    @app.get("/devices", operation_id="devices", tags=["Server"], response_model_exclude_none=True)
    async def devices() -> DevicesReply:
        """List the devices that the server uses, and say why any GPU is unusable."""
        found = engine.devices
        usable = [found.cpu] if found.lost.is_set() else found.all
        listed = [DeviceDescription(**device.describe()) for device in usable]
        return DevicesReply(devices=listed, default=found.default, problems=found.faults)

    @app.get("/limits", operation_id="limits", tags=["Server"])
    async def limits() -> LimitsReply:
        """Give the limits on one request, so that a client can cut a larger call into pieces."""
        return LimitsReply.model_validate(engine.settings, from_attributes=True)

    @app.get("/operators", operation_id="operators", tags=["Server"], response_model=OperatorsReply)
    async def operators() -> Response:
        """List each operator with its tensors, results, JSON Schema and an example request."""
        return Response(operator_list(), media_type=JSON)

    @app.get("/metrics", name="metrics", operation_id="metrics", tags=["Server"], response_class=_Prometheus)
    async def scrape() -> Response:
        """Give the metrics in Prometheus's text format."""
        return _Prometheus(metrics.text(), media_type=CONTENT_TYPE_PLAIN_0_0_4)


class _Prometheus(Response):
    media_type = "text/plain"
