"""These layers work on arrays, take the arguments of PyTorch's layers, and record no gradients.

A layer's `ops=` is what it calls: a client (by default one for `OPSERVE_URL`), a pipeline, or the `opserve_kernels`
module. Its `data_format=` names its tensors' axes, as for the functions.
"""

from collections.abc import Callable, Iterator
from typing import Any, Self

import numpy as np
from numpy.typing import DTypeLike, NDArray

from opserve_core.arrays.dtypes import FLOAT_DTYPES
from opserve_core.arrays.plain_values import check_is_plain
from opserve_core.devices import Device
from opserve_core.operators import Operator

from . import _layers
from ._providers import Provider
from .errors import invalid


class Layer:
    """This is the base class of every layer in this module."""

    training = True
    device: Device = None  # where calls run; None leaves that to `ops`

    _ops: Provider
    _operator: Callable[[], Operator]
    forward: Callable[..., Any]
    extra_repr: Callable[[], str]

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self.forward(*args, **kwargs)

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)

    def __repr__(self) -> str:
        device = "" if self.device is None else f", device={self.device!r}"
        return f"{type(self).__name__}({self.extra_repr()}{device})"

    def named_parameters(self) -> Iterator[tuple[str, NDArray[Any]]]:
        for name in ("weight", "bias"):
            if (parameter := getattr(self, name, None)) is not None:
                yield name, parameter

    def parameters(self) -> Iterator[NDArray[Any]]:
        return (parameter for _, parameter in self.named_parameters())

    def train(self, mode: bool = True) -> Self:
        """Set `training`. None of these layers computes differently for it."""
        self.training = mode
        return self

    def eval(self) -> Self:
        return self.train(False)

    def to(self, device: Device) -> Self:
        """Run later calls on `device`. Parameters stay NumPy arrays."""
        self.device = device
        return self

    def _new_provider(self, ops: Any) -> Provider:
        if not (ops is None or hasattr(ops, self._operator().function_name)):
            rule = "a client, a pipeline or the opserve_kernels module"
            raise invalid(f"{type(self).__name__}: ops is {rule}, not {type(ops).__name__}", "ops")
        return Provider(ops)

    def _default_count_include_pad(self, padding: object) -> bool | None:
        """Return None, which leaves the choice to the function."""
        return None

    def _run(self, arguments: dict[str, Any]) -> Any:
        operator = self._operator()
        arguments = _layers.checked_arguments(operator, arguments)
        input = arguments["input"]
        if hasattr(input, "__cuda_array_interface__"):  # in process, a call's tensors must all live in one place
            for name, parameter in self.named_parameters():
                check_is_plain(parameter, name)
                arguments[name] = np.asarray(parameter, like=input)
        return self._ops.function(operator)(**arguments, device=self.device)

    def _new_parameter(self, shape: tuple[int, ...], bound: float, device: Device, dtype: DTypeLike | None) -> Any:
        self.device = device
        dtype = np.dtype("float32" if dtype is None else dtype)
        if dtype not in FLOAT_DTYPES:  # integer weights would all be drawn as 0
            raise invalid(f"{type(self).__name__}: dtype {dtype} must be a float type", "dtype")
        return np.random.uniform(-bound, bound, shape).astype(dtype)


class MaxPool1d(_layers.MaxPool, Layer):
    """This layer does 1d max pooling, with the arguments of `torch.nn.MaxPool1d`."""

    _rank = 1


class MaxPool2d(_layers.MaxPool, Layer):
    """This layer does 2d max pooling, with the arguments of `torch.nn.MaxPool2d`."""

    _rank = 2


class MaxPool3d(_layers.MaxPool, Layer):
    """This layer does 3d max pooling, with the arguments of `torch.nn.MaxPool3d`."""

    _rank = 3


class MinPool1d(_layers.MinPool, Layer):
    """This layer does 1d min pooling, with the arguments of `torch.nn.MaxPool1d`."""

    _rank = 1


class MinPool2d(_layers.MinPool, Layer):
    """This layer does 2d min pooling, with the arguments of `torch.nn.MaxPool2d`."""

    _rank = 2


class MinPool3d(_layers.MinPool, Layer):
    """This layer does 3d min pooling, with the arguments of `torch.nn.MaxPool3d`."""

    _rank = 3


class AvgPool1d(_layers.AvgPool, Layer):
    """This layer does 1d average pooling, with the arguments of `torch.nn.AvgPool1d`."""

    _rank = 1


class AvgPool2d(_layers.AvgPool, Layer):
    """This layer does 2d average pooling, with the arguments of `torch.nn.AvgPool2d`."""

    _rank = 2


class AvgPool3d(_layers.AvgPool, Layer):
    """This layer does 3d average pooling, with the arguments of `torch.nn.AvgPool3d`."""

    _rank = 3


class AdaptiveMaxPool1d(_layers.AdaptiveMaxPool, Layer):
    """This layer does 1d adaptive max pooling, with the arguments of `torch.nn.AdaptiveMaxPool1d`."""

    _rank = 1


class AdaptiveMaxPool2d(_layers.AdaptiveMaxPool, Layer):
    """This layer does 2d adaptive max pooling, with the arguments of `torch.nn.AdaptiveMaxPool2d`."""

    _rank = 2


class AdaptiveMaxPool3d(_layers.AdaptiveMaxPool, Layer):
    """This layer does 3d adaptive max pooling, with the arguments of `torch.nn.AdaptiveMaxPool3d`."""

    _rank = 3


class AdaptiveAvgPool1d(_layers.AdaptiveAvgPool, Layer):
    """This layer does 1d adaptive average pooling, with the arguments of `torch.nn.AdaptiveAvgPool1d`."""

    _rank = 1


class AdaptiveAvgPool2d(_layers.AdaptiveAvgPool, Layer):
    """This layer does 2d adaptive average pooling, with the arguments of `torch.nn.AdaptiveAvgPool2d`."""

    _rank = 2


class AdaptiveAvgPool3d(_layers.AdaptiveAvgPool, Layer):
    """This layer does 3d adaptive average pooling, with the arguments of `torch.nn.AdaptiveAvgPool3d`."""

    _rank = 3


class MaxUnpool1d(_layers.MaxUnpool, Layer):
    """This layer does 1d max unpooling, with the arguments of `torch.nn.MaxUnpool1d`."""

    _rank = 1


class MaxUnpool2d(_layers.MaxUnpool, Layer):
    """This layer does 2d max unpooling, with the arguments of `torch.nn.MaxUnpool2d`."""

    _rank = 2


class MaxUnpool3d(_layers.MaxUnpool, Layer):
    """This layer does 3d max unpooling, with the arguments of `torch.nn.MaxUnpool3d`."""

    _rank = 3


class DepthwiseConv1d(_layers.DepthwiseConv, Layer):
    """This layer does 1d depthwise convolution, with the arguments of `torch.nn.Conv1d`."""

    _rank = 1


class DepthwiseConv2d(_layers.DepthwiseConv, Layer):
    """This layer does 2d depthwise convolution, with the arguments of `torch.nn.Conv2d`."""

    _rank = 2


class DepthwiseConv3d(_layers.DepthwiseConv, Layer):
    """This layer does 3d depthwise convolution, with the arguments of `torch.nn.Conv3d`."""

    _rank = 3
