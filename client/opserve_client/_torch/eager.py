"""Whether anything in PyTorch's dispatcher would act on a call. Going through it costs more than a small layer does."""

from collections.abc import Sequence
from typing import Any

import torch
from torch.autograd import forward_ad

_ORDINARY_TYPES = (torch.Tensor, torch.nn.Parameter)


def can_skip_dispatcher(tensors: Sequence[Any]) -> bool:
    """Not under a compiler, a tracer, autocast or a mode, and not for meta tensors or subclasses."""
    if torch.compiler.is_compiling():
        return False
    for tensor in tensors:
        if tensor is not None and (type(tensor) not in _ORDINARY_TYPES or tensor.is_meta):
            return False
    return not (
        torch._C._is_tracing()
        or torch._C._is_any_autocast_enabled()
        or torch._C._len_torch_dispatch_stack()
        or torch._C._is_torch_function_mode_enabled()
        or torch._C._are_functorch_transforms_active()
    )


def has_tangents(tensors: Sequence[Any]) -> bool:
    """Of forward-mode autograd. They need no `requires_grad`, and live under `no_grad` too."""
    return forward_ad._current_level >= 0 and any(
        tensor is not None and forward_ad.unpack_dual(tensor).tangent is not None for tensor in tensors
    )


def needs_gradients(tensors: Sequence[Any]) -> bool:
    # The tracer repeats a call without gradients, and must see the same one.
    if not torch.is_grad_enabled() or torch.jit.is_tracing():
        return False
    return any(isinstance(tensor, torch.Tensor) and tensor.requires_grad for tensor in tensors)
