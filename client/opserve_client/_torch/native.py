"""This module computes each operator with PyTorch's own, for the calls that our kernels do not serve."""

from collections.abc import Mapping
from typing import Any

import torch
from torch.nn import functional

from opserve_core.arguments import per_axis
from opserve_core.operators import Operator, averages, extremes, max_unpool
from opserve_core.operators.depthwise_conv import DepthwiseConv, DepthwiseConvBackward
from opserve_core.operators.functions import as_tuple

from .._layers import checked_arguments


def _convolve(rank: int, input: Any, weight: Any, bias: Any = None, **window: Any) -> Any:
    stride, padding, dilation = window.get("stride", 1), window.get("padding", 0), window.get("dilation", 1)
    if (mode := window.get("padding_mode", "zeros")) != "zeros" and padding != "valid":
        if padding == "same":
            steps = per_axis(dilation, "dilation", rank)
            totals = [step * (taps - 1) for step, taps in zip(steps, weight.shape[2:], strict=True)]
        else:
            totals = [2 * cells for cells in per_axis(padding, "padding", rank)]
        sides = [cells for total in reversed(totals) for cells in (total // 2, total - total // 2)]
        input, padding = functional.pad(input, sides, mode), 0
    return getattr(functional, f"conv{rank}d")(input, weight, bias, stride, padding, dilation, input.shape[-rank - 1])


def _pool(name: str, input: Any, **window: Any) -> tuple[Any, ...]:
    indices_dtype = getattr(torch, window.pop("indices_dtype", "int64"))
    if "min_" in name:
        reverse = torch.neg if input.is_floating_point() else torch.bitwise_not  # negating an integer may wrap
        output, *indices = as_tuple(getattr(functional, name.replace("min_", "max_"))(reverse(input), **window))
        output = reverse(output)
    else:
        output, *indices = as_tuple(getattr(functional, name)(input, **window))
    return output, *(each.to(indices_dtype) for each in indices)


def _gradients(operator: Operator, grad_output: Any, **arguments: Any) -> tuple[Any, ...]:
    definition, rank, shape = operator.definition, operator.rank, arguments.pop("input_shape", None)

    def flat(tensor: Any) -> Any:
        return tensor.reshape(*tensor.shape[:-rank], tensor.shape[-rank:].numel())

    if definition is DepthwiseConvBackward:
        input, weight = arguments.pop("input"), arguments.pop("weight")
        primals = input, weight, weight.new_zeros(len(weight))
        return tuple(torch.func.vjp(lambda *tensors: _convolve(rank, *tensors, **arguments), *primals)[1](grad_output))
    if issubclass(definition, averages.AverageBackward):
        name = operator.function_name.removesuffix("_backward")
        if name.startswith("adaptive"):
            arguments["output_size"] = grad_output.shape[-rank:]
        anywhere = torch.zeros(shape, dtype=grad_output.dtype, device=grad_output.device)  # an average is linear
        return tuple(torch.func.vjp(lambda input: _pool(name, input, **arguments)[0], anywhere)[1](grad_output))
    indices = arguments["indices"].long()
    if issubclass(definition, extremes.ExtremeBackward):
        return (flat(grad_output.new_zeros(shape)).scatter_add(-1, flat(indices), flat(grad_output)).view(shape),)
    return (flat(grad_output).gather(-1, flat(indices)).view(indices.shape),)


def run_natively(operator: Operator, arguments: Mapping[str, Any]) -> list[Any]:
    """Return the results that the call asks for."""
    given = {name: value for name, value in checked_arguments(operator, arguments).items() if value is not None}
    if "data_format" in given:
        raise NotImplementedError(f"{operator.function_name}: this use needs PyTorch's axes; drop data_format")
    if "grad_output" in given:
        return list(_gradients(operator, **given))
    if operator.definition is DepthwiseConv:
        return [_convolve(operator.rank, **given)]
    if operator.definition is max_unpool.MaxUnpool:
        given["indices"] = given["indices"].long()
    return list(_pool(operator.function_name, **given))
