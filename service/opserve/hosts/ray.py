"""This module runs replicas of the app on Ray Serve."""

from collections.abc import Mapping
from typing import Any

import ray
from fastapi import FastAPI
from pydantic import BaseModel, ConfigDict, Field
from ray import serve

from ..http.app import create_app
from ..http.status import check_live
from ..settings import Settings, log_unknown_variables

# This is far above Ray's default of 5, so that opserve's own admission, which counts bytes, decides what waits.
ONGOING_REQUESTS = 64
HEALTH_CHECK_SECONDS = 2


class _Arguments(BaseModel):
    model_config = ConfigDict(extra="forbid", title="the arguments of opserve.ray_app:build")

    replicas: int | None = Field(None, ge=1)
    cpus: int = Field(1, ge=1)
    gpus: float | None = Field(None, ge=0)


def _cluster_gpus() -> int:
    if not ray.is_initialized():  # `serve run` connects only after it has built the app.
        ray.init(namespace="serve")
    return int(ray.cluster_resources().get("GPU", 0))


def build(arguments: Mapping[str, Any]) -> Any:
    """Build the deployment from the arguments `replicas`, `cpus` and `gpus`. The last two are for each replica.

    By default each GPU has a replica, and a cluster with no GPU has one.
    """
    asked = _Arguments.model_validate(arguments)
    # The settings are read here, or a key that was set for `serve run` would never reach a running cluster.
    settings = Settings()
    log_unknown_variables()
    present = _cluster_gpus() if asked.gpus is None else 0
    given: dict[str, Any] = settings.model_dump(exclude_unset=True) | {"threads": settings.threads or asked.cpus}

    # Ray pickles this function. It could not pickle the app, which holds threads and devices.
    def make_app() -> FastAPI:
        return create_app(Settings(**given))

    class Opserve:
        app: FastAPI  # `serve.ingress` sets this.

        async def check_health(self) -> None:
            check_live(self.app.state.engine)

    gpus = min(present, 1) if asked.gpus is None else asked.gpus
    actor_options: dict[str, Any] = {"num_cpus": asked.cpus, "num_gpus": gpus}
    if not gpus:  # Ray would leave all of the node's GPUs in sight, and the replica would open them.
        actor_options["runtime_env"] = {"env_vars": {"CUDA_VISIBLE_DEVICES": ""}}
    deployment = serve.deployment(
        serve.ingress(make_app)(Opserve),
        name="opserve",
        num_replicas=asked.replicas or max(present, 1),
        ray_actor_options=actor_options,
        max_ongoing_requests=ONGOING_REQUESTS,
        health_check_period_s=HEALTH_CHECK_SECONDS,
        graceful_shutdown_timeout_s=settings.shutdown_timeout,
        logging_config={"enable_access_log": False},
    )
    return deployment.bind()
