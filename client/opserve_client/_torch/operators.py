"""Each operator as `torch.ops.opserve.<its function's name>`, with its shapes, its gradient and its autocast rule.

Its arguments are its tensors; `sizes`, an `input_shape` or unpooling's `output_size`, which a compiler may make
symbols; its other fields, as a Python literal; and its provider's name. Indices that were not asked for are empty.
"""

import ast
import functools
from collections.abc import Mapping, Sequence
from typing import Any

import torch

from opserve_core.operators import OPERATORS, Operator, averages, depthwise_conv, extremes, max_unpool

from .._arguments import plain_fields
from .._layers import check_channels
from .._providers import provider_named
from .._requests import one_or_tuple
from .running import run
from .shapes import empty_results

_library = torch.library.Library("opserve", "DEF")
_fields_in = functools.lru_cache(1024)(ast.literal_eval)
_AUTOCAST_KEYS = {"cpu": "AutocastCPU", "cuda": "AutocastCUDA"}


def _autocast_dtype(operator: Operator, device_type: str) -> Any:
    """What PyTorch casts its own layer's tensors to, if anything."""
    definition = operator.definition
    if definition is depthwise_conv.DepthwiseConv:
        return torch.get_autocast_dtype(device_type)
    pools_volumes = operator.rank == 3 and issubclass(definition, extremes.Extreme | averages.Average)
    return torch.float32 if device_type == "cpu" and (pools_volumes or definition is max_unpool.MaxUnpool) else None


class TorchOperator:
    def __init__(self, operator: Operator) -> None:
        self.operator = operator
        definition, name = operator.definition, operator.function_name
        self.tensor_names, self.gives_indices = operator.tensors, "indices" in operator.results
        self.sizes_field = "output_size" if definition is max_unpool.MaxUnpool else "input_shape"
        self._name = name
        tensors = [
            f"Tensor{'' if definition.fields()[field].is_required else '?'} {field}" for field in self.tensor_names
        ]
        results = ", ".join(["Tensor"] * len(operator.results))
        schema = f"{name}({', '.join(tensors)}, SymInt[]? sizes, str fields, str ops) -> ({results})"
        _library.define(schema, tags=[torch.Tag.pt2_compliant_tag])
        self._overload = getattr(torch.ops.opserve, name).default
        _library.impl(name, self._compute, "CompositeExplicitAutograd")
        torch.library.register_fake(self._overload, self._describe, lib=_library)
        if definition.gradient:
            torch.library.register_autograd(self._overload, self._backward, setup_context=self._save, lib=_library)
        else:
            torch.library.register_autograd(self._overload, self._refuse_second_derivative, lib=_library)
        for device_type, key in _AUTOCAST_KEYS.items():
            _library.impl(name, functools.partial(self._autocast, device_type), key)

    def dispatch(self, provider_name: str, arguments: Mapping[str, Any]) -> Any:
        """A call through PyTorch's dispatcher. Compilers trace this."""
        tensors = [arguments.get(name) for name in self.tensor_names]
        apart = (*self.tensor_names, self.sizes_field)
        fields = plain_fields(self._name, {name: value for name, value in arguments.items() if name not in apart})
        return self._overload(*tensors, arguments.get(self.sizes_field), repr(fields), provider_name)

    def _arguments_of(self, inputs: Sequence[Any]) -> dict[str, Any]:
        *tensors, sizes, fields, _ = inputs
        given = dict(zip((*self.tensor_names, self.sizes_field), (*tensors, sizes), strict=True))
        arguments = {name: value for name, value in given.items() if value is not None}
        arguments.update(_fields_in(fields))
        if self.gives_indices:
            arguments.setdefault("return_indices", False)
        if channels := arguments.pop("in_channels", None):
            check_channels(self.operator, channels, arguments)
        return arguments

    def _returned(self, results: list[Any]) -> Any:
        if self.gives_indices and len(results) == 1:
            results.append(results[0].new_empty(0, dtype=torch.int64))
        return one_or_tuple(results)

    def _compute(self, *inputs: Any) -> Any:
        return self._returned(run(provider_named(inputs[-1]), self.operator, self._arguments_of(inputs)))

    def _describe(self, *inputs: Any) -> Any:
        return self._returned(list(empty_results(self.operator, self._arguments_of(inputs)).values()))

    def _autocast(self, device_type: str, *inputs: Any) -> Any:
        dtype = _autocast_dtype(self.operator, device_type)

        def cast(value: Any) -> Any:
            is_eligible = torch.is_tensor(value) and value.is_floating_point() and value.dtype != torch.float64
            return value.to(dtype) if dtype and is_eligible else value

        with torch.autocast(device_type, enabled=False):
            return self._overload(*map(cast, inputs))

    @functools.cached_property
    def _gradient(self) -> "TorchOperator":
        assert self.operator.definition.gradient
        return TORCH_OPERATORS[Operator(self.operator.definition.gradient, self.operator.rank).name]

    def _save(self, ctx: Any, inputs: Sequence[Any], output: Any) -> None:
        known, ctx.provider_name = self._arguments_of(inputs), inputs[-1]
        if self.gives_indices:
            if not known["return_indices"]:  # in a graph that was traced without gradients
                output = self.dispatch(ctx.provider_name, known | {"input": inputs[0].detach(), "return_indices": True})
            known["indices"] = output[1]
        known["input_shape"] = list(known["input"].shape)
        ctx.fields = {name: known[name] for name in self._gradient.operator.definition.fields() if name in known}
        ctx.save_for_backward(*(ctx.fields.pop(name, None) for name in self._gradient.tensor_names))

    def _backward(self, ctx: Any, grad_output: Any, *_: Any) -> tuple[Any, ...]:
        saved = dict(zip(self._gradient.tensor_names, ctx.saved_tensors, strict=True))
        results = self._gradient.dispatch(ctx.provider_name, ctx.fields | saved | {"grad_output": grad_output})
        results = results if isinstance(results, tuple) else (results,)
        gradients = dict(zip(self._gradient.operator.results, results, strict=True))
        wanted = zip(self.tensor_names, ctx.needs_input_grad, strict=False)
        return *(gradients[f"grad_{name}"] if is_wanted else None for name, is_wanted in wanted), None, None, None

    def _refuse_second_derivative(self, ctx: Any, *gradients: Any) -> None:
        raise RuntimeError(f"{self._name} has no gradient of its own, so you cannot differentiate twice through it")


TORCH_OPERATORS = {name: TorchOperator(operator) for name, operator in OPERATORS.items()}  # by route
