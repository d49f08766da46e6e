"""Choosing the layers of a model that opserve can run."""

import logging
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch.nn.utils import parametrize

from opserve_core.arrays.dtypes import FLOAT_DTYPES

from .._arguments import dtype_name
from .._providers import Provider
from .detours import add_detour

_log = logging.getLogger("opserve_client.torch")

# What every class has. A subclass that adds no more than these only chooses its layer's arguments.
_BARE_CLASS = {*vars(type("Bare", (), {})), "__init__", "__firstlineno__", "__static_attributes__", "__slotnames__"}
_BARE_CLASS |= {"__annotations__", "__annotate_func__", "__annotations_cache__", "__classdictcell__"}


def _why_not_convolution(layer: Any, provider: Provider) -> str | None:
    if layer.groups != layer.in_channels:
        return f"it is not depthwise, with {layer.in_channels} channels in {layer.groups} groups"
    weight = layer.weight
    if type(weight) not in (torch.Tensor, torch.nn.Parameter):
        return f"its weight is a {type(weight).__name__}"
    if dtype_name(weight.dtype) not in (dtype.name for dtype in FLOAT_DTYPES):
        return f"its weight is {dtype_name(weight.dtype)}"
    devices = ("cpu", "meta", "cuda") if provider.guest else ("cpu", "meta")
    return None if weight.device.type in devices else f"its weight is on {weight.device}, out of this ops' reach"


def _why_not(layer: Any, known: type, provider: Provider) -> str | None:
    """`known` is the class of PyTorch's that the layer is an instance of."""
    if parametrize.is_parametrized(layer):
        return "it has parametrizations"
    subclasses = [kind for kind in type(layer).__mro__ if kind not in known.__mro__]
    own = {name for kind in subclasses for name in vars(kind) if name not in _BARE_CLASS}
    own |= {"forward", "_conv_forward"} & vars(layer).keys()
    if own:
        return f"it has its own {'forward' if 'forward' in own else min(own)}"
    if 0 in np.array(getattr(layer, "output_size", 1), object, ndmin=1):
        return "its output is empty"
    return _why_not_convolution(layer, provider) if hasattr(layer, "groups") else None


def convert_layers(model: Any, provider: Provider, replacements: Mapping[type, type]) -> None:
    for name, layer in model.named_modules():
        place = f"{name or 'the model'} ({type(layer).__name__})"
        if isinstance(layer, torch.jit.ScriptModule) and layer.original_name in (old.__name__ for old in replacements):
            _log.info("left %s: it is TorchScript", place)
        if (known := next((old for old in replacements if isinstance(layer, old)), None)) is None:
            continue
        if reason := _why_not(layer, known, provider):
            _log.info("left %s: %s", place, reason)
        else:
            add_detour(layer, known, replacements[known], provider)
            _log.info("converted %s: calls of the layer itself may now run on opserve", place)
