"""This module chooses the parts of a model that opserve can run, converts them, and reverts them."""

import logging
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch.nn.utils import parametrize

from opserve_core.arrays.dtypes import FLOAT_DTYPES

from .._arguments import dtype_name
from .._layers import OperatorLayer
from .._older_models import has_replaced_class
from .._providers import Provider
from ..errors import invalid
from . import graphs
from .redirects import add_redirect, remove_redirect

_log = logging.getLogger("opserve_client.torch")

# Every class has these. A subclass that adds nothing else only chooses its layer's arguments.
_BARE_CLASS = {*vars(type("Bare", (), {})), "__init__", "__firstlineno__", "__static_attributes__", "__slotnames__"}
_BARE_CLASS |= {"__annotations__", "__annotate_func__", "__annotations_cache__", "__classdictcell__"}


def _reason_to_leave_convolution(layer: Any, provider: Provider) -> str | None:
    if layer.groups != layer.in_channels:
        return f"it is not depthwise, with {layer.in_channels} channels in {layer.groups} groups"
    weight = layer.weight
    if type(weight) not in (torch.Tensor, torch.nn.Parameter):
        return f"its weight is a {type(weight).__name__}"
    if dtype_name(weight.dtype) not in (dtype.name for dtype in FLOAT_DTYPES):
        return f"its weight is {dtype_name(weight.dtype)}"
    devices = ("cpu", "meta", "cuda") if provider.host_framework else ("cpu", "meta")
    return None if weight.device.type in devices else f"its weight is on {weight.device}, which this ops cannot read"


def _reason_to_leave(layer: Any, pytorch_class: type, provider: Provider) -> str | None:
    """Return why opserve cannot stand in for this instance of `pytorch_class`, or None if it can."""
    if parametrize.is_parametrized(layer):
        return "it has parametrizations"
    subclasses = [kind for kind in type(layer).__mro__ if kind not in pytorch_class.__mro__]
    own = {name for kind in subclasses for name in vars(kind) if name not in _BARE_CLASS}
    own |= {"forward", "_conv_forward"} & vars(layer).keys()
    if own:
        return f"it has its own {'forward' if 'forward' in own else min(own)}"
    if 0 in np.array(getattr(layer, "output_size", 1), object, ndmin=1):
        return "its output is empty"
    return _reason_to_leave_convolution(layer, provider) if hasattr(layer, "groups") else None


def _check_convertible(model: Any, our_classes: Mapping[type, type]) -> None:
    """Refuse a model whose graphs `convert` would have to change, and cannot."""
    modules = list(model.modules())
    if any(map(graphs.script_calls_opserve, modules)):
        advice = "set OPSERVE_URL, or convert the original model with this ops and trace it again"
        raise invalid(f"convert cannot change what TorchScript calls; {advice}", "model")
    has_layers = any(isinstance(module, (OperatorLayer, *our_classes)) for module in modules)
    if has_layers or any(map(graphs.graph_calls_opserve, modules)):
        return
    if isinstance(model, torch.jit.ScriptModule):
        raise invalid("convert cannot change TorchScript; convert the model that it was made from", "model")
    if any(map(graphs.is_exported, modules)):
        advice = "convert the model first, and then export it"
        raise invalid(
            f"convert: this exported program has no layers and none of opserve's operators; {advice}", "model"
        )


def _revert_layers(model: Any, our_classes: Mapping[type, type]) -> None:
    pytorch_classes = {ours: theirs for theirs, ours in our_classes.items()}
    for layer in model.modules():
        remove_redirect(layer)
        if type(layer) in pytorch_classes and has_replaced_class(layer):
            layer.__class__ = pytorch_classes[type(layer)]
            del layer._ops


def convert_model(model: Any, ops: Any, our_classes: Mapping[type, type]) -> None:
    """Convert the model in place. `our_classes` maps each of PyTorch's layer classes to ours."""
    _check_convertible(model, our_classes)
    _revert_layers(model, our_classes)
    provider, class_names = Provider(ops), {kind.__name__ for kind in our_classes}
    for name, layer in model.named_modules():
        place = f"{name or 'the model'} ({type(layer).__name__})"
        pytorch_class = next((kind for kind in our_classes if isinstance(layer, kind)), None)
        if isinstance(layer, torch.jit.ScriptModule) and layer.original_name in class_names:
            _log.info("left %s: it is TorchScript", place)
        elif graphs.graph_calls_opserve(layer):
            graphs.set_provider(layer, provider)
            _log.info("converted %s: opserve's operators in its graph now call this ops", place)
        elif graphs.is_exported(layer):
            _log.info("left %s: it was exported without opserve's operators", place)
        elif isinstance(layer, OperatorLayer) and ops is None:
            _log.info("left %s: it is opserve's own layer, and no other ops was given", place)
        elif isinstance(layer, OperatorLayer):
            layer._ops = provider
            _log.info("converted %s: it now calls this ops", place)
        elif pytorch_class and (reason := _reason_to_leave(layer, pytorch_class, provider)):
            _log.info("left %s: %s", place, reason)
        elif pytorch_class:
            add_redirect(layer, pytorch_class, our_classes[pytorch_class], provider)
            _log.info("converted %s: calls of the layer itself may now run on opserve", place)


def revert_model(model: Any, our_classes: Mapping[type, type]) -> None:
    """Undo `convert_model` in place, or refuse and change nothing."""
    if any(graphs.graph_calls_opserve(module) or graphs.script_calls_opserve(module) for module in model.modules()):
        advice = "revert the original model, and then export or trace it again"
        raise invalid(f"revert cannot take opserve's operators out of a graph; {advice}", "model")
    _revert_layers(model, our_classes)
