"""Depthwise convolution, and its gradients."""

from dataclasses import KW_ONLY, dataclass
from typing import Annotated, Any, TypeAlias

from ..arguments import per_axis
from ..dtypes import FLOAT_DTYPES
from ..errors import ArgumentError, shown
from ..tensors import TensorSpec
from ..windows import Axis, output_sizes, taps_per_window, window_axes
from . import fields
from .call import Call, Work
from .checks import check_dtype, check_shape, check_tensor
from .examples import counting
from .fields import POSITIVE_PER_AXIS, About, Ints, Tensor

Weight: TypeAlias = Annotated[Tensor, About("(C x multiplier, 1, kernel axes).")]
WeightsKernelSize: TypeAlias = Annotated[Ints | None, About("If given, it must be the weight's.", POSITIVE_PER_AXIS)]


def _window(call: "DepthwiseConv | DepthwiseConvBackward", rank: int) -> tuple[tuple[Axis, ...], tuple[int, ...]]:
    """The axes, and the forward output's shape."""
    input, weight = call.input, call.weight
    check_tensor(input, "input", rank, FLOAT_DTYPES)
    check_dtype(weight, "weight", [input.dtype])
    channels = input.shape[-rank - 1]
    if len(weight.shape) != rank + 2 or weight.shape[1] != 1 or 0 in weight.shape or weight.shape[0] % channels:
        raise ArgumentError(
            f"weight has shape {shown(list(weight.shape))}; use (M, 1{', k' * rank}) with no empty axis, where M is a "
            f"multiple of the input's {channels} channels",
            "weight",
        )
    kernel = weight.shape[2:]
    if call.kernel_size is not None and per_axis(call.kernel_size, "kernel_size", rank) != kernel:
        rule = f"differs from the weight's {list(kernel)}"
        raise ArgumentError(f"kernel_size {shown(call.kernel_size)} {rule}", "kernel_size")
    steps = per_axis(1 if call.stride is None else call.stride, "stride", rank)
    axes = window_axes(input.shape[-rank:], kernel, steps, call.padding, call.dilation, pooling=False)
    return axes, (*input.shape[: -rank - 1], weight.shape[0], *output_sizes(axes))


@dataclass
class DepthwiseConvBackward(Call):
    """`(grad_input, grad_weight, grad_bias)`. `out` takes a tuple of three."""

    route = function_name = "depthwise_conv{}d_backward"
    summary = "The gradients of {}d depthwise convolution"
    results, is_exact = ("grad_input", "grad_weight", "grad_bias"), False

    grad_output: fields.GradOutput
    input: fields.Input
    weight: Weight
    stride: fields.Stride = 1
    padding: fields.Padding = 0
    dilation: fields.Dilation = 1
    _: KW_ONLY
    kernel_size: WeightsKernelSize = None

    def rule(self, rank: int) -> Work:
        gradient, input, weight = self.grad_output, self.input, self.weight
        axes, shape = _window(self, rank)
        check_dtype(gradient, "grad_output", [input.dtype])
        check_shape(gradient, "grad_output", shape, "the forward output's")
        outputs = {
            "grad_input": self.result_like(input, input.shape, rank),
            "grad_weight": TensorSpec(weight.shape, weight.dtype),
            "grad_bias": TensorSpec(weight.shape[:1], weight.dtype),
        }
        multiplier = weight.shape[0] // input.shape[-rank - 1]
        return Work(outputs, (gradient.size + input.size * multiplier) * taps_per_window(axes) + weight.size, axes)

    @staticmethod
    def example(rank: int) -> dict[str, Any]:
        return {"grad_output": counting(rank, 2)} | DepthwiseConv.example(rank)


@dataclass
class DepthwiseConv(Call):
    """Each channel correlated with its own filters. `weight` is `(C * multiplier, 1, kernel...)`."""

    route = function_name = "depthwise_conv{}d"
    summary = "{}d depthwise convolution"
    is_exact, gradient = False, DepthwiseConvBackward

    input: fields.Input
    weight: Weight
    bias: Annotated[Tensor | None, About("One value per output channel.")] = None
    stride: fields.Stride = 1
    padding: fields.Padding = 0
    dilation: fields.Dilation = 1
    _: KW_ONLY
    kernel_size: WeightsKernelSize = None

    def rule(self, rank: int) -> Work:
        axes, shape = _window(self, rank)
        if self.bias is not None:
            check_dtype(self.bias, "bias", [self.input.dtype])
            check_shape(self.bias, "bias", self.weight.shape[:1], "one value per output channel")
        output = self.result_like(self.input, shape, rank)
        return Work({"output": output}, output.size * taps_per_window(axes), axes)

    @staticmethod
    def example(rank: int) -> dict[str, Any]:
        return {"input": counting(rank, 4), "weight": counting(rank, 2), "stride": 2}
