"""The layers as `torch.nn.Module`s, and `convert`, which puts them into a model. Needs PyTorch.

`ops=` is what they call: a `Client` (by default one for `OPSERVE_URL`), or the `opserve_kernels` module.
`data_format=` names their tensors' axes, as it does for the functions.
"""

from typing import Any, ClassVar, TypeVar

import torch

from . import _layers
from ._providers import Provider
from ._torch.conversion import convert_layers
from ._torch.detours import remove_detour
from ._torch.operators import TORCH_OPERATORS, TorchOperator
from .client import AsyncClient
from .errors import invalid

_Module: Any = torch.nn.Module
_Model = TypeVar("_Model")
_REPLACEMENTS: dict[type, type] = {}  # for PyTorch's layers


def _check_model(function: str, model: object) -> None:
    if not isinstance(model, torch.nn.Module):
        raise invalid(f"{function} takes a torch.nn.Module, not {type(model).__name__}", "model")


def convert(model: _Model, ops: Any = None) -> _Model:
    """Make each layer that opserve can run call `ops`, in place, and return the model.

    A layer keeps its class, parameters and hooks, and runs PyTorch's own operator for any call that opserve does not
    serve. The logger "opserve_client.torch" says, at the level INFO, which were converted, and why any other was left.
    """
    _check_model("convert", model)
    if isinstance(ops, AsyncClient) or not (ops is None or hasattr(ops, "max_pool2d")):
        raise invalid(f"convert: ops is a Client or the opserve_kernels module, not {type(ops).__name__}", "ops")
    convert_layers(revert(model), Provider(ops), _REPLACEMENTS)
    return model


def revert(model: _Model) -> _Model:
    """Undo `convert`, in place, and return the model."""
    _check_model("revert", model)
    module: Any = model
    originals = {twin: known for known, twin in _REPLACEMENTS.items()}
    for layer in module.modules():
        remove_detour(layer)
        # An earlier `convert` changed a layer's class, and lives on in pickles. A layer made by hand has a data_format.
        if type(layer) in originals and "data_format" not in vars(layer):
            layer.__class__ = originals[type(layer)]
            del layer._provider
    return model


class _Layer(_Module):  # type: ignore[misc]
    _target: ClassVar[TorchOperator]

    def __init_subclass__(cls) -> None:
        super().__init_subclass__()
        if cls.__module__ == __name__:
            cls._target = TORCH_OPERATORS[cls._operator().name]
            if original := getattr(torch.nn, cls.__name__.removeprefix("Depthwise"), None):
                _REPLACEMENTS[original] = cls

    def _run(self, arguments: dict[str, Any]) -> Any:
        return self._target.call(self._provider, arguments)

    def _new_parameter(self, shape: tuple[int, ...], bound: float, device: Any, dtype: Any) -> Any:
        return torch.nn.Parameter(torch.empty(shape, device=device, dtype=dtype).uniform_(-bound, bound))


class MaxPool1d(_layers.MaxPool, _Layer):
    """Takes the arguments of `torch.nn.MaxPool1d`, and `ops`."""

    _rank = 1


class MaxPool2d(_layers.MaxPool, _Layer):
    """Takes the arguments of `torch.nn.MaxPool2d`, and `ops`."""

    _rank = 2


class MaxPool3d(_layers.MaxPool, _Layer):
    """Takes the arguments of `torch.nn.MaxPool3d`, and `ops`."""

    _rank = 3


class MinPool1d(_layers.MinPool, _Layer):
    """Takes the arguments of `torch.nn.MaxPool1d`, and `ops`."""

    _rank = 1


class MinPool2d(_layers.MinPool, _Layer):
    """Takes the arguments of `torch.nn.MaxPool2d`, and `ops`."""

    _rank = 2


class MinPool3d(_layers.MinPool, _Layer):
    """Takes the arguments of `torch.nn.MaxPool3d`, and `ops`."""

    _rank = 3


class AvgPool1d(_layers.AvgPool, _Layer):
    """Takes the arguments of `torch.nn.AvgPool1d`, and `ops`."""

    _rank = 1


class AvgPool2d(_layers.AvgPool, _Layer):
    """Takes the arguments of `torch.nn.AvgPool2d`, and `ops`."""

    _rank = 2


class AvgPool3d(_layers.AvgPool, _Layer):
    """Takes the arguments of `torch.nn.AvgPool3d`, and `ops`."""

    _rank = 3


class AdaptiveMaxPool1d(_layers.AdaptiveMaxPool, _Layer):
    """Takes the arguments of `torch.nn.AdaptiveMaxPool1d`, and `ops`."""

    _rank = 1


class AdaptiveMaxPool2d(_layers.AdaptiveMaxPool, _Layer):
    """Takes the arguments of `torch.nn.AdaptiveMaxPool2d`, and `ops`."""

    _rank = 2


class AdaptiveMaxPool3d(_layers.AdaptiveMaxPool, _Layer):
    """Takes the arguments of `torch.nn.AdaptiveMaxPool3d`, and `ops`."""

    _rank = 3


class AdaptiveAvgPool1d(_layers.AdaptiveAvgPool, _Layer):
    """Takes the arguments of `torch.nn.AdaptiveAvgPool1d`, and `ops`."""

    _rank = 1


class AdaptiveAvgPool2d(_layers.AdaptiveAvgPool, _Layer):
    """Takes the arguments of `torch.nn.AdaptiveAvgPool2d`, and `ops`."""

    _rank = 2


class AdaptiveAvgPool3d(_layers.AdaptiveAvgPool, _Layer):
    """Takes the arguments of `torch.nn.AdaptiveAvgPool3d`, and `ops`."""

    _rank = 3


class MaxUnpool1d(_layers.MaxUnpool, _Layer):
    """Takes the arguments of `torch.nn.MaxUnpool1d`, and `ops`."""

    _rank = 1


class MaxUnpool2d(_layers.MaxUnpool, _Layer):
    """Takes the arguments of `torch.nn.MaxUnpool2d`, and `ops`."""

    _rank = 2


class MaxUnpool3d(_layers.MaxUnpool, _Layer):
    """Takes the arguments of `torch.nn.MaxUnpool3d`, and `ops`."""

    _rank = 3


class DepthwiseConv1d(_layers.DepthwiseConv, _Layer):
    """Takes the arguments of `torch.nn.Conv1d` with `groups=in_channels`, and `ops`."""

    _rank = 1


class DepthwiseConv2d(_layers.DepthwiseConv, _Layer):
    """Takes the arguments of `torch.nn.Conv2d` with `groups=in_channels`, and `ops`."""

    _rank = 2


class DepthwiseConv3d(_layers.DepthwiseConv, _Layer):
    """Takes the arguments of `torch.nn.Conv3d` with `groups=in_channels`, and `ops`."""

    _rank = 3
