"""The layers of `nn` and of `torch` share these classes, which hold their arguments and make their calls."""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, ClassVar

import numpy as np

from opserve_core.errors import ArgumentError
from opserve_core.geometry.data_formats import data_format_of
from opserve_core.geometry.padding_modes import MODE_NAMES
from opserve_core.operators import Call, Operator, averages, depthwise_conv, extremes, max_unpool
from opserve_core.operators.fields import Ints, OutputSize, Padding

from ._older_models import upgraded_state
from ._providers import Provider
from .errors import invalid


def checked_arguments(operator: Operator, arguments: Mapping[str, Any]) -> dict[str, Any]:
    """Check the input against a convolution layer's `in_channels`, and return the other arguments.

    The operator itself accepts any number of channels that divides its number of filters.
    """
    others = dict(arguments)
    if in_channels := others.pop("in_channels", None):
        shape = getattr(arguments["input"], "shape", ())
        try:
            data_format = data_format_of(shape, "input", operator.rank, arguments.get("data_format"))
        except ArgumentError:
            return others  # The operator itself refuses a bad shape or format.
        if data_format.channels(shape) != in_channels:
            rule = f"a shape with the layer's {in_channels} channels"
            raise invalid(f"DepthwiseConv{operator.rank}d: input {list(shape)} must be {rule}", "input")
    return others


class OperatorLayer:
    """A subclass is one operator's layer at any rank. `nn` and `torch` each supply the methods declared below."""

    _definition: ClassVar[type[Call]]
    _rank: ClassVar[int]
    _window_attributes: ClassVar[tuple[str, ...]]  # the operator takes these under the same names
    _run: Callable[[dict[str, Any]], Any]  # takes the operator's arguments, and a convolution's `in_channels`
    _new_parameter: Callable[[tuple[int, ...], float, Any, Any], Any]
    _new_provider: Callable[[Any], Provider]
    _default_count_include_pad: Callable[[object], bool | None]

    data_format: str | None = None

    def __init__(self, ops: Any, data_format: str | None) -> None:
        super().__init__()
        self._ops, self.data_format = self._new_provider(ops), data_format

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(upgraded_state(state))  # type: ignore[misc]

    @classmethod
    def _operator(cls) -> Operator:
        return Operator(cls._definition, cls._rank)

    def extra_repr(self) -> str:
        return ", ".join(f"{name}={value!r}" for name, value in self._window().items())

    def _window(self) -> dict[str, Any]:
        window = {name: getattr(self, name) for name in self._window_attributes}
        return window if self.data_format is None else window | {"data_format": self.data_format}

    def _call(self, **arguments: Any) -> Any:
        return self._run(self._window() | arguments)


class MaxPool(OperatorLayer):
    _definition = extremes.MaxPool
    _window_attributes = ("kernel_size", "stride", "padding", "dilation", "ceil_mode")

    def __init__(
        self,
        kernel_size: Ints,
        stride: Ints | None = None,
        padding: Padding = 0,
        dilation: Ints = 1,
        return_indices: bool = False,
        ceil_mode: bool = False,
        *,
        ops: Any = None,
        data_format: str | None = None,
    ) -> None:
        super().__init__(ops, data_format)
        self.kernel_size, self.stride = kernel_size, kernel_size if stride is None else stride
        self.padding, self.dilation = padding, dilation
        self.return_indices, self.ceil_mode = return_indices, ceil_mode

    def forward(self, input: Any) -> Any:
        """Return the pooled tensor, or with `return_indices` a pair of it and the indices."""
        return self._call(input=input, return_indices=self.return_indices)


class MinPool(MaxPool):
    _definition = extremes.MinPool


class AdaptiveMaxPool(OperatorLayer):
    _definition = extremes.AdaptiveMaxPool
    _window_attributes = ("output_size",)

    def __init__(
        self, output_size: OutputSize, return_indices: bool = False, *, ops: Any = None, data_format: str | None = None
    ) -> None:
        super().__init__(ops, data_format)
        self.output_size, self.return_indices = output_size, return_indices

    def forward(self, input: Any) -> Any:
        """Return the pooled tensor, or with `return_indices` a pair of it and the indices."""
        return self._call(input=input, return_indices=self.return_indices)


class AvgPool(OperatorLayer):
    _definition = averages.AvgPool
    _window_attributes = ("kernel_size", "stride", "padding", "ceil_mode", "count_include_pad", "divisor_override")

    divisor_override: int | None = None  # PyTorch's 1d layer has none

    def __init__(
        self,
        kernel_size: Ints,
        stride: Ints | None = None,
        padding: Padding = 0,
        ceil_mode: bool = False,
        count_include_pad: bool | None = None,
        divisor_override: int | None = None,
        *,
        ops: Any = None,
        data_format: str | None = None,
    ) -> None:
        super().__init__(ops, data_format)
        self.kernel_size, self.stride = kernel_size, kernel_size if stride is None else stride
        self.padding, self.ceil_mode = padding, ceil_mode
        if count_include_pad is None:
            count_include_pad = self._default_count_include_pad(padding)
        self.count_include_pad, self.divisor_override = count_include_pad, divisor_override

    def forward(self, input: Any) -> Any:
        return self._call(input=input)


class AdaptiveAvgPool(OperatorLayer):
    _definition = averages.AdaptiveAvgPool
    _window_attributes = ("output_size",)

    def __init__(self, output_size: OutputSize, *, ops: Any = None, data_format: str | None = None) -> None:
        super().__init__(ops, data_format)
        self.output_size = output_size

    def forward(self, input: Any) -> Any:
        return self._call(input=input)


class MaxUnpool(OperatorLayer):
    _definition = max_unpool.MaxUnpool
    _window_attributes = ("kernel_size", "stride", "padding")

    def __init__(
        self,
        kernel_size: Ints,
        stride: Ints | None = None,
        padding: Ints = 0,
        *,
        ops: Any = None,
        data_format: str | None = None,
    ) -> None:
        super().__init__(ops, data_format)
        self.kernel_size, self.stride = kernel_size, kernel_size if stride is None else stride
        self.padding = padding

    def forward(self, input: Any, indices: Any, output_size: Sequence[int] | None = None) -> Any:
        return self._call(input=input, indices=indices, output_size=output_size)


def _is_count(value: object) -> bool:
    return isinstance(value, int | np.integer) and not isinstance(value, bool) and int(value) > 0


class DepthwiseConv(OperatorLayer):
    """This takes the arguments of PyTorch's convolution layers, where `groups` is always `in_channels`."""

    _definition = depthwise_conv.DepthwiseConv
    _window_attributes = ("kernel_size", "stride", "padding", "dilation")

    padding_mode = "zeros"  # for a layer that was pickled without one

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: Ints,
        stride: Ints = 1,
        padding: Padding = 0,
        dilation: Ints = 1,
        groups: int | None = None,
        bias: bool = True,
        padding_mode: str = "zeros",
        device: Any = None,
        dtype: Any = None,
        *,
        ops: Any = None,
        data_format: str | None = None,
    ) -> None:
        super().__init__(ops, data_format)
        kernel = tuple(np.array(kernel_size, object, ndmin=1))
        self._require(_is_count(in_channels), "in_channels", in_channels, "a positive integer")
        whole = _is_count(out_channels) and out_channels % in_channels == 0
        self._require(whole, "out_channels", out_channels, f"a multiple of in_channels {in_channels}")
        fits = len(kernel) in (1, self._rank) and all(map(_is_count, kernel))
        self._require(fits, "kernel_size", kernel_size, "a positive integer, or one for each axis")
        self._require(groups in (None, in_channels), "groups", groups, f"in_channels {in_channels}, or left out")
        self._require(padding_mode in MODE_NAMES, "padding_mode", padding_mode, " or ".join(MODE_NAMES))

        self.in_channels, self.out_channels, self.groups = in_channels, out_channels, in_channels
        self.kernel_size = tuple(map(int, kernel)) * (self._rank // len(kernel))
        self.stride, self.padding, self.dilation, self.padding_mode = stride, padding, dilation, padding_mode
        bound = 1 / math.sqrt(math.prod(self.kernel_size))  # what PyTorch's Kaiming rule comes to for one input channel
        self.weight = self._new_parameter((out_channels, 1, *self.kernel_size), bound, device, dtype)
        self.bias = self._new_parameter((out_channels,), bound, device, dtype) if bias else None

    def _require(self, holds: bool, field: str, value: object, rule: str) -> None:
        if not holds:
            raise invalid(f"{type(self).__name__}: {field} {value!r} must be {rule}", field)

    def extra_repr(self) -> str:
        unbiased = ", bias=False" if self.bias is None else ""
        mode = "" if self.padding_mode == "zeros" else f", padding_mode={self.padding_mode!r}"
        return f"{self.in_channels}, {self.out_channels}, {super().extra_repr()}{unbiased}{mode}"

    def forward(self, input: Any) -> Any:
        # The weight says how large the kernel is, since a caller may have replaced it.
        tensors = {"input": input, "weight": self.weight, "bias": self.bias}
        return self._call(**tensors, kernel_size=None, padding_mode=self.padding_mode, in_channels=self.in_channels)
