"""These tests decide whether a call goes straight to our kernels, through PyTorch's dispatcher, or to PyTorch."""

import functools
import operator
from collections.abc import Sequence
from typing import Any

import torch
from torch import _C
from torch._C import _autograd
from torch.autograd import forward_ad

_ORDINARY_TYPES = (torch.Tensor, torch.nn.Parameter)
# Any other key makes a tensor more than its memory: it is meta, sparse, quantised, batched, lazily negated or zero.
_ORDINARY_KEYS = ("CPU", "CUDA", "ADInplaceOrView", "AutogradCPU", "AutocastCPU", "AutocastCUDA")
_OTHER_KEYS = ~functools.reduce(
    operator.or_, (_C.DispatchKeySet(getattr(_C.DispatchKey, key)).raw_repr() for key in _ORDINARY_KEYS)
)


def is_transformed() -> bool:
    """Return whether forward-mode autograd or `torch.func` is at work. Tangents need no `requires_grad`."""
    return bool(forward_ad._current_level >= 0 or _C._are_functorch_transforms_active())


def is_plain(tensors: Sequence[Any]) -> bool:
    """Return whether the tensors are only values in memory, and no tracer, mode or transform watches them."""
    for tensor in tensors:
        if tensor is not None and (
            type(tensor) not in _ORDINARY_TYPES or _C._dispatch_keys(tensor).raw_repr() & _OTHER_KEYS
        ):
            return False
    return not (
        _C._is_tracing() or _C._len_torch_dispatch_stack() or _C._is_torch_function_mode_enabled() or is_transformed()
    )


def is_compiled_plainly(tensors: Sequence[Any]) -> bool:
    """Return what `is_plain` would, for a compiler's fake tensors in a graph that PyTorch itself will run."""
    for tensor in tensors:
        if tensor is not None and (hasattr(type(tensor), "__tensor_flatten__") or tensor.layout != torch.strided):
            return False
    return not (is_transformed() or torch.onnx.is_in_onnx_export())


def may_be_recomputed() -> bool:
    """Return whether the call may be run again, as under a checkpoint.

    Both passes must then save the same tensors, even if our kernels could run only one of them.
    """
    return _autograd._top_saved_tensors_default_hooks(False) is not None


def needs_gradients(tensors: Sequence[Any]) -> bool:
    """Return whether autograd must record a call on these tensors."""
    # The tracer repeats a call without gradients, and must see the same one.
    if not torch.is_grad_enabled() or torch.jit.is_tracing():
        return False
    return any(isinstance(tensor, torch.Tensor) and tensor.requires_grad for tensor in tensors)
