"""One call on real tensors, outside autograd."""

import functools
from collections.abc import Mapping
from typing import Any

import torch

from opserve_core.operators import Operator
from opserve_core.operators.functions import as_tuple
from opserve_core.targets import target_arguments

from .._arrays import as_source, to_torch
from .._layers import checked_arguments
from .._providers import Provider
from .shapes import empty_results, layout_for


@functools.cache
def _pytorchs_threads(guest: Any) -> Any:
    return guest.openmp_team(torch._C.__file__, torch.get_num_threads)


def _tensors_in(operator: Operator, arguments: Mapping[str, Any]) -> dict[str, Any]:
    return {name: arguments[name] for name in operator.tensors if arguments.get(name) is not None}


def _run_on_gpu(guest: Any, function: Any, operator: Operator, arguments: Mapping[str, Any]) -> list[Any]:
    """The results come from PyTorch's allocator, so that no second pool competes for the GPU's memory."""
    results = empty_results(operator, arguments)
    tensors = {name: tensor.detach().resolve_neg() for name, tensor in _tensors_in(operator, arguments).items()}
    device = arguments[operator.tensors[0]].device
    with guest.on_cuda_stream(device.index, torch.cuda.current_stream(device).cuda_stream):
        function(**{**arguments, **tensors, **target_arguments(results)})
    return list(results.values())


def _as_arrays(operator: Operator, arguments: Mapping[str, Any]) -> dict[str, Any]:
    """With the layout that the results are to have."""
    arrays = {name: as_source(tensor, operator.name, name) for name, tensor in _tensors_in(operator, arguments).items()}
    return {**arguments, **arrays, "output_layout": layout_for(operator, arguments)}


def _run_on_cpu(guest: Any, provider: Provider, operator: Operator, arguments: Mapping[str, Any]) -> Any:
    """Between a network's other layers the caches are cold, and each line here costs microseconds."""
    arrays = {}
    key: list[Any] = [operator]
    options: list[Any] = []
    tensor_names = operator.tensors
    for name, value in arguments.items():
        if name in tensor_names and value is not None:
            try:
                arrays[name] = array = value.numpy()
            except (TypeError, RuntimeError):
                arrays[name] = array = as_source(value, operator.name, name)
            key += name, array.shape, array.strides, array.dtype
        else:
            options += name, value
    if (plan := guest.remembered(whole_key := (repr(options), *key))) is None:
        plan = provider.function(operator).plan(**_as_arrays(operator, checked_arguments(operator, arguments)))
        guest.remember(whole_key, plan)
    return guest.run_on_team(_pytorchs_threads(guest), plan, arrays)


def run(provider: Provider, operator: Operator, arguments: Mapping[str, Any]) -> list[Any]:
    """The results that the call asks for."""
    if (guest := provider.guest) is None:
        results = provider.function(operator)(**_as_arrays(operator, checked_arguments(operator, arguments)))
    elif arguments["input" if "input" in arguments else "grad_output"].is_cuda:
        return _run_on_gpu(guest, provider.function(operator), operator, checked_arguments(operator, arguments))
    else:
        results = _run_on_cpu(guest, provider, operator, arguments)
    return list(map(to_torch, as_tuple(results)))
