"""What a layer or a Dask task calls: a client, a pipeline or the `opserve_kernels` module."""

import functools
import importlib
import os
from collections.abc import Callable
from types import ModuleType
from typing import Any

from opserve_core.operators import Operator

from .client import Client, Settings


@functools.cache
def _shared_client(settings: Settings | None, *environment: str | None) -> Client:
    """One for each process, so that its users share connections. `environment` is there to be part of the key."""
    return Client(**settings._asdict()) if settings else Client()


def _client_for(settings: Settings | None) -> Client:
    return _shared_client(settings, os.environ.get("OPSERVE_URL"), os.environ.get("OPSERVE_API_KEY"))


def _of_module(name: str) -> "Provider":
    return Provider(importlib.import_module(name))


def _of_settings(settings: Settings) -> "Provider":
    return Provider(_client_for(settings))


class Provider:
    """Holds an `ops`. Copies share it, and a pickle holds what another process needs to make its own."""

    def __init__(self, ops: Any) -> None:
        self._ops = ops

    def __deepcopy__(self, memo: object) -> "Provider":
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        if isinstance(self._ops, ModuleType):
            return _of_module, (self._ops.__name__,)
        if type(self._ops) is Client and not self._ops._has_own_transport:
            return _of_settings, (self._ops._settings,)
        return Provider, (self._ops,)

    def function(self, operator: Operator) -> Callable[..., Any]:
        ops = _client_for(None) if self._ops is None else self._ops
        function: Callable[..., Any] = getattr(ops, operator.function_name)
        return function
