"""This module opens the models that releases before 0.3 saved. Nothing else uses what is listed here.

A pickle refers to functions and classes by their paths, so these must stay where they are:

- `_providers._of_module`, `_providers._of_settings`, `_providers.Provider` and `client.Settings`;
- the two functions of `_torch.detours`;
- the layer classes of `nn`, `adept` and `torch`.
"""

from typing import Any

from ._providers import Provider, provider_named

_OLD_PROVIDER_ATTRIBUTES = ("_provider", "provider")  # of a layer, and of a converted layer's redirect


def without_address(provider: Provider) -> Provider:
    """Return the provider as it would be if it were saved and loaded now. An old pickle may hold a whole client."""
    return provider_named(provider.saved_name)


def upgraded_state(state: dict[str, Any]) -> dict[str, Any]:
    """Return a pickled object's attributes under their present names, without any service's address."""
    upgraded = dict(state)
    for name in _OLD_PROVIDER_ATTRIBUTES:
        if isinstance(upgraded.get(name), Provider):
            upgraded["_ops"] = without_address(upgraded.pop(name))
    return upgraded


def has_replaced_class(layer: Any) -> bool:
    """Return whether one of opserve's layers began as PyTorch's, whose class the first release's `convert` replaced."""
    return "data_format" not in vars(layer)  # our own `__init__` always sets it
