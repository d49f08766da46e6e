"""What a layer or a Dask task calls: a client, a pipeline or the `opserve_kernels` module."""

import functools
import importlib
import json
import os
import uuid
import weakref
from types import ModuleType
from typing import Any

from opserve_core.operators import Operator

from ._arguments import plain_fields
from .client import Client, Settings
from .errors import invalid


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


def _has_settings(ops: Any) -> bool:
    """Whether another process can make its like."""
    return type(ops) is Client and not ops._has_own_transport


_named: "weakref.WeakValueDictionary[str, Client | Provider]" = weakref.WeakValueDictionary()


def provider_named(name: str) -> "Provider":
    """The provider of that name while it lives in this process, and else its like."""
    if found := _named.get(name):
        return found if isinstance(found, Provider) else Provider(found)
    if not name.startswith("{"):
        return _of_module(name) if name else Provider(None)
    if "url" not in (settings := json.loads(name)):
        raise invalid("this graph was made with an ops that cannot be made again, and is gone", "ops")
    return _of_settings(Settings(*map(settings.get, Settings._fields)))


class Provider:
    """Holds an `ops`. Copies share it, and a pickle holds what another process needs to make its own."""

    name = ""  # text that stands for it in a graph. This one is the default client's
    guest: Any = None  # the in-process kernels' way to run inside a framework

    def __init__(self, ops: Any) -> None:
        self._ops = ops
        if isinstance(ops, ModuleType):
            self.name, self.guest = ops.__name__, getattr(ops, "_guest", None)
        elif isinstance(ops, Client):
            settings = plain_fields("Client", ops._settings._asdict()) if _has_settings(ops) else {}
            self.name = json.dumps(settings | {"token": ops._token})
            _named[self.name] = ops
        elif ops is not None:
            self.name = json.dumps({"token": uuid.uuid4().hex})
            _named[self.name] = self

    def __deepcopy__(self, memo: object) -> "Provider":
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        if isinstance(self._ops, ModuleType):
            return _of_module, (self._ops.__name__,)
        if _has_settings(self._ops):
            return _of_settings, (self._ops._settings,)
        return Provider, (self._ops,)

    def function(self, operator: Operator) -> Any:
        ops = _client_for(None) if self._ops is None else self._ops
        return getattr(ops, operator.function_name)
