"""Who takes a call: our kernels at once, our operators through PyTorch's dispatcher, or PyTorch's own operators."""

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
    """Whether forward-mode autograd or `torch.func` is at work. Tangents need no `requires_grad`."""
    return bool(forward_ad._current_level >= 0 or _C._are_functorch_transforms_active())


def is_plain(tensors: Sequence[Any]) -> bool:
    """Whether the tensors are only values in memory, and no tracer, mode or transform watches them."""
    for tensor in tensors:
        if tensor is not None and (
            type(tensor) not in _ORDINARY_TYPES or _C._dispatch_keys(tensor).raw_repr() & _OTHER_KEYS
        ):
            return False
    return not (
        _C._is_tracing() or _C._len_torch_dispatch_stack() or _C._is_torch_function_mode_enabled() or is_transformed()
    )


def is_compiled_plainly(tensors: Sequence[Any]) -> bool:
    """The like of `is_plain` for a compiler's stand-ins, in a graph that PyTorch itself will run."""
    for tensor in tensors:
        if tensor is not None and (hasattr(type(tensor), "__tensor_flatten__") or tensor.layout != torch.strided):
            return False
    return not (is_transformed() or torch.onnx.is_in_onnx_export())


def may_be_recomputed() -> bool:
    """As a checkpoint is. Both passes must save like tensors, even if only one of them is plain."""
    return _autograd._top_saved_tensors_default_hooks(False) is not None


def needs_gradients(tensors: Sequence[Any]) -> bool:
    # The tracer repeats a call without gradients, and must see the same one.
    if not torch.is_grad_enabled() or torch.jit.is_tracing():
        return False
    return any(isinstance(tensor, torch.Tensor) and tensor.requires_grad for tensor in tensors)
