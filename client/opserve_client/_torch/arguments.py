"""PyTorch's operators take fewer arguments than opserve's functions, and always read a tensor as channels first."""

from collections.abc import Mapping
from typing import Any

import torch

from opserve_core.geometry.data_formats import MOST_COLOURS
from opserve_core.operators import Operator
from opserve_core.operators.averages import Average

from .._arguments import dtype_name
from ..errors import invalid

_EXAMPLE_OF_AN_UNKNOWN_SIZE = 1024
_FIELDS = frozenset(
    {"kernel_size", "stride", "padding", "dilation", "ceil_mode", "count_include_pad", "divisor_override"}
    | {"output_size", "input_shape", "return_indices", "indices_dtype"}
)


def accepted_fields(operator: Operator) -> frozenset[str]:
    """Return the names that the `fields` argument of `torch.ops.opserve` may hold for this operator."""
    own = _FIELDS & operator.definition.fields().keys() | {"data_format", "device"}
    return frozenset(own | {"padding_mode", "in_channels"} if "weight" in operator.tensors else own)


def example_size(size: Any) -> Any:
    """Return the value that a compiler's symbol has in the traced call. Unlike `int`, this leaves the symbol free."""
    if isinstance(size, list | tuple):
        return [example_size(entry) for entry in size]
    if isinstance(size, torch.SymInt):
        return _EXAMPLE_OF_AN_UNKNOWN_SIZE if size.node.hint is None else size.node.hint
    return size


def explicit_arguments(operator: Operator, arguments: Mapping[str, Any]) -> Mapping[str, Any]:
    """Return the arguments, with a `data_format` wherever the functions might take the shape for a colour picture's."""
    first = arguments[operator.tensors[0]]
    if not isinstance(first, torch.Tensor):
        return arguments
    is_float = first.is_floating_point()
    if not is_float and first.dtype in (torch.bool, torch.int64) and issubclass(operator.definition, Average):
        # The functions would give floats, where PyTorch gives a truncated integer or refuses.
        raise invalid(f"{operator.name}: input has dtype {dtype_name(first.dtype)}; convert it to a float", "input")
    if operator.rank != 2 or arguments.get("data_format") is not None:
        return arguments
    if first.ndim == 3:
        return {**arguments, "data_format": "CHW"}
    if first.ndim == 4 and not is_float and example_size(first.shape[-1]) <= MOST_COLOURS:
        return {**arguments, "data_format": "NCHW"}
    return arguments
