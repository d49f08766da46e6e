"""Each operator's rules. A function here checks a call's arguments and describes the work, for any device."""

import functools
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from types import MappingProxyType
from typing import Any, Concatenate, Literal, NamedTuple, ParamSpec, TypeAlias, get_args

import numpy as np
from numpy.typing import DTypeLike

from . import geometry
from .errors import ArgumentError, shown
from .geometry import Axis, Ints, Padding
from .tensors import (
    ALL_DTYPES,
    FLOAT_DTYPES,
    INDEX_DTYPES,
    Layout,
    TensorSpec,
    dense_strides,
    is_channels_last,
    volume,
)

Kind: TypeAlias = Literal["pool", "unpool", "conv", "pool_backward", "unpool_backward", "conv_backward"]
Arguments = ParamSpec("Arguments")


@dataclass(frozen=True, eq=False)
class Problem:
    """One checked call, with no data and no device. Back ends see nothing else."""

    operator: str  # as its route spells it
    kind: Kind
    rank: int
    inputs: Mapping[str, TensorSpec]
    outputs: Mapping[str, TensorSpec]
    axes: tuple[Axis, ...]  # depth, height, width, with unit axes in front for lower ranks; all unit in unpooling
    work: int  # outputs x taps

    @property
    def output_bytes(self) -> int:
        return sum(spec.nbytes for spec in self.outputs.values())

    def volume(self, name: str) -> TensorSpec:
        """An input or output (not a bias) as `(N, C, D, H, W)`."""
        return volume(self.inputs.get(name) or self.outputs[name], self.rank)


class _Parts(NamedTuple):
    inputs: dict[str, TensorSpec]
    outputs: dict[str, TensorSpec]
    axes: tuple[Axis, ...]
    work: int


def _operator(
    kind: Kind, pattern: str
) -> Callable[[Callable[Concatenate[int, Arguments], _Parts]], Callable[Concatenate[int, Arguments], Problem]]:
    """Turn a rule into a `Problem` builder whose refusals name the operator."""

    def decorate(rule: Callable[Concatenate[int, Arguments], _Parts]) -> Callable[Concatenate[int, Arguments], Problem]:
        @functools.wraps(rule)
        def build(rank: int, /, *args: Arguments.args, **kwargs: Arguments.kwargs) -> Problem:
            name = pattern.format(rank)
            try:
                inputs, outputs, axes, work = rule(rank, *args, **kwargs)
            except ArgumentError as error:
                raise ArgumentError(f"{name}: {error}", error.field) from None
            axes = (Axis(),) * (3 - len(axes)) + axes
            return Problem(name, kind, rank, MappingProxyType(inputs), MappingProxyType(outputs), axes, work)

        return build

    return decorate


def _check_dtype(spec: TensorSpec, field: str, allowed: Sequence[np.dtype[Any]]) -> None:
    if not isinstance(spec, TensorSpec):
        raise ArgumentError(f"{field} must be a tensor, not {type(spec).__name__}", field)
    if spec.dtype not in allowed:
        raise ArgumentError(f"{field} has dtype {spec.dtype}; use {' or '.join(map(str, allowed))}", field)


def _check_planes(shape: tuple[int, ...], field: str, rank: int) -> None:
    if len(shape) not in (rank + 1, rank + 2):
        spatial = ", ".join(name[0].upper() for name in geometry.AXIS_NAMES[rank])
        raise ArgumentError(f"{field} has shape {shown(list(shape))}; use (N, C, {spatial}) or (C, {spatial})", field)
    if 0 in shape[-rank - 1 :]:
        raise ArgumentError(f"{field} has shape {list(shape)}; only the batch axis may be empty", field)


def _check_tensor(spec: TensorSpec, field: str, rank: int, allowed: Sequence[np.dtype[Any]]) -> None:
    _check_dtype(spec, field, allowed)
    _check_planes(spec.shape, field, rank)


def _check_shape(spec: TensorSpec, field: str, shape: tuple[int, ...], reason: str) -> None:
    if spec.shape != shape:
        raise ArgumentError(f"{field} has shape {shown(list(spec.shape))}; it must be {list(shape)}, {reason}", field)


def _flag(value: object, field: str) -> bool:
    if not isinstance(value, int | np.bool_ | None) or value not in (None, 0, 1):
        raise ArgumentError(f"{field} is true or false, not {shown(value)}", field)
    return bool(value)


def _result(shape: tuple[int, ...], like: TensorSpec, rank: int, layout: Layout | None) -> TensorSpec:
    """An output with the dtype of `like`, and its layout unless one is named."""
    if layout is not None and layout not in get_args(Layout):
        rule = 'use "row_major" or "channels_last"'
        raise ArgumentError(f"output_layout {shown(layout)} is unknown; {rule}", "output_layout")
    last = is_channels_last(like, rank) if layout is None else layout == "channels_last"
    return TensorSpec(shape, like.dtype, dense_strides(shape, -rank - 1 if last else -1))


def _pool_axes(
    sizes: tuple[int, ...], kernel_size: object, stride: object, padding: object, dilation: object, ceil_mode: object
) -> tuple[Axis, ...]:
    kernel = geometry.per_axis(kernel_size, "kernel_size", len(sizes))
    steps = geometry.stride_or_kernel(stride, kernel)
    ceil_mode = _flag(ceil_mode, "ceil_mode")
    return geometry.window_axes(sizes, kernel, steps, padding, dilation, pooling=True, ceil_mode=ceil_mode)


def _index_dtype(name: DTypeLike, plane: int) -> np.dtype[Any]:
    dtype = next((known for known in INDEX_DTYPES if name in (known.name, known.type, known)), None)
    if dtype is None:
        raise ArgumentError(f"indices_dtype {shown(name)} is unknown; use int64 or int32", "indices_dtype")
    if plane - 1 > np.iinfo(dtype).max:
        raise ArgumentError(f"indices_dtype {dtype} cannot count a plane of {plane} cells", "indices_dtype")
    return dtype


def _outs(axes: Sequence[Axis]) -> tuple[int, ...]:
    return tuple(axis.out for axis in axes)


def taps(axes: Sequence[Axis]) -> int:
    return math.prod(axis.kernel for axis in axes)


@_operator("pool", "maxpool{}d")
def max_pool(
    rank: int,
    input: TensorSpec,
    kernel_size: Ints,
    stride: Ints | None = None,
    padding: Padding = 0,
    dilation: Ints = 1,
    ceil_mode: bool = False,
    return_indices: bool = False,
    *,
    indices_dtype: DTypeLike = "int64",
    output_layout: Layout | None = None,
) -> _Parts:
    _check_tensor(input, "input", rank, ALL_DTYPES)
    axes = _pool_axes(input.shape[-rank:], kernel_size, stride, padding, dilation, ceil_mode)
    output = _result(input.shape[:-rank] + _outs(axes), input, rank, output_layout)
    outputs = {"output": output}
    if _flag(return_indices, "return_indices"):
        dtype = _index_dtype(indices_dtype, math.prod(input.shape[-rank:]))
        outputs["indices"] = TensorSpec(output.shape, dtype, output.strides)
    return _Parts({"input": input}, outputs, axes, output.size * taps(axes))


@_operator("pool_backward", "maxpool{}d_backward")
def max_pool_backward(
    rank: int,
    grad_output: TensorSpec,
    indices: TensorSpec,
    input_shape: Sequence[int],
    kernel_size: Ints,
    stride: Ints | None = None,
    padding: Padding = 0,
    dilation: Ints = 1,
    ceil_mode: bool = False,
    *,
    output_layout: Layout | None = None,
) -> _Parts:
    _check_tensor(grad_output, "grad_output", rank, FLOAT_DTYPES)
    _check_dtype(indices, "indices", INDEX_DTYPES)
    shape = geometry.lengths(input_shape, "input_shape", [len(grad_output.shape)])
    _check_planes(shape, "input_shape", rank)
    axes = _pool_axes(shape[-rank:], kernel_size, stride, padding, dilation, ceil_mode)
    _check_shape(grad_output, "grad_output", shape[:-rank] + _outs(axes), "the forward output's")
    _check_shape(indices, "indices", grad_output.shape, "like grad_output")
    result = _result(shape, grad_output, rank, output_layout)
    inputs = {"grad_output": grad_output, "indices": indices}
    return _Parts(inputs, {"grad_input": result}, axes, grad_output.size + result.size)


@_operator("unpool", "maxunpool{}d")
def max_unpool(
    rank: int,
    input: TensorSpec,
    indices: TensorSpec,
    kernel_size: Ints | None = None,
    stride: Ints | None = None,
    padding: Ints = 0,
    output_size: Sequence[int] | None = None,
    *,
    output_layout: Layout | None = None,
) -> _Parts:
    _check_tensor(input, "input", rank, ALL_DTYPES)
    _check_dtype(indices, "indices", INDEX_DTYPES)
    _check_shape(indices, "indices", input.shape, "like input")
    sizes = geometry.unpooled_sizes(input.shape, rank, kernel_size, stride, padding, output_size)
    if 0 in sizes and input.size:
        field = "padding" if output_size is None else "output_size"
        raise ArgumentError(f"{field} gives an empty output plane {list(sizes)}, where no indices can point", field)
    output = _result(input.shape[:-rank] + sizes, input, rank, output_layout)
    return _Parts({"input": input, "indices": indices}, {"output": output}, (), input.size + output.size)


@_operator("unpool_backward", "maxunpool{}d_backward")
def max_unpool_backward(
    rank: int, grad_output: TensorSpec, indices: TensorSpec, *, output_layout: Layout | None = None
) -> _Parts:
    _check_tensor(grad_output, "grad_output", rank, ALL_DTYPES)
    _check_tensor(indices, "indices", rank, INDEX_DTYPES)
    shape = grad_output.shape[:-rank] + indices.shape[-rank:]
    _check_shape(indices, "indices", shape, "with the batch and channels of grad_output")
    result = _result(shape, grad_output, rank, output_layout)
    return _Parts({"grad_output": grad_output, "indices": indices}, {"grad_input": result}, (), result.size)


def _conv_window(
    rank: int,
    input: TensorSpec,
    weight: TensorSpec,
    stride: object,
    padding: object,
    dilation: object,
    kernel_size: object,
) -> tuple[tuple[Axis, ...], tuple[int, ...]]:
    """The axes, and the forward output's shape."""
    _check_tensor(input, "input", rank, FLOAT_DTYPES)
    _check_dtype(weight, "weight", [input.dtype])
    channels = input.shape[-rank - 1]
    if len(weight.shape) != rank + 2 or weight.shape[1] != 1 or 0 in weight.shape or weight.shape[0] % channels:
        raise ArgumentError(
            f"weight has shape {shown(list(weight.shape))}; use (M, 1{', k' * rank}) with no empty axis, where M is a "
            f"multiple of the input's {channels} channels",
            "weight",
        )
    kernel = weight.shape[2:]
    if kernel_size is not None and geometry.per_axis(kernel_size, "kernel_size", rank) != kernel:
        raise ArgumentError(f"kernel_size {shown(kernel_size)} differs from the weight's {list(kernel)}", "kernel_size")
    steps = geometry.per_axis(1 if stride is None else stride, "stride", rank)
    axes = geometry.window_axes(input.shape[-rank:], kernel, steps, padding, dilation, pooling=False)
    return axes, (*input.shape[: -rank - 1], weight.shape[0], *_outs(axes))


@_operator("conv", "depthwise_conv{}d")
def depthwise_conv(
    rank: int,
    input: TensorSpec,
    weight: TensorSpec,
    bias: TensorSpec | None = None,
    stride: Ints = 1,
    padding: Padding = 0,
    dilation: Ints = 1,
    *,
    kernel_size: Ints | None = None,
    output_layout: Layout | None = None,
) -> _Parts:
    axes, shape = _conv_window(rank, input, weight, stride, padding, dilation, kernel_size)
    inputs = {"input": input, "weight": weight}
    if bias is not None:
        _check_dtype(bias, "bias", [input.dtype])
        _check_shape(bias, "bias", weight.shape[:1], "one value per output channel")
        inputs["bias"] = bias
    output = _result(shape, input, rank, output_layout)
    return _Parts(inputs, {"output": output}, axes, output.size * taps(axes))


@_operator("conv_backward", "depthwise_conv{}d_backward")
def depthwise_conv_backward(
    rank: int,
    grad_output: TensorSpec,
    input: TensorSpec,
    weight: TensorSpec,
    stride: Ints = 1,
    padding: Padding = 0,
    dilation: Ints = 1,
    *,
    kernel_size: Ints | None = None,
    output_layout: Layout | None = None,
) -> _Parts:
    axes, shape = _conv_window(rank, input, weight, stride, padding, dilation, kernel_size)
    _check_dtype(grad_output, "grad_output", [input.dtype])
    _check_shape(grad_output, "grad_output", shape, "the forward output's")
    outputs = {
        "grad_input": _result(input.shape, input, rank, output_layout),
        "grad_weight": TensorSpec(weight.shape, weight.dtype),
        "grad_bias": TensorSpec(weight.shape[:1], weight.dtype),
    }
    multiplier = weight.shape[0] // input.shape[-rank - 1]
    work = (grad_output.size + input.size * multiplier) * taps(axes) + weight.size
    return _Parts({"grad_output": grad_output, "input": input, "weight": weight}, outputs, axes, work)
