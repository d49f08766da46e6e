"""A layer's call. It goes through PyTorch's dispatcher, unless nothing there would act on it."""

from typing import Any

import torch

from .._layers import check_channels
from .._providers import Provider
from .._requests import one_or_tuple
from ..errors import invalid
from .operators import TorchOperator
from .running import run

_ORDINARY_TYPES = (torch.Tensor, torch.nn.Parameter)


def _is_watched() -> bool:
    """By a compiler, a tracer, autocast or a mode."""
    return bool(
        torch.compiler.is_compiling()
        or torch.jit.is_tracing()
        or torch._C._is_any_autocast_enabled()
        or torch._C._len_torch_dispatch_stack()
        or torch._C._is_torch_function_mode_enabled()
        or torch._C._are_functorch_transforms_active()
    )


def _is_ordinary(tensor: Any) -> bool:
    if type(tensor) in _ORDINARY_TYPES:
        return not tensor.is_meta and not (tensor.requires_grad and torch.is_grad_enabled())
    return not isinstance(tensor, torch.Tensor | torch.fx.Proxy)


def _needs_gradient(input: Any) -> bool:
    # The tracer repeats a call without gradients, and must see the same one.
    is_real = isinstance(input, torch.Tensor) and not torch.jit.is_tracing()
    return is_real and input.requires_grad and torch.is_grad_enabled()


def call(provider: Provider, target: TorchOperator, arguments: dict[str, Any]) -> Any:
    if not _is_watched() and all(_is_ordinary(arguments[name]) for name in target.tensor_names):
        if channels := arguments.pop("in_channels", None):
            check_channels(target.operator, channels, arguments)
        return one_or_tuple(run(provider, target.operator, arguments))
    if torch.jit.is_tracing() and target.sizes_field == "output_size" and arguments["output_size"] is not None:
        raise invalid("torch.jit.trace would freeze unpooling's output_size; use torch.export", "output_size")
    if not target.gives_indices or arguments["return_indices"]:
        return target.dispatch(provider.name, arguments)
    if _needs_gradient(input := arguments["input"]):
        # Indices that only the gradient reads are kept, and may travel twice, so they go in the narrow type.
        arguments |= {"return_indices": True, "indices_dtype": "int32" if input.numel() < 2**31 else "int64"}
    return target.dispatch(provider.name, arguments)[0]
