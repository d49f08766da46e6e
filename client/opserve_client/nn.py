"""Layer objects over arrays, with PyTorch's arguments and defaults.

`ops=` is what they call: a `Client` (by default one for `OPSERVE_URL`), or the `opserve_kernels` module.
`data_format=` names their tensors' axes, as it does for the functions.
"""

from collections.abc import Callable, Iterator
from typing import Any, Self

import numpy as np
from numpy.typing import DTypeLike, NDArray

from opserve_core.arrays.plain_values import check_is_plain
from opserve_core.devices import Device
from opserve_core.operators import Operator

from . import _layers
from ._providers import Provider


class Layer:
    """The base of every layer here."""

    training = True
    device: Device = None  # where calls run; None leaves that to `ops`

    _provider: Provider
    _operator: Callable[[], Operator]
    forward: Callable[..., Any]
    extra_repr: Callable[[], str]

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self.forward(*args, **kwargs)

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

    def _run(self, arguments: dict[str, Any]) -> Any:
        operator = self._operator()
        arguments = _layers.checked_arguments(operator, arguments)
        input = arguments["input"]
        if hasattr(input, "__cuda_array_interface__"):  # in process, a call's tensors must all live in one place
            for name, parameter in self.named_parameters():
                check_is_plain(parameter, name)
                arguments[name] = np.asarray(parameter, like=input)
        return self._provider.function(operator)(**arguments, device=self.device)

    def _new_parameter(self, shape: tuple[int, ...], bound: float, device: Device, dtype: DTypeLike | None) -> Any:
        self.device = device
        return np.random.uniform(-bound, bound, shape).astype("float32" if dtype is None else dtype)


class MaxPool1d(_layers.MaxPool, Layer):
    """Takes the arguments of `torch.nn.MaxPool1d`, and `ops`."""

    _rank = 1


class MaxPool2d(_layers.MaxPool, Layer):
    """Takes the arguments of `torch.nn.MaxPool2d`, and `ops`."""

    _rank = 2


class MaxPool3d(_layers.MaxPool, Layer):
    """Takes the arguments of `torch.nn.MaxPool3d`, and `ops`."""

    _rank = 3


class MinPool1d(_layers.MinPool, Layer):
    """Takes the arguments of `torch.nn.MaxPool1d`, and `ops`."""

    _rank = 1


class MinPool2d(_layers.MinPool, Layer):
    """Takes the arguments of `torch.nn.MaxPool2d`, and `ops`."""

    _rank = 2


class MinPool3d(_layers.MinPool, Layer):
    """Takes the arguments of `torch.nn.MaxPool3d`, and `ops`."""

    _rank = 3


class AvgPool1d(_layers.AvgPool, Layer):
    """Takes the arguments of `torch.nn.AvgPool1d`, and `ops`."""

    _rank = 1


class AvgPool2d(_layers.AvgPool, Layer):
    """Takes the arguments of `torch.nn.AvgPool2d`, and `ops`."""

    _rank = 2


class AvgPool3d(_layers.AvgPool, Layer):
    """Takes the arguments of `torch.nn.AvgPool3d`, and `ops`."""

    _rank = 3


class AdaptiveMaxPool1d(_layers.AdaptiveMaxPool, Layer):
    """Takes the arguments of `torch.nn.AdaptiveMaxPool1d`, and `ops`."""

    _rank = 1


class AdaptiveMaxPool2d(_layers.AdaptiveMaxPool, Layer):
    """Takes the arguments of `torch.nn.AdaptiveMaxPool2d`, and `ops`."""

    _rank = 2


class AdaptiveMaxPool3d(_layers.AdaptiveMaxPool, Layer):
    """Takes the arguments of `torch.nn.AdaptiveMaxPool3d`, and `ops`."""

    _rank = 3


class AdaptiveAvgPool1d(_layers.AdaptiveAvgPool, Layer):
    """Takes the arguments of `torch.nn.AdaptiveAvgPool1d`, and `ops`."""

    _rank = 1


class AdaptiveAvgPool2d(_layers.AdaptiveAvgPool, Layer):
    """Takes the arguments of `torch.nn.AdaptiveAvgPool2d`, and `ops`."""

    _rank = 2


class AdaptiveAvgPool3d(_layers.AdaptiveAvgPool, Layer):
    """Takes the arguments of `torch.nn.AdaptiveAvgPool3d`, and `ops`."""

    _rank = 3


class MaxUnpool1d(_layers.MaxUnpool, Layer):
    """Takes the arguments of `torch.nn.MaxUnpool1d`, and `ops`."""

    _rank = 1


class MaxUnpool2d(_layers.MaxUnpool, Layer):
    """Takes the arguments of `torch.nn.MaxUnpool2d`, and `ops`."""

    _rank = 2


class MaxUnpool3d(_layers.MaxUnpool, Layer):
    """Takes the arguments of `torch.nn.MaxUnpool3d`, and `ops`."""

    _rank = 3


class DepthwiseConv1d(_layers.DepthwiseConv, Layer):
    """Takes the arguments of `torch.nn.Conv1d` with `groups=in_channels`, and `ops`."""

    _rank = 1


class DepthwiseConv2d(_layers.DepthwiseConv, Layer):
    """Takes the arguments of `torch.nn.Conv2d` with `groups=in_channels`, and `ops`."""

    _rank = 2


class DepthwiseConv3d(_layers.DepthwiseConv, Layer):
    """Takes the arguments of `torch.nn.Conv3d` with `groups=in_channels`, and `ops`."""

    _rank = 3
