"""This module defines depthwise convolution, and its gradients."""

from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass, replace
from typing import Annotated, Any, SupportsFloat, TypeAlias

from opserve_core.arguments import per_axis
from opserve_core.arrays.dtypes import FLOAT_DTYPES, INTEGER_DTYPES, Dtype, sum_dtype
from opserve_core.arrays.specs import TensorSpec
from opserve_core.errors import ArgumentError, shown
from opserve_core.geometry.data_formats import DataFormat
from opserve_core.geometry.padding_modes import MODE_NAMES, PaddingMode, padding_mode_named
from opserve_core.geometry.windows import Axis, output_sizes, taps_per_window, window_axes

from . import fields
from .call import Call, Work
from .checks import check_dtype, check_shape, checked_output_dtype
from .examples import counting
from .fields import NUMBER_OR_NAME, POSITIVE_PER_AXIS, About, Ints, Tensor, one_of
from .missing import checked_missing
from .problem import Family

Weight: TypeAlias = Annotated[Tensor, About("(C x multiplier, 1, kernel axes).")]
WeightsKernelSize: TypeAlias = Annotated[Ints | None, About("If given, it must be the weight's.", POSITIVE_PER_AXIS)]
PaddingModeName: TypeAlias = Annotated[str, About("What the padding holds.", [one_of(*MODE_NAMES)])]
ConvolvedNodata: TypeAlias = Annotated[
    SupportsFloat | str | None, About("A window that holds a cell with this value gives it.", NUMBER_OR_NAME)
]

CONVOLVED_DTYPES = (*FLOAT_DTYPES, *(dtype for dtype in INTEGER_DTYPES if dtype.itemsize <= 2))


def _padding_mode(name: object, axes: Sequence[Axis]) -> PaddingMode:
    mode = padding_mode_named(name).if_padded(axes)
    return PaddingMode.NONE if mode is PaddingMode.ZEROS else mode


def _window(
    call: "DepthwiseConv | DepthwiseConvBackward", rank: int, dtypes: Sequence[Dtype]
) -> tuple[DataFormat, tuple[Axis, ...], tuple[int, ...]]:
    """Return the tensors' format, the axes, and the forward output's shape."""
    input, weight = call.input, call.weight
    data_format = call.check_tensor(input, "input", rank, dtypes)
    check_dtype(weight, "weight", [input.dtype if input.dtype in FLOAT_DTYPES else sum_dtype(input.dtype)])
    channels = data_format.channels(input.shape)
    if len(weight.shape) != rank + 2 or weight.shape[1] != 1 or 0 in weight.shape or weight.shape[0] % channels:
        raise ArgumentError(
            f"weight has shape {shown(list(weight.shape))}; use (M, 1{', k' * rank}) with no empty axis, where M is a "
            f"multiple of the input's {channels} channels",
            "weight",
        )
    if "C" not in data_format.letters and weight.shape[0] > 1:
        advice = "give one filter, or give the input an axis of channels"
        raise ArgumentError(f"weight has {weight.shape[0]} filters, but the input has no channels; {advice}", "weight")
    kernel = weight.shape[2:]
    if call.kernel_size is not None and per_axis(call.kernel_size, "kernel_size", rank) != kernel:
        rule = f"differs from the weight's {list(kernel)}"
        raise ArgumentError(f"kernel_size {shown(call.kernel_size)} {rule}", "kernel_size")
    steps = per_axis(1 if call.stride is None else call.stride, "stride", rank)
    axes = window_axes(
        data_format.spatial_part(input.shape), kernel, steps, call.padding, call.dilation, needs_real_cells=False
    )
    return data_format, axes, data_format.resized(input.shape, output_sizes(axes), weight.shape[0])


@dataclass
class DepthwiseConvBackward(Call):
    """Return `(grad_input, grad_weight, grad_bias)`. `out` takes a tuple of three."""

    route = function_name = "depthwise_conv{}d_backward"
    summary = "The gradients of {}d depthwise convolution"
    family, results = Family.CONVOLUTION_GRADIENT, ("grad_input", "grad_weight", "grad_bias")

    grad_output: fields.GradOutput
    input: fields.Input
    weight: Weight
    stride: fields.Stride = 1
    padding: fields.Padding = 0
    dilation: fields.Dilation = 1
    _: KW_ONLY
    kernel_size: WeightsKernelSize = None
    padding_mode: PaddingModeName = "zeros"

    def rule(self, rank: int) -> Work:
        gradient, input, weight = self.grad_output, self.input, self.weight
        data_format, axes, shape = _window(self, rank, FLOAT_DTYPES)
        check_dtype(gradient, "grad_output", [input.dtype])
        check_shape(gradient, "grad_output", shape, "the forward output's")
        outputs = {
            "grad_input": self.result_like(input, input.shape, data_format),
            "grad_weight": TensorSpec(weight.shape, weight.dtype),
            "grad_bias": TensorSpec(weight.shape[:1], weight.dtype),
        }
        multiplier = weight.shape[0] // data_format.channels(input.shape)
        taps = (gradient.size + input.size * multiplier) * taps_per_window(axes) + weight.size
        return Work(data_format, outputs, taps, axes, _padding_mode(self.padding_mode, axes))

    @staticmethod
    def example(rank: int) -> dict[str, Any]:
        return {"grad_output": counting(rank, 2)} | DepthwiseConv.example(rank)


@dataclass
class DepthwiseConv(Call):
    """Correlate each channel with its own filters. `weight` is `(C * multiplier, 1, kernel...)`.

    An 8 or 16-bit integer input takes a float32 weight. Sums are rounded and saturated to `output_dtype`, which is by
    default the input's type.
    """

    route = function_name = "depthwise_conv{}d"
    summary = "{}d depthwise convolution"
    family, gradient = Family.CONVOLUTION, DepthwiseConvBackward

    input: fields.Input
    weight: Weight
    bias: Annotated[Tensor | None, About("One value per output channel.")] = None
    stride: fields.Stride = 1
    padding: fields.Padding = 0
    dilation: fields.Dilation = 1
    _: KW_ONLY
    kernel_size: WeightsKernelSize = None
    padding_mode: PaddingModeName = "zeros"
    nodata: ConvolvedNodata = None
    holes: fields.Holes = None
    output_dtype: fields.OutputDtype = None

    def rule(self, rank: int) -> Work:
        data_format, axes, shape = _window(self, rank, CONVOLVED_DTYPES)
        if self.bias is not None:
            check_dtype(self.bias, "bias", [self.weight.dtype])
            check_shape(self.bias, "bias", self.weight.shape[:1], "one value per output channel")
        output = self.result_like(self.input, shape, data_format)
        if (dtype := checked_output_dtype(self.output_dtype)) is not None:
            output = replace(output, dtype=dtype)
        if missing := checked_missing(self.nodata, None, self.input.dtype, self.holes, axes):
            missing = missing.for_result(missing.nodata, output.dtype)
        mode = _padding_mode(self.padding_mode, axes)
        return Work(data_format, {"output": output}, output.size * taps_per_window(axes), axes, mode, missing=missing)

    @staticmethod
    def example(rank: int) -> dict[str, Any]:
        return {"input": counting(rank, 4), "weight": counting(rank, 2), "stride": 2}
