"""Any operator on PyTorch's tensors, with the gradient that its definition names."""

from collections.abc import Callable
from typing import Any

import torch
from torch.autograd.function import once_differentiable

from opserve_core.operators import Operator

from ._arrays import as_source, is_torch, to_torch
from ._providers import Provider
from ._requests import one_or_tuple

_Function: Any = torch.autograd.Function
_once: Callable[[Callable[..., Any]], Callable[..., Any]] = once_differentiable


def _run(provider: Provider, operator: Operator, arguments: dict[str, Any]) -> dict[str, Any]:
    """The results by name. The operator is handed arrays, which a client and the in-process functions both take."""
    arrays = {name: as_source(value, operator.name, name) for name, value in arguments.items() if is_torch(value)}
    results = provider.function(operator)(**(arguments | arrays))
    results = results if isinstance(results, tuple) else (results,)
    return dict(zip(operator.results, map(to_torch, results), strict=False))


class _Differentiated(_Function):  # type: ignore[misc]
    @staticmethod
    def forward(context: Any, provider: Provider, operator: Operator, arguments: dict[str, Any], *tensors: Any) -> Any:
        """`tensors` repeats those among the arguments, since autograd does not look inside a map."""
        results = _run(provider, operator, arguments)
        if "indices" in results:
            context.mark_non_differentiable(results["indices"])
        assert operator.definition.gradient
        gradient = Operator(operator.definition.gradient, operator.rank)
        known = arguments | results | {"input_shape": tuple(arguments["input"].shape)}
        needed = {name: known[name] for name in gradient.definition.fields() if name in known}
        saved = {name: needed.pop(name) for name in gradient.tensors if is_torch(needed.get(name))}
        context.save_for_backward(*saved.values())
        context.call = provider, gradient, needed, list(saved), operator.tensors
        return tuple(results.values())

    @staticmethod
    @_once
    def backward(context: Any, grad_output: Any, *_: Any) -> Any:
        provider, gradient, needed, saved_names, tensor_names = context.call
        saved = dict(zip(saved_names, context.saved_tensors, strict=True))
        results = _run(provider, gradient, needed | saved | {"grad_output": grad_output})
        wanted = zip(tensor_names, context.needs_input_grad[3:], strict=True)
        return None, None, None, *(results.get(f"grad_{name}") if is_wanted else None for name, is_wanted in wanted)


def run_with_gradients(provider: Provider, operator: Operator, arguments: dict[str, Any]) -> Any:
    tensors = [arguments[name] for name in operator.tensors]
    if not (torch.is_grad_enabled() and any(is_torch(tensor) and tensor.requires_grad for tensor in tensors)):
        return one_or_tuple(list(_run(provider, operator, arguments).values()))
    if "indices" in operator.results and not arguments["return_indices"]:
        # Indices that only the gradient reads travel twice, so they go in the narrow type.
        indices_dtype = "int32" if arguments["input"].numel() < 2**31 else "int64"
        arguments = arguments | {"return_indices": True, "indices_dtype": indices_dtype}
        return _Differentiated.apply(provider, operator, arguments, *tensors)[0]
    return one_or_tuple(_Differentiated.apply(provider, operator, arguments, *tensors))
