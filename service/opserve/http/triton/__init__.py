"""This package speaks the Open Inference Protocol, as Triton's clients do. Each operator is a model under `/v2`."""

from typing import Any

from fastapi import FastAPI, Request

from opserve_core.operators import OPERATORS

from ...engine.engine import Engine
from ...errors import Refusal
from ...requests.planning import Planner
from ..status import check_live, check_ready
from .infer import Infer
from .models import VERSION, config, metadata, operator_at


def add_routes(app: FastAPI, engine: Engine, planner: Planner) -> None:
    async def server() -> dict[str, Any]:
        extensions = ["binary_tensor_data", "model_configuration"]
        if engine.settings.allow_shared_memory:
            extensions.append("system_shared_memory")
        return {"name": app.title, "version": app.version, "extensions": extensions}

    async def live() -> dict[str, bool]:
        check_live(engine)
        return {"live": True}

    async def ready() -> dict[str, bool]:
        check_ready(engine)
        return {"ready": True}

    async def index() -> list[dict[str, str]]:
        return [{"name": name, "version": VERSION, "state": "READY"} for name in OPERATORS]

    async def model_metadata(request: Request) -> dict[str, Any]:
        return metadata(operator_at(request.path_params))

    async def model_config(request: Request) -> dict[str, Any]:
        return config(operator_at(request.path_params))

    async def model_ready(request: Request) -> dict[str, Any]:
        return {"name": operator_at(request.path_params).name} | await ready()

    async def statistics() -> None:
        raise Refusal("not_found", "the statistics extension is not supported; /metrics has counts and times by route")

    async def no_cuda_regions() -> list[object]:
        return []

    async def unregister_cuda_regions() -> dict[str, Any]:
        return {}

    async def cuda_region() -> None:
        raise Refusal("not_found", "CUDA shared memory is not supported, so there is no such region; use the system's")

    def add(path: str, endpoint: Any, method: str = "GET") -> None:
        # The protocol has its own specification, so the OpenAPI document leaves it out.
        app.add_api_route(path, endpoint, methods=[method], include_in_schema=False)

    add("/v2", server)
    add("/v2/health/live", live)
    add("/v2/health/ready", ready)
    add("/v2/repository/index", index, "POST")
    add("/v2/models/stats", statistics)
    # Triton's examples of system shared memory begin by clearing these, too.
    add("/v2/cudasharedmemory/status", no_cuda_regions)
    add("/v2/cudasharedmemory/unregister", unregister_cuda_regions, "POST")
    add("/v2/cudasharedmemory/region/{name}/unregister", unregister_cuda_regions, "POST")
    add("/v2/cudasharedmemory/region/{name}/status", cuda_region)
    add("/v2/cudasharedmemory/region/{name}/register", cuda_region, "POST")
    for model in ("/v2/models/{model}", "/v2/models/{model}/versions/{version}"):
        add(model, model_metadata)
        add(f"{model}/config", model_config)
        add(f"{model}/ready", model_ready)
        add(f"{model}/stats", statistics)
        Infer(engine, planner).add_to(app, f"{model}/infer")
