"""One call on real tensors, outside autograd."""

import functools
from collections.abc import Mapping
from typing import Any

import torch

from opserve_core.operators import Operator

from .._arrays import as_source, to_torch
from .._providers import Provider
from .shapes import empty_results, layout_for


@functools.cache
def _pytorchs_threads(guest: Any) -> Any:
    return guest.openmp_team(torch._C.__file__, torch.get_num_threads)


def _run_on_gpu(guest: Any, function: Any, operator: Operator, arguments: Mapping[str, Any]) -> list[Any]:
    """The results come from PyTorch's allocator, so that no second pool competes for the GPU's memory."""
    results = empty_results(operator, arguments)
    targets = {"out": tuple(tensor for name, tensor in results.items() if name != "indices")}
    if "indices" in results:
        targets["indices"] = results["indices"]
    tensors = {name: value.detach().resolve_neg() for name, value in arguments.items() if torch.is_tensor(value)}
    device = arguments[operator.tensors[0]].device
    with guest.on_cuda_stream(device.index, torch.cuda.current_stream(device).cuda_stream):
        function(**{**arguments, **tensors, **targets})
    return list(results.values())


def run(provider: Provider, operator: Operator, arguments: Mapping[str, Any]) -> list[Any]:
    """The results that the call asks for."""
    function, guest = provider.function(operator), getattr(provider.ops, "_guest", None)
    first = arguments[operator.tensors[0]]
    if guest and getattr(first, "is_cuda", False):
        return _run_on_gpu(guest, function, operator, arguments)
    on_arrays = dict(arguments)
    for name in operator.tensors:
        if isinstance(tensor := arguments.get(name), torch.Tensor):
            on_arrays[name] = as_source(tensor, operator.name, name)
    if isinstance(first, torch.Tensor) and not first.is_contiguous():
        on_arrays["output_layout"] = layout_for(operator, arguments)
    results = guest.call_on_team(_pytorchs_threads(guest), function, on_arrays) if guest else function(**on_arrays)
    return list(map(to_torch, results)) if isinstance(results, tuple) else [to_torch(results)]
