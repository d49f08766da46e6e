"""Each operator's signature, once for every rank and for every way to call it.

An operator only describes its call. What becomes of that (sent, awaited, asked for its shapes, added to a pipeline) is
up to the `submit` that it was given, and the type parameters say what comes back.
"""

from collections.abc import Callable, Sequence
from typing import Any, Generic, Literal, NamedTuple, SupportsIndex, TypeAlias, TypeVar, overload

from numpy.typing import DTypeLike

from ._arguments import dtype_name

Ints: TypeAlias = SupportsIndex | Sequence[SupportsIndex]
Padding: TypeAlias = Ints | str | Sequence[Sequence[SupportsIndex]]
Device: TypeAlias = int | str | None
Layout: TypeAlias = Literal["row_major", "channels_last"]

In = TypeVar("In")  # a tensor argument
One = TypeVar("One")  # the result of a call with one output
Two = TypeVar("Two")
Three = TypeVar("Three")


class Call(NamedTuple):
    operator: str  # as its route spells it
    tensors: dict[str, Any]
    fields: dict[str, Any]  # None stands for the service's default
    outputs: tuple[str, ...]


class _Operator:
    def __init__(self, submit: Callable[[Call], Any], route: str) -> None:
        self._submit, self._route = submit, route

    def __repr__(self) -> str:
        return f"<operator /{self._route}>"

    def _call(self, tensors: dict[str, Any], *outputs: str, **fields: Any) -> Any:
        return self._submit(Call(self._route, tensors, fields, outputs))


class MaxPool(_Operator, Generic[In, One, Two]):
    @overload
    def __call__(
        self,
        input: In,
        kernel_size: Ints,
        stride: Ints | None = ...,
        padding: Padding = ...,
        dilation: Ints = ...,
        ceil_mode: bool = ...,
        return_indices: Literal[False] = ...,
        *,
        indices_dtype: DTypeLike | None = ...,
        output_layout: Layout | None = ...,
        device: Device = ...,
    ) -> One: ...

    @overload
    def __call__(
        self,
        input: In,
        kernel_size: Ints,
        stride: Ints | None = ...,
        padding: Padding = ...,
        dilation: Ints = ...,
        ceil_mode: bool = ...,
        *,
        return_indices: Literal[True],
        indices_dtype: DTypeLike | None = ...,
        output_layout: Layout | None = ...,
        device: Device = ...,
    ) -> Two: ...

    @overload
    def __call__(
        self,
        input: In,
        kernel_size: Ints,
        stride: Ints | None = ...,
        padding: Padding = ...,
        dilation: Ints = ...,
        ceil_mode: bool = ...,
        return_indices: bool = ...,
        *,
        indices_dtype: DTypeLike | None = ...,
        output_layout: Layout | None = ...,
        device: Device = ...,
    ) -> One | Two: ...

    def __call__(
        self,
        input: In,
        kernel_size: Ints,
        stride: Ints | None = None,
        padding: Padding = 0,
        dilation: Ints = 1,
        ceil_mode: bool = False,
        return_indices: bool = False,
        *,
        indices_dtype: DTypeLike | None = None,
        output_layout: Layout | None = None,
        device: Device = None,
    ) -> Any:
        """The maximum of each window, and with `return_indices` its flat position in its `(n, c)` plane."""
        return self._call(
            {"input": input},
            *(("output", "indices") if return_indices else ("output",)),
            kernel_size=kernel_size,
            stride=stride,
            padding=padding,
            dilation=dilation,
            ceil_mode=ceil_mode,
            return_indices=return_indices,
            indices_dtype=None if indices_dtype is None else dtype_name(indices_dtype),
            output_layout=output_layout,
            device=device,
        )


class MaxPoolBackward(_Operator, Generic[In, One]):
    def __call__(
        self,
        grad_output: In,
        indices: In,
        input_shape: Sequence[SupportsIndex],
        kernel_size: Ints,
        stride: Ints | None = None,
        padding: Padding = 0,
        dilation: Ints = 1,
        ceil_mode: bool = False,
        *,
        output_layout: Layout | None = None,
        device: Device = None,
    ) -> One:
        """The gradient of pooling's input: each output gradient, added at its index."""
        result: One = self._call(
            {"grad_output": grad_output, "indices": indices},
            "grad_input",
            input_shape=input_shape,
            kernel_size=kernel_size,
            stride=stride,
            padding=padding,
            dilation=dilation,
            ceil_mode=ceil_mode,
            output_layout=output_layout,
            device=device,
        )
        return result


class MaxUnpool(_Operator, Generic[In, One]):
    def __call__(
        self,
        input: In,
        indices: In,
        kernel_size: Ints | None = None,
        stride: Ints | None = None,
        padding: Ints = 0,
        output_size: Sequence[SupportsIndex] | None = None,
        *,
        output_layout: Layout | None = None,
        device: Device = None,
    ) -> One:
        """Zeros, with each value written at its index. Of duplicates, the last wins."""
        result: One = self._call(
            {"input": input, "indices": indices},
            "output",
            kernel_size=kernel_size,
            stride=stride,
            padding=padding,
            output_size=output_size,
            output_layout=output_layout,
            device=device,
        )
        return result


class MaxUnpoolBackward(_Operator, Generic[In, One]):
    def __call__(
        self, grad_output: In, indices: In, *, output_layout: Layout | None = None, device: Device = None
    ) -> One:
        """The gradient of unpooling's input: the output gradient at each index."""
        tensors = {"grad_output": grad_output, "indices": indices}
        result: One = self._call(tensors, "grad_input", output_layout=output_layout, device=device)
        return result


class DepthwiseConv(_Operator, Generic[In, One]):
    def __call__(
        self,
        input: In,
        weight: In,
        bias: In | None = None,
        stride: Ints = 1,
        padding: Padding = 0,
        dilation: Ints = 1,
        *,
        kernel_size: Ints | None = None,
        output_layout: Layout | None = None,
        device: Device = None,
    ) -> One:
        """Each channel correlated with its own filters. `weight` is `(C * multiplier, 1, kernel...)`."""
        result: One = self._call(
            {"input": input, "weight": weight} | ({} if bias is None else {"bias": bias}),
            "output",
            stride=stride,
            padding=padding,
            dilation=dilation,
            kernel_size=kernel_size,
            output_layout=output_layout,
            device=device,
        )
        return result


class DepthwiseConvBackward(_Operator, Generic[In, Three]):
    def __call__(
        self,
        grad_output: In,
        input: In,
        weight: In,
        stride: Ints = 1,
        padding: Padding = 0,
        dilation: Ints = 1,
        *,
        kernel_size: Ints | None = None,
        output_layout: Layout | None = None,
        device: Device = None,
    ) -> Three:
        """`(grad_input, grad_weight, grad_bias)`."""
        result: Three = self._call(
            {"grad_output": grad_output, "input": input, "weight": weight},
            *("grad_input", "grad_weight", "grad_bias"),
            stride=stride,
            padding=padding,
            dilation=dilation,
            kernel_size=kernel_size,
            output_layout=output_layout,
            device=device,
        )
        return result


class Operators(Generic[In, One, Two, Three]):
    """The table of all operators."""

    def __init__(self, submit: Callable[[Call], Any]) -> None:
        self.max_pool1d = MaxPool[In, One, Two](submit, "maxpool1d")
        self.max_pool2d = MaxPool[In, One, Two](submit, "maxpool2d")
        self.max_pool3d = MaxPool[In, One, Two](submit, "maxpool3d")
        self.max_unpool1d = MaxUnpool[In, One](submit, "maxunpool1d")
        self.max_unpool2d = MaxUnpool[In, One](submit, "maxunpool2d")
        self.max_unpool3d = MaxUnpool[In, One](submit, "maxunpool3d")
        self.depthwise_conv1d = DepthwiseConv[In, One](submit, "depthwise_conv1d")
        self.depthwise_conv2d = DepthwiseConv[In, One](submit, "depthwise_conv2d")
        self.depthwise_conv3d = DepthwiseConv[In, One](submit, "depthwise_conv3d")
        self.max_pool1d_backward = MaxPoolBackward[In, One](submit, "maxpool1d_backward")
        self.max_pool2d_backward = MaxPoolBackward[In, One](submit, "maxpool2d_backward")
        self.max_pool3d_backward = MaxPoolBackward[In, One](submit, "maxpool3d_backward")
        self.max_unpool1d_backward = MaxUnpoolBackward[In, One](submit, "maxunpool1d_backward")
        self.max_unpool2d_backward = MaxUnpoolBackward[In, One](submit, "maxunpool2d_backward")
        self.max_unpool3d_backward = MaxUnpoolBackward[In, One](submit, "maxunpool3d_backward")
        self.depthwise_conv1d_backward = DepthwiseConvBackward[In, Three](submit, "depthwise_conv1d_backward")
        self.depthwise_conv2d_backward = DepthwiseConvBackward[In, Three](submit, "depthwise_conv2d_backward")
        self.depthwise_conv3d_backward = DepthwiseConvBackward[In, Three](submit, "depthwise_conv3d_backward")
