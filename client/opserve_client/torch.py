"""The layers as `torch.nn.Module`s whose forward and backward both run on the service. Needs PyTorch.

`ops=` is what they call: a `Client` (by default one for `OPSERVE_URL`), or the `opserve_kernels` module.
"""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch.autograd.function import once_differentiable

from . import _layers
from ._arrays import as_array, is_torch, to_torch

_Function: Any = torch.autograd.Function
_Module: Any = torch.nn.Module
_once: Callable[[Callable[..., Any]], Callable[..., Any]] = once_differentiable


def _call(provider: _layers.Provider, name: str, *arguments: Any, **options: Any) -> Any:
    """Run an operator on tensors. It is handed arrays, which a client and the in-process functions both take."""
    arrays = [as_array(value, name, "input") if is_torch(value) else value for value in arguments]
    results = provider.operator(name)(*arrays, **options)
    return tuple(map(to_torch, results)) if isinstance(results, tuple) else to_torch(results)


class _Pool(_Function):  # type: ignore[misc]
    @staticmethod
    def forward(context: Any, run: Any, name: str, input: Any, window: tuple[Any, ...], indices_dtype: str) -> Any:
        output, indices = run(name, input, *window, True, indices_dtype=indices_dtype)
        context.mark_non_differentiable(indices)
        context.save_for_backward(indices)
        context.call = (run, name, tuple(input.shape), window)
        return output, indices

    @staticmethod
    @_once
    def backward(context: Any, grad_output: Any, _: Any) -> Any:
        run, name, shape, window = context.call
        return None, None, run(f"{name}_backward", grad_output, *context.saved_tensors, shape, *window), None, None


def _pool(run: Any, name: str, input: Any, *arguments: Any) -> Any:
    *window, return_indices = arguments
    if not (input.requires_grad and torch.is_grad_enabled()):
        return run(name, input, *arguments)
    # Indices that only backward reads travel twice, so they go in the narrow type.
    narrow = not return_indices and input.numel() < 2**31
    results = _Pool.apply(run, name, input, window, "int32" if narrow else "int64")
    return results if return_indices else results[0]


class _Unpool(_Function):  # type: ignore[misc]
    @staticmethod
    def forward(context: Any, run: Any, name: str, input: Any, indices: Any, *window: Any) -> Any:
        context.save_for_backward(indices)
        context.call = (run, name, window)
        return run(name, input, indices, *window)

    @staticmethod
    @_once
    def backward(context: Any, grad_output: Any) -> Any:
        run, name, window = context.call
        return None, None, run(f"{name}_backward", grad_output, *context.saved_tensors), None, *[None] * len(window)


class _Conv(_Function):  # type: ignore[misc]
    @staticmethod
    def forward(context: Any, run: Any, name: str, input: Any, weight: Any, bias: Any, *window: Any) -> Any:
        context.save_for_backward(input, weight)
        context.call = (run, name, window, bias is not None)
        return run(name, input, weight, bias, *window)

    @staticmethod
    @_once
    def backward(context: Any, grad_output: Any) -> Any:
        run, name, window, biased = context.call
        grad_input, grad_weight, grad_bias = run(f"{name}_backward", grad_output, *context.saved_tensors, *window)
        return None, None, grad_input, grad_weight, grad_bias if biased else None, *[None] * len(window)


_DIFFERENTIABLE = {"max_pool": _pool, "max_unpool": _Unpool.apply, "depthwise_conv": _Conv.apply}


class _Layer(_Module):  # type: ignore[misc]
    def _operator(self, name: str) -> Callable[..., Any]:
        family = name.removesuffix(f"{self._rank}d")
        return functools.partial(_DIFFERENTIABLE[family], functools.partial(_call, self._provider), name)

    def _new_parameter(self, shape: tuple[int, ...], bound: float, device: Any, dtype: Any) -> Any:
        return torch.nn.Parameter(torch.empty(shape, device=device, dtype=dtype).uniform_(-bound, bound))


class MaxPool1d(_layers.MaxPool, _Layer):
    """Takes the arguments of `torch.nn.MaxPool1d`, and `ops`."""

    _rank = 1


class MaxPool2d(_layers.MaxPool, _Layer):
    """Takes the arguments of `torch.nn.MaxPool2d`, and `ops`."""

    _rank = 2


class MaxPool3d(_layers.MaxPool, _Layer):
    """Takes the arguments of `torch.nn.MaxPool3d`, and `ops`."""

    _rank = 3


class MaxUnpool1d(_layers.MaxUnpool, _Layer):
    """Takes the arguments of `torch.nn.MaxUnpool1d`, and `ops`."""

    _rank = 1


class MaxUnpool2d(_layers.MaxUnpool, _Layer):
    """Takes the arguments of `torch.nn.MaxUnpool2d`, and `ops`."""

    _rank = 2


class MaxUnpool3d(_layers.MaxUnpool, _Layer):
    """Takes the arguments of `torch.nn.MaxUnpool3d`, and `ops`."""

    _rank = 3


class DepthwiseConv1d(_layers.DepthwiseConv, _Layer):
    """Takes the arguments of `torch.nn.Conv1d` with `groups=in_channels`, and `ops`."""

    _rank = 1


class DepthwiseConv2d(_layers.DepthwiseConv, _Layer):
    """Takes the arguments of `torch.nn.Conv2d` with `groups=in_channels`, and `ops`."""

    _rank = 2


class DepthwiseConv3d(_layers.DepthwiseConv, _Layer):
    """Takes the arguments of `torch.nn.Conv3d` with `groups=in_channels`, and `ops`."""

    _rank = 3
