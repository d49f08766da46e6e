"""A redirect is what `convert` puts on a layer: a method on the object that runs our kernels, or else the class's own.

The layer keeps its class, because PyTorch's tools, such as `fuse_modules`, look a layer up by its exact class.
Saved models refer to `empty_layer` and `empty_redirect`, so those must not move.
"""

import functools
from types import MethodType
from typing import Any

import torch

# TorchScript compiles the source of PyTorch's method, and looks its names up in this module.
from torch import Tensor  # noqa: F401
from torch.nn import functional as F  # noqa: F401

from opserve_core.errors import ArgumentError

from .._older_models import upgraded_state
from .._providers import Provider
from ..errors import InvalidArgumentError
from .eager import is_compiled_plainly, is_plain, may_be_recomputed
from .sizes import is_too_small

_FLOATS = (torch.float32, torch.bfloat16, torch.float16, torch.float64)  # PyTorch rounds integers differently
_SET_ON_A_LAYER = ("forward", "_conv_forward", "__reduce_ex__")


class Redirect:
    """This decides who runs each call of one layer. `redirect_class` makes a subclass for each of PyTorch's classes."""

    pytorch_class: type
    our_class: Any  # the layer of `opserve_client.torch` that has the same operator
    method_name: str
    parameter_names: tuple[str, ...]  # those of the method that follow its input

    def __init__(self, layer: Any, provider: Provider) -> None:
        self.layer = layer
        self._ops: Provider | None = provider  # None once the layer has been reverted

    def __reduce__(self) -> tuple[Any, ...]:
        return empty_redirect, (self.pytorch_class, self.our_class), vars(self)

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(upgraded_state(state))

    def reduce_layer(self, protocol: int) -> tuple[Any, ...]:
        """Act as the layer's `__reduce_ex__`. A copy needs its own redirect, or it would use this layer's window."""
        state = {name: value for name, value in self.layer.__getstate__().items() if not _was_set(name, value)}
        return empty_layer, (type(self.layer), self.pytorch_class, self.our_class, self._ops), state

    def _arguments(self, input: Any, *others: Any, **named: Any) -> dict[str, Any]:
        """Return the operator's arguments, from the layer's attributes and the method's arguments."""
        layer = self.layer
        arguments = {name: getattr(layer, name, None) for name in self.our_class._window_attributes}
        arguments.update(zip(self.parameter_names, others, strict=False))
        if self.method_name == "_conv_forward":
            arguments.update(kernel_size=None, padding_mode=layer.padding_mode, in_channels=layer.groups)
            if layer.padding_mode != "zeros":  # PyTorch then pads by this, and never looks at `padding` again
                arguments["padding"] = layer._reversed_padding_repeated_twice[::-2]
        elif self.our_class._torch_operator.gives_indices:
            arguments["return_indices"] = layer.return_indices
        return {**arguments, **named, "input": input}

    def _fits_the_method(self, others: tuple[Any, ...], named: dict[str, Any]) -> bool:
        """Return whether PyTorch's method takes these arguments after its input."""
        remaining = self.parameter_names[len(others) :]
        return len(others) <= len(self.parameter_names) and all(name in remaining for name in named)

    def _convolves_differently(self, input: Any, weight: Any) -> bool:
        """Return whether PyTorch would pad one side more, or give the result the weight's layout, not the input's."""
        sides = self.layer._reversed_padding_repeated_twice
        if self.layer.padding_mode != "zeros" and sides[::2] != sides[1::2]:
            return True
        return bool(weight.ndim > 3 and weight.stride(1) == 1 < weight.stride(0) and input.stride(1) != 1)

    def run_on_opserve(self, input: Any, *others: Any, **named: Any) -> Any:
        """Return our kernels' result, or None if PyTorch should run the call."""
        provider, target = self._ops, self.our_class._torch_operator
        if provider is None or not isinstance(input, torch.Tensor):
            return None
        if (others or named) and not self._fits_the_method(others, named):
            return None
        if torch.jit.is_tracing():  # a trace should run anywhere, but PyTorch cannot trace its own unpooling
            unpools = "indices" in target.tensor_names and not torch.onnx.is_in_onnx_export()
            return target.call(provider, self._arguments(input, *others, **named)) if unpools else None
        is_in_process = provider.host_framework is not None
        if (is_in_process and is_too_small(self.layer, input)) or input.dtype not in _FLOATS:
            return None
        if not (input.is_cpu or (input.is_cuda and is_in_process)) or input.ndim <= target.operator.rank:
            return None
        arguments = self._arguments(input, *others, **named)
        tensors = [arguments.get(name) for name in target.tensor_names]
        is_compiling = torch.compiler.is_compiling()
        if not (is_compiled_plainly(tensors) if is_compiling else is_plain(tensors) and not may_be_recomputed()):
            return None
        if "weight" in arguments and self._convolves_differently(input, arguments["weight"]):
            return None
        if is_compiling:
            return target.call(provider, arguments)
        try:
            return target.call_checked(provider, arguments, tensors, not torch._C._is_any_autocast_enabled())
        except (ArgumentError, InvalidArgumentError):  # PyTorch runs it, or refuses it in words that its users know
            return None


@functools.cache
def redirect_class(pytorch_class: Any, our_class: Any) -> type[Redirect]:
    """Return the subclass whose method has the name and the signature of PyTorch's, as TorchScript needs."""
    # A convolution's inner method is handed its weights, so that a shallow copy of the layer uses its own.
    is_convolution = hasattr(pytorch_class, "_conv_forward")
    name = "_conv_forward" if is_convolution else "forward"
    original = getattr(pytorch_class, name)
    unpools = "indices" in our_class._torch_operator.tensor_names

    @functools.wraps(original, assigned=("__name__", "__doc__", "__annotations__"))
    def method(self: Redirect, *arguments: Any, **named: Any) -> Any:
        current = getattr(type(self.layer), name)  # since `convert`, its class may have been swapped or patched
        result = self.run_on_opserve(*arguments, **named) if current is original else None
        return current(self.layer, *arguments, **named) if result is None else result

    members = {
        "pytorch_class": pytorch_class,
        "our_class": our_class,
        "method_name": name,
        "parameter_names": ("weight", "bias") if is_convolution else ("indices", "output_size") if unpools else (),
        name: method,
        "__module__": __name__,
    }
    return type(f"{pytorch_class.__name__}Redirect", (Redirect,), members)


def empty_redirect(pytorch_class: type, our_class: type) -> Redirect:
    """Return a redirect whose attributes pickle will fill in."""
    return object.__new__(redirect_class(pytorch_class, our_class))


def empty_layer(kind: type, pytorch_class: type, our_class: type, provider: Provider) -> Any:
    """Return a converted layer of class `kind`, whose attributes pickle will fill in."""
    layer: Any = object.__new__(kind)
    add_redirect(layer, pytorch_class, our_class, provider)
    return layer


def _is_redirected(value: object) -> bool:
    return isinstance(value, MethodType) and isinstance(value.__self__, Redirect)


def _was_set(name: str, value: object) -> bool:
    """Return whether `add_redirect` set this attribute. A library that wraps `forward` saves it under another name."""
    return name in _SET_ON_A_LAYER and _is_redirected(value)


def add_redirect(layer: Any, pytorch_class: type, our_class: type, provider: Provider) -> None:
    redirect = redirect_class(pytorch_class, our_class)(layer, provider)
    name = redirect.method_name
    vars(layer).update({name: getattr(redirect, name), "__reduce_ex__": redirect.reduce_layer})


def remove_redirect(layer: Any) -> None:
    for name, value in list(vars(layer).items()):
        if _is_redirected(value) and value.__self__.layer is layer:
            value.__self__._ops = None  # a wrapper of the layer's method may still hold the redirect
        if _was_set(name, value):
            delattr(layer, name)
