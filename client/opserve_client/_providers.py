"""A provider holds a layer's `ops`, which is a client, a pipeline or the `opserve_kernels` module.

PyTorch's graphs can hold only text, so each provider has a name. A name never says where a service is: whoever loads
a model would send their own API key and tensors there. A client's name is its options and a random token. The token
finds the client in the process that made it, and any other process makes a client for its own `OPSERVE_URL`.
"""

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
from .client import AsyncClient, Client

# `shared_memory` is not among these, as it says that the service is on this machine.
_SAVED_OPTIONS = ("device", "encoding", "timeout", "retries")

_live: "weakref.WeakValueDictionary[str, Client | AsyncClient | Provider]" = weakref.WeakValueDictionary()
_kept_for_graphs: dict[str, object] = {}


def _options_in(name: str) -> dict[str, Any]:
    """Return a client's options from its name. Graphs from releases before 0.3 also hold a "url", which is left out."""
    saved = json.loads(name or "{}")
    return {option: saved.get(option) for option in _SAVED_OPTIONS} if "encoding" in saved else {}


@functools.cache
def _default_client(saved_name: str, *environment: str | None) -> Client:
    """Return a client for `OPSERVE_URL`, which layers share. `environment` only serves as part of the cache's key."""
    return Client(**_options_in(saved_name))


def _options_of(settings: Any) -> dict[str, Any]:
    return plain_fields("Client", {name: getattr(settings, name) for name in _SAVED_OPTIONS})


class Provider:
    """This holds an `ops`. Copies of a layer share it, and a pickle holds only its `saved_name`."""

    host_framework: Any = None  # how the in-process kernels run inside PyTorch; None for any other ops

    def __init__(self, ops: Any, saved_name: str = "") -> None:
        """With no `ops`, calls go to `OPSERVE_URL`, with the options that `saved_name` holds."""
        self._ops = ops
        self.name = self.saved_name = saved_name
        if isinstance(ops, ModuleType):
            self.name = self.saved_name = ops.__name__
            self.host_framework = getattr(ops, "_host_framework", None)
        elif isinstance(ops, Client | AsyncClient):
            options = _options_of(ops._settings) | {"async": isinstance(ops, AsyncClient)}
            self.name, self.saved_name = json.dumps(options | {"token": ops._token}), json.dumps(options)
            _live[self.name] = ops
        elif ops is not None:
            self.name = json.dumps({"token": uuid.uuid4().hex})
            _live[self.name] = self

    def __deepcopy__(self, memo: object) -> "Provider":
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        return provider_named, (self.saved_name,)

    def function(self, operator: Operator) -> Any:
        """Return the function that runs `operator`."""
        ops = self._ops
        if ops is None:
            ops = _default_client(self.saved_name, os.environ.get("OPSERVE_URL"), os.environ.get("OPSERVE_API_KEY"))
        return getattr(ops, operator.function_name)


def provider_named(name: str) -> Provider:
    """Return the provider that a graph or a pickle names. Saved models refer to this function, so it must not move."""
    if (found := _live.get(name)) is not None:
        return found if isinstance(found, Provider) else Provider(found)
    if not name:
        return Provider(None)
    if not name.startswith("{"):
        return Provider(importlib.import_module(name))
    if json.loads(name).get("async"):  # it is not shared, since its connections belong to one event loop
        return Provider(AsyncClient(**_options_in(name)))
    return Provider(None, json.dumps(_options_in(name)))


def keep_for_graphs(name: str) -> None:
    """Keep the named `ops` until the process ends. A graph holds only the name, and may outlive its model."""
    if (found := _live.get(name)) is not None:
        _kept_for_graphs[name] = found


# Pickles from releases before 0.3 refer to the two names below. See `_older_models`.
_of_module = provider_named


def _of_settings(settings: Any) -> Provider:
    return Provider(None, json.dumps(_options_of(settings)))
