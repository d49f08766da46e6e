"""Pickles from releases before 0.3 refer to these two names. See `opserve_client._older_models`."""

from typing import Any

from .._older_models import without_address
from .._providers import Provider
from .redirects import empty_layer, empty_redirect

_empty_detour = empty_redirect


def _empty_layer(kind: type, pytorch_class: type, our_class: type, provider: Provider) -> Any:
    return empty_layer(kind, pytorch_class, our_class, without_address(provider))
