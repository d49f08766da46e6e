"""What `convert` puts on a layer: one method, set on the object, that goes to our kernels or on to the class's own.

The layer keeps its very class, since PyTorch's tools, such as `fuse_modules`, look a layer up by it.
"""

import functools
from types import MethodType
from typing import Any

import torch

# TorchScript compiles the source of PyTorch's method, and looks its names up in this module.
from torch import Tensor  # noqa: F401
from torch.nn import functional as F  # noqa: F401

from opserve_core.errors import ArgumentError

from .._providers import Provider
from ..errors import InvalidArgumentError
from .eager import is_compiled_plainly, is_plain, may_be_recomputed
from .sizes import is_too_small

_FLOATS = (torch.float32, torch.bfloat16, torch.float16, torch.float64)  # PyTorch rounds integers otherwise


class Detour:
    """`detour_class` makes a subclass for each of PyTorch's classes."""

    known: type  # PyTorch's class
    twin: Any  # ours, for the same operator
    method_name: str

    def __init__(self, layer: Any, provider: Provider) -> None:
        self.layer, self.provider = layer, provider

    def __reduce__(self) -> tuple[Any, ...]:
        return _empty_detour, (self.known, self.twin), vars(self)

    def reduce_layer(self, protocol: int) -> tuple[Any, ...]:
        """The layer's `__reduce_ex__`. A shallow copy needs its own detour, or it would follow this layer's window."""
        state = {name: value for name, value in self.layer.__getstate__().items() if not _is_of_a_detour(value)}
        return _empty_layer, (type(self.layer), self.known, self.twin, self.provider), state

    def _arguments(self, input: Any, *others: Any, **named: Any) -> dict[str, Any]:
        layer = self.layer
        arguments = {name: getattr(layer, name, None) for name in self.twin._shown}
        if self.method_name == "_conv_forward":
            arguments.update(zip(("weight", "bias"), others, strict=False))
            arguments.update(kernel_size=None, padding_mode=layer.padding_mode, in_channels=layer.groups)
            if layer.padding_mode != "zeros":  # PyTorch then pads by this, and never looks at `padding` again
                arguments["padding"] = layer._reversed_padding_repeated_twice[::-2]
        elif self.twin._target.gives_indices:
            arguments["return_indices"] = layer.return_indices
        elif others:
            arguments.update(zip(("indices", "output_size"), others, strict=False))
        return {**arguments, **named, "input": input}

    def _convolves_otherwise(self, input: Any, weight: Any) -> bool:
        """Whether PyTorch would pad one side more, or give the result the weight's layout and not the input's."""
        sides = self.layer._reversed_padding_repeated_twice
        if self.layer.padding_mode != "zeros" and sides[::2] != sides[1::2]:
            return True
        return bool(weight.ndim > 3 and weight.stride(1) == 1 < weight.stride(0) and input.stride(1) != 1)

    def served(self, input: Any, *others: Any, **named: Any) -> Any:
        """Our kernels' result, or None if the call is PyTorch's."""
        provider, target = self.provider, self.twin._target
        if not isinstance(input, torch.Tensor):
            return None
        if torch.jit.is_tracing():  # a trace should run anywhere, but PyTorch cannot trace its own unpooling
            unpools = "indices" in target.tensor_names and not torch.onnx.is_in_onnx_export()
            return target.call(provider, self._arguments(input, *others, **named)) if unpools else None
        if (provider.guest and is_too_small(self.layer, input)) or input.dtype not in _FLOATS:
            return None
        if not (input.is_cpu or (input.is_cuda and provider.guest)) or input.ndim <= target.operator.rank:
            return None
        arguments = self._arguments(input, *others, **named)
        tensors = [arguments.get(name) for name in target.tensor_names]
        is_compiling = torch.compiler.is_compiling()
        if not (is_compiled_plainly(tensors) if is_compiling else is_plain(tensors) and not may_be_recomputed()):
            return None
        if "weight" in arguments and self._convolves_otherwise(input, arguments["weight"]):
            return None
        if is_compiling:
            return target.call(provider, arguments)
        try:
            return target.call_checked(provider, arguments, tensors, not torch._C._is_any_autocast_enabled())
        except (ArgumentError, InvalidArgumentError):  # PyTorch takes it, or refuses it in the words that callers know
            return None


@functools.cache
def detour_class(known: Any, twin: type) -> type[Detour]:
    # A convolution's inner method is handed its weights, so that a shallow copy of the layer uses its own.
    name = "_conv_forward" if hasattr(known, "_conv_forward") else "forward"
    own = getattr(known, name)

    @functools.wraps(own, assigned=("__name__", "__doc__", "__annotations__"))
    def method(self: Detour, *arguments: Any, **named: Any) -> Any:
        current = getattr(type(self.layer), name)  # since `convert`, its class may have been swapped or patched
        result = self.served(*arguments, **named) if current is own else None
        return current(self.layer, *arguments, **named) if result is None else result

    members = {"known": known, "twin": twin, "method_name": name, name: method, "__module__": __name__}
    return type(f"{known.__name__}Detour", (Detour,), members)


def _empty_detour(known: type, twin: type) -> Detour:
    return object.__new__(detour_class(known, twin))


def _empty_layer(kind: type, known: type, twin: type, provider: Provider) -> Any:
    layer: Any = object.__new__(kind)
    add_detour(layer, known, twin, provider)
    return layer


def _is_of_a_detour(value: object) -> bool:
    return isinstance(value, MethodType) and isinstance(value.__self__, Detour)


def add_detour(layer: Any, known: type, twin: type, provider: Provider) -> None:
    detour = detour_class(known, twin)(layer, provider)
    vars(layer).update({detour.method_name: getattr(detour, detour.method_name), "__reduce_ex__": detour.reduce_layer})


def remove_detour(layer: Any) -> None:
    for name in [name for name, value in vars(layer).items() if _is_of_a_detour(value)]:
        delattr(layer, name)
