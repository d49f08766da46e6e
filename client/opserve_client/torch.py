"""This module has the layers as `torch.nn.Module`s, and `convert`, which makes a model use opserve. It needs PyTorch.

A layer's `ops=` is what it calls: a `Client` (by default one for `OPSERVE_URL`), or the `opserve_kernels` module.
Its `data_format=` names its tensors' axes, as for the functions. Without one, tensors have their channels first.
"""

from typing import Any, ClassVar, TypeVar

import torch

from . import Pipeline, _layers
from ._providers import Provider
from ._torch.conversion import convert_model, revert_model
from ._torch.operators import TORCH_OPERATORS, TorchOperator
from .client import AsyncClient
from .errors import invalid

_Module: Any = torch.nn.Module
_Model = TypeVar("_Model")
_OUR_CLASSES: dict[type, type] = {}  # by the class of PyTorch's that each stands in for


def _module_of(function: str, model: Any) -> Any:
    if isinstance(model, torch.nn.Module):
        return model
    if isinstance(model, torch.export.ExportedProgram):
        return model.graph_module
    raise invalid(f"{function} takes a torch.nn.Module or an exported program, not {type(model).__name__}", "model")


def _check_ops(taker: str, ops: Any) -> None:
    """Refuse an `ops` whose functions do not return their results at once, such as a pipeline."""
    is_deferred = isinstance(ops, AsyncClient | Pipeline)
    if is_deferred or not (ops is None or hasattr(ops, "max_pool2d")):
        raise invalid(f"{taker}: ops is a Client or the opserve_kernels module, not {type(ops).__name__}", "ops")


def convert(model: _Model, ops: Any = None) -> _Model:
    """Make each layer that opserve can run call `ops`, in place, and return the model.

    A layer keeps its class, parameters and hooks, and runs PyTorch's own operator for any call that opserve does not
    serve. In a program that was exported from a converted model, opserve's operators are made to call `ops`.
    The logger "opserve_client.torch" says, at the level INFO, which layers were converted, and why any other was left.
    """
    module = _module_of("convert", model)
    _check_ops("convert", ops)
    convert_model(module, ops, _OUR_CLASSES)
    return model


def revert(model: _Model) -> _Model:
    """Undo `convert`, in place, and return the model. A graph that holds opserve's operators is refused."""
    revert_model(_module_of("revert", model), _OUR_CLASSES)
    return model


class _Layer(_Module):  # type: ignore[misc]
    """This base class runs a layer through its operator in `torch.ops.opserve`."""

    _torch_operator: ClassVar[TorchOperator]

    def __init_subclass__(cls) -> None:
        super().__init_subclass__()
        if cls.__module__ == __name__:
            cls._torch_operator = TORCH_OPERATORS[cls._operator().name]
            if pytorch_class := getattr(torch.nn, cls.__name__.removeprefix("Depthwise"), None):
                _OUR_CLASSES[pytorch_class] = cls

    def _new_provider(self, ops: Any) -> Provider:
        _check_ops(type(self).__name__, ops)
        return Provider(ops)

    def _run(self, arguments: dict[str, Any]) -> Any:
        return self._torch_operator.call(self._ops, arguments)

    def _new_parameter(self, shape: tuple[int, ...], bound: float, device: Any, dtype: Any) -> Any:
        return torch.nn.Parameter(torch.empty(shape, device=device, dtype=dtype).uniform_(-bound, bound))

    def _default_count_include_pad(self, padding: object) -> bool | None:
        """Return PyTorch's default, except for "same", which PyTorch's pooling lacks: there a flat input stays flat."""
        return not (isinstance(padding, str) and padding.strip().lower() == "same")


class MaxPool1d(_layers.MaxPool, _Layer):
    """This layer does 1d max pooling, with the arguments of `torch.nn.MaxPool1d`."""

    _rank = 1


class MaxPool2d(_layers.MaxPool, _Layer):
    """This layer does 2d max pooling, with the arguments of `torch.nn.MaxPool2d`."""

    _rank = 2


class MaxPool3d(_layers.MaxPool, _Layer):
    """This layer does 3d max pooling, with the arguments of `torch.nn.MaxPool3d`."""

    _rank = 3


class MinPool1d(_layers.MinPool, _Layer):
    """This layer does 1d min pooling, with the arguments of `torch.nn.MaxPool1d`."""

    _rank = 1


class MinPool2d(_layers.MinPool, _Layer):
    """This layer does 2d min pooling, with the arguments of `torch.nn.MaxPool2d`."""

    _rank = 2


class MinPool3d(_layers.MinPool, _Layer):
    """This layer does 3d min pooling, with the arguments of `torch.nn.MaxPool3d`."""

    _rank = 3


class AvgPool1d(_layers.AvgPool, _Layer):
    """This layer does 1d average pooling, with the arguments of `torch.nn.AvgPool1d`."""

    _rank = 1


class AvgPool2d(_layers.AvgPool, _Layer):
    """This layer does 2d average pooling, with the arguments of `torch.nn.AvgPool2d`."""

    _rank = 2


class AvgPool3d(_layers.AvgPool, _Layer):
    """This layer does 3d average pooling, with the arguments of `torch.nn.AvgPool3d`."""

    _rank = 3


class AdaptiveMaxPool1d(_layers.AdaptiveMaxPool, _Layer):
    """This layer does 1d adaptive max pooling, with the arguments of `torch.nn.AdaptiveMaxPool1d`."""

    _rank = 1


class AdaptiveMaxPool2d(_layers.AdaptiveMaxPool, _Layer):
    """This layer does 2d adaptive max pooling, with the arguments of `torch.nn.AdaptiveMaxPool2d`."""

    _rank = 2


class AdaptiveMaxPool3d(_layers.AdaptiveMaxPool, _Layer):
    """This layer does 3d adaptive max pooling, with the arguments of `torch.nn.AdaptiveMaxPool3d`."""

    _rank = 3


class AdaptiveAvgPool1d(_layers.AdaptiveAvgPool, _Layer):
    """This layer does 1d adaptive average pooling, with the arguments of `torch.nn.AdaptiveAvgPool1d`."""

    _rank = 1


class AdaptiveAvgPool2d(_layers.AdaptiveAvgPool, _Layer):
    """This layer does 2d adaptive average pooling, with the arguments of `torch.nn.AdaptiveAvgPool2d`."""

    _rank = 2


class AdaptiveAvgPool3d(_layers.AdaptiveAvgPool, _Layer):
    """This layer does 3d adaptive average pooling, with the arguments of `torch.nn.AdaptiveAvgPool3d`."""

    _rank = 3


class MaxUnpool1d(_layers.MaxUnpool, _Layer):
    """This layer does 1d max unpooling, with the arguments of `torch.nn.MaxUnpool1d`."""

    _rank = 1


class MaxUnpool2d(_layers.MaxUnpool, _Layer):
    """This layer does 2d max unpooling, with the arguments of `torch.nn.MaxUnpool2d`."""

    _rank = 2


class MaxUnpool3d(_layers.MaxUnpool, _Layer):
    """This layer does 3d max unpooling, with the arguments of `torch.nn.MaxUnpool3d`."""

    _rank = 3


class DepthwiseConv1d(_layers.DepthwiseConv, _Layer):
    """This layer does 1d depthwise convolution, with the arguments of `torch.nn.Conv1d`."""

    _rank = 1


class DepthwiseConv2d(_layers.DepthwiseConv, _Layer):
    """This layer does 2d depthwise convolution, with the arguments of `torch.nn.Conv2d`."""

    _rank = 2


class DepthwiseConv3d(_layers.DepthwiseConv, _Layer):
    """This layer does 3d depthwise convolution, with the arguments of `torch.nn.Conv3d`."""

    _rank = 3
