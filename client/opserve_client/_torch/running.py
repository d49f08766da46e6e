"""This module runs one call on real tensors, outside autograd: through a client, or by a plan in this process."""

import functools
from collections.abc import Mapping
from typing import Any

import torch

from opserve_core.arrays.targets import target_arguments
from opserve_core.operators import Operator
from opserve_core.operators.functions import as_tuple

from .._arrays import as_source, memory_of, to_torch
from .._layers import checked_arguments
from .._providers import Provider
from .shapes import empty_results, layout_for


@functools.cache
def _pytorchs_threads(kernels: Any) -> Any:
    return kernels.openmp_team(torch._C.__file__, torch.get_num_threads)


@functools.cache
def _torch_dtype(dtype: Any) -> Any:
    return getattr(torch, dtype.name)


def _tensors_in(operator: Operator, arguments: Mapping[str, Any]) -> dict[str, Any]:
    return {name: arguments[name] for name in operator.tensors if arguments.get(name) is not None}


def _run_on_gpu(kernels: Any, function: Any, operator: Operator, arguments: Mapping[str, Any]) -> list[Any]:
    """Run on PyTorch's stream, into results from its allocator, so that no second pool competes for the GPU."""
    results = empty_results(operator, arguments)
    tensors = {name: tensor.detach().resolve_neg() for name, tensor in _tensors_in(operator, arguments).items()}
    device = arguments[operator.tensors[0]].device
    with kernels.on_cuda_stream(device.index, torch.cuda.current_stream(device).cuda_stream):
        function(**{**arguments, **tensors, **target_arguments(results)})
    return list(results.values())


def _as_arrays(operator: Operator, arguments: Mapping[str, Any]) -> dict[str, Any]:
    """Return the arguments with arrays in place of tensors, and with the layout that the results are to have."""
    arrays = {
        name: as_source(tensor.detach(), operator.name, name)
        for name, tensor in _tensors_in(operator, arguments).items()
    }
    return {**arguments, **arrays, "output_layout": layout_for(operator, arguments)}


def _run_on_cpu(kernels: Any, provider: Provider, operator: Operator, arguments: Mapping[str, Any]) -> list[Any]:
    """Run on PyTorch's threads. Between a network's other layers the caches are cold, so each line here counts."""
    arrays, options = {}, dict(arguments)
    key: list[Any] = [operator]
    for name in operator.tensors:
        if (tensor := options.pop(name, None)) is not None:
            arrays[name] = array = memory_of(tensor)
            key += name, array.shape, array.strides, array.dtype
    if (plan := kernels.remembered(whole_key := (repr(options), *key))) is None:
        plan = provider.function(operator).plan(**_as_arrays(operator, checked_arguments(operator, arguments)))
        kernels.remember(whole_key, plan)
    results = []
    for name, spec in plan.outputs.items():  # PyTorch allocates them, so that they can be resized as any others can.
        results.append(torch.empty_strided(spec.shape, spec.strides, dtype=_torch_dtype(spec.dtype), device="cpu"))
        arrays[name] = memory_of(results[-1])
    kernels.run_on_team(_pytorchs_threads(kernels), plan, arrays)
    return results


def run(provider: Provider, operator: Operator, arguments: Mapping[str, Any]) -> list[Any]:
    """Return the results that the call asks for."""
    if (kernels := provider.host_framework) is None:
        results = provider.function(operator)(**_as_arrays(operator, checked_arguments(operator, arguments)))
        return [to_torch(result).clone() for result in as_tuple(results)]  # A reply's memory cannot be resized.
    if arguments["input" if "input" in arguments else "grad_output"].is_cuda:
        return _run_on_gpu(kernels, provider.function(operator), operator, checked_arguments(operator, arguments))
    return _run_on_cpu(kernels, provider, operator, arguments)
