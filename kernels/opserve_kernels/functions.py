"""The operators as in-process calls. Each class is one operator for every rank."""

import inspect
from collections.abc import Callable, Sequence
from typing import Any, ClassVar

from numpy.typing import DTypeLike

from . import problems
from .arrays import as_array
from .devices import Device, backend_for, home_of, resolve
from .geometry import Ints, Padding
from .plans import Plan
from .problems import Problem
from .tensors import Array, Layout, TensorSpec

_MAX_CACHED_PLANS = 512


class _Operator:
    _rule: ClassVar[Callable[..., Problem]]
    _tensors: ClassVar[tuple[str, ...]]

    def __init__(self, name: str, rank: int) -> None:
        self.__name__, self._rank = name, rank
        self._plans: dict[object, Plan] = {}

    def __repr__(self) -> str:
        return f"<operator {self.__name__}>"

    def plan(self, *args: Any, device: Device = None, **kwargs: Any) -> Plan:
        """Check a call once, to run it many times.

        Takes the operator's own arguments, less `out` and `indices=`, with a `TensorSpec` or an example array for each
        tensor. With no `device`, the plan runs where the example arrays live, else on the CPU.
        """
        rule = type(self)._rule
        call = inspect.signature(rule).bind(self._rank, *args, **kwargs)
        home = "cpu"
        for name in self._tensors:
            if hasattr(example := call.arguments.get(name), "strides") and not isinstance(example, TensorSpec):
                call.arguments[name], home = TensorSpec.of(example), home_of(example)
        return Plan(rule(*call.args, **call.kwargs), backend_for(resolve(device, home)))

    def _call(
        self,
        tensors: Sequence[Any],
        window: tuple[Any, ...],
        device: Device,
        out: Any,
        into_indices: Any = None,
        **options: Any,
    ) -> Any:
        arrays = {name: as_array(value, name) for name, value in zip(self._tensors, tensors, strict=False)}
        device = resolve(device, home_of(next(iter(arrays.values()))))
        # repr, because lists cannot be hashed and True must not pass for 1.
        key = (
            device,
            repr((window, options)),
            *((array.shape, array.dtype, array.strides) for array in arrays.values()),
        )
        plan = self._plans.get(key)
        if plan is None:
            specs = map(TensorSpec.of, arrays.values())
            plan = Plan(type(self)._rule(self._rank, *specs, *window, **options), backend_for(device))
            if len(self._plans) >= _MAX_CACHED_PLANS:
                self._plans.clear()
            self._plans[key] = plan
        return plan(*arrays.values(), out=out, indices=into_indices)


class MaxPool(_Operator):
    """The maximum of each window, and with `return_indices` its flat position in its `(n, c)` plane."""

    _rule, _tensors = problems.max_pool, ("input",)

    def __call__(
        self,
        input: Array,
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
        out: Array | None = None,
        indices: Array | None = None,
    ) -> Any:
        if indices_dtype is None:
            indices_dtype = "int32" if getattr(indices, "dtype", None) == "int32" else "int64"
        window = (kernel_size, stride, padding, dilation, ceil_mode, return_indices)
        return self._call(
            [input], window, device, out, indices, indices_dtype=indices_dtype, output_layout=output_layout
        )


class MaxPoolBackward(_Operator):
    """The gradient of pooling's input: each output gradient, added at its index."""

    _rule, _tensors = problems.max_pool_backward, ("grad_output", "indices")

    def __call__(
        self,
        grad_output: Array,
        indices: Array,
        input_shape: Sequence[int],
        kernel_size: Ints,
        stride: Ints | None = None,
        padding: Padding = 0,
        dilation: Ints = 1,
        ceil_mode: bool = False,
        *,
        output_layout: Layout | None = None,
        device: Device = None,
        out: Array | None = None,
    ) -> Array:
        window = (input_shape, kernel_size, stride, padding, dilation, ceil_mode)
        return self._call([grad_output, indices], window, device, out, output_layout=output_layout)


class MaxUnpool(_Operator):
    """Zeros, with each value written at its index. Of duplicates, the last wins."""

    _rule, _tensors = problems.max_unpool, ("input", "indices")

    def __call__(
        self,
        input: Array,
        indices: Array,
        kernel_size: Ints | None = None,
        stride: Ints | None = None,
        padding: Ints = 0,
        output_size: Sequence[int] | None = None,
        *,
        output_layout: Layout | None = None,
        device: Device = None,
        out: Array | None = None,
    ) -> Array:
        window = (kernel_size, stride, padding, output_size)
        return self._call([input, indices], window, device, out, output_layout=output_layout)


class MaxUnpoolBackward(_Operator):
    """The gradient of unpooling's input: the output gradient at each index."""

    _rule, _tensors = problems.max_unpool_backward, ("grad_output", "indices")

    def __call__(
        self,
        grad_output: Array,
        indices: Array,
        *,
        output_layout: Layout | None = None,
        device: Device = None,
        out: Array | None = None,
    ) -> Array:
        return self._call([grad_output, indices], (), device, out, output_layout=output_layout)


class DepthwiseConv(_Operator):
    """Each channel correlated with its own filters. `weight` is `(C * multiplier, 1, kernel...)`."""

    _rule, _tensors = problems.depthwise_conv, ("input", "weight", "bias")

    def __call__(
        self,
        input: Array,
        weight: Array,
        bias: Array | None = None,
        stride: Ints = 1,
        padding: Padding = 0,
        dilation: Ints = 1,
        *,
        kernel_size: Ints | None = None,
        output_layout: Layout | None = None,
        device: Device = None,
        out: Array | None = None,
    ) -> Array:
        tensors = [input, weight] if bias is None else [input, weight, bias]
        window = {"stride": stride, "padding": padding, "dilation": dilation, "kernel_size": kernel_size}
        return self._call(tensors, (), device, out, None, **window, output_layout=output_layout)


class DepthwiseConvBackward(_Operator):
    """`(grad_input, grad_weight, grad_bias)`. `out` takes a tuple of three."""

    _rule, _tensors = problems.depthwise_conv_backward, ("grad_output", "input", "weight")

    def __call__(
        self,
        grad_output: Array,
        input: Array,
        weight: Array,
        stride: Ints = 1,
        padding: Padding = 0,
        dilation: Ints = 1,
        *,
        kernel_size: Ints | None = None,
        output_layout: Layout | None = None,
        device: Device = None,
        out: tuple[Array, Array, Array] | None = None,
    ) -> Any:
        tensors, window = [grad_output, input, weight], (stride, padding, dilation)
        return self._call(tensors, window, device, out, kernel_size=kernel_size, output_layout=output_layout)
