"""This module works out a call's results by the core's rules, from sizes that may be a compiler's symbols."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch

from opserve_core.arguments import per_axis
from opserve_core.arrays.dtypes import DTYPES
from opserve_core.arrays.specs import Layout, TensorSpec, is_channels_last
from opserve_core.errors import ArgumentError
from opserve_core.geometry.data_formats import channels_first
from opserve_core.geometry.windows import count_same_windows, count_windows, stride_or_kernel
from opserve_core.operators import Operator
from opserve_core.operators.problem import Family, Problem, is_parameter

from .._arguments import dtype_name
from .arguments import example_size, explicit_arguments


def _spec_of(tensor: Any, field: str) -> TensorSpec:
    if (name := dtype_name(tensor.dtype)) not in DTYPES:
        raise ArgumentError(f"{field} has dtype {name}; convert it to one of {', '.join(DTYPES)}", field)
    return TensorSpec(example_size(tensor.shape), DTYPES[name], example_size(tensor.stride()))


def layout_for(operator: Operator, arguments: Mapping[str, Any]) -> Layout:
    """Return the results' layout. Like PyTorch, this keeps channels-last only in batches of planes and volumes."""
    if arguments.get("data_format") is not None:
        return "row_major"
    model = arguments[operator.tensors[0]]
    if operator.rank == 1 or model.ndim != operator.rank + 2:
        return "row_major"
    spec = TensorSpec(example_size(model.shape), strides=example_size(model.stride()))
    return "channels_last" if is_channels_last(channels_first(operator.rank).volume(spec)) else "row_major"


def laid_out(operator: Operator, arguments: Mapping[str, Any], results: list[Any]) -> list[Any]:
    """Restore the layout of results that are row-major only because `explicit_arguments` named their axes."""
    if results[0].ndim != 4 or layout_for(operator, arguments) != "channels_last":
        return results
    return [result.contiguous(memory_format=torch.channels_last) for result in results]


def _problem_of(operator: Operator, arguments: Mapping[str, Any]) -> Problem:
    examples = {
        name: _spec_of(value, name) if isinstance(value, torch.Tensor) else example_size(value)
        for name, value in arguments.items()
    }
    return operator.problem(**examples, output_layout=layout_for(operator, arguments))


def _output_sizes(problem: Problem, arguments: Mapping[str, Any]) -> Sequence[Any]:
    """Return the sizes of a forward operator's output along the spatial axes."""
    spatial_part, asked = problem.data_format.spatial_part, arguments.get("output_size")
    sizes, examples = spatial_part(arguments["input"].shape), spatial_part(problem.outputs["output"].shape)
    if problem.family is Family.UNPOOLING:
        if asked is not None:
            return list(asked if len(asked) == problem.rank else spatial_part(asked))
        steps = stride_or_kernel(arguments.get("stride"), per_axis(arguments["kernel_size"], "kernel_size", len(sizes)))
        return [
            out + (size - example_size(size)) * step for size, out, step in zip(sizes, examples, steps, strict=True)
        ]
    if asked is not None:
        entries = asked if isinstance(asked, list | tuple) and len(asked) == len(sizes) else examples
        return [size if entry is None else out for size, out, entry in zip(sizes, examples, entries, strict=True)]
    along = zip(sizes, problem.axes[-problem.rank :], strict=True)
    if str(arguments.get("padding")).lower() == "same":
        return [count_same_windows(size, axis) for size, axis in along]
    return [count_windows(size, axis, bool(arguments.get("ceil_mode"))) for size, axis in along]


def _shape_of(name: str, problem: Problem, arguments: Mapping[str, Any]) -> Sequence[Any]:
    weight = arguments.get("weight")
    if is_parameter(name):
        return tuple(arguments["weight"].shape[: len(problem.outputs[name].shape)])
    if "input_shape" in arguments:
        return tuple(arguments["input_shape"])
    if name == "grad_input":
        return tuple(arguments["input" if "input" in arguments else "indices"].shape)
    channels = None if weight is None else weight.shape[0]
    return problem.data_format.resized(arguments["input"].shape, _output_sizes(problem, arguments), channels)


def empty_results(operator: Operator, arguments: Mapping[str, Any]) -> dict[str, Any]:
    """Return uninitialised results by name, on the first tensor's device. A bad argument raises `ArgumentError`."""
    explicit = explicit_arguments(operator, arguments)
    problem, device = _problem_of(operator, explicit), arguments[operator.tensors[0]].device
    results = {}
    for name, spec in problem.outputs.items():
        slowest_first = sorted(range(len(spec.shape)), key=lambda axis: (-spec.strides[axis], spec.shape[axis] == 1))
        shape, dtype = _shape_of(name, problem, arguments), getattr(torch, spec.dtype.name)
        results[name] = torch.empty_permuted(shape, slowest_first, dtype=dtype, device=device)
    return (
        results
        if explicit is arguments
        else dict(zip(results, laid_out(operator, arguments, [*results.values()]), strict=True))
    )
