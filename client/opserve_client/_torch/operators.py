"""Each operator as `torch.ops.opserve.<its function's name>`, with its shapes, its gradient and its autocast rule.

Its arguments are its tensors; `sizes`, an `input_shape` or unpooling's `output_size`, which a compiler may make
symbols; its other fields, as a Python literal; and its provider's name. Indices that were not asked for are empty.
"""

import ast
import dataclasses
import functools
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch._library import autograd

from opserve_core.operators import OPERATORS, Call, Operator, averages, depthwise_conv, extremes, max_unpool, ranks
from opserve_core.operators.call import CallWithAxes
from opserve_core.operators.functions import as_tuple
from opserve_core.operators.pooling import StridedPooling

from .._arguments import plain_fields
from .._layers import checked_arguments
from .._providers import Provider, provider_named
from .._requests import one_or_tuple
from ..errors import invalid
from .eager import is_plain, is_transformed, needs_gradients
from .native import run_natively
from .running import run
from .shapes import empty_results

_library = torch.library.Library("opserve", "DEF")
_fields_in = functools.lru_cache(1024)(ast.literal_eval)
_AUTOCAST_KEYS = {"cpu": "AutocastCPU", "cuda": "AutocastCUDA"}
_NATIVE_KEYS = ("FuncTorchDynamicLayerFrontMode", "Batched", "ZeroTensor")  # torch.func, batched and zero gradients
# Pooling has PyTorch's arguments in PyTorch's places, and its own by keyword.
_BEYOND_PYTORCH = {field.name for field in dataclasses.fields(StridedPooling) if field.kw_only} - {
    field.name for field in dataclasses.fields(Call)
}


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
        self._sizes_field = "output_size" if definition is max_unpool.MaxUnpool else "input_shape"
        self._name, self._has_gradient = name, definition.gradient is not None
        self._untaken_fields = _BEYOND_PYTORCH if issubclass(definition, CallWithAxes) else set()
        fields = definition.fields()
        tensors = [f"Tensor {field}" if fields[field].is_required else f"Tensor? {field}" for field in operator.tensors]
        results = ", ".join(["Tensor"] * len(operator.results))
        schema = f"{name}({', '.join(tensors)}, SymInt[]? sizes, str fields, str ops) -> ({results})"
        waits = [torch.Tag.cudagraph_unsafe] if "indices" in operator.tensors else []  # for its stream, to check them
        _library.define(schema, tags=[torch.Tag.pt2_compliant_tag, *waits])
        self._overload = getattr(torch.ops.opserve, name).default
        _library.impl(name, self._compute, "CompositeExplicitAutograd")
        torch.library.register_fake(self._overload, self._describe, lib=_library)
        # What torch.library.register_autograd does, but its kernel would drop a tangent without a word.
        self._reverse_mode = autograd.make_autograd_impl(
            self._overload, autograd.Info(self._backward, self._set_up_context)
        )
        _library.impl(name, self._autograd, "Autograd", with_keyset=True)
        for key in _NATIVE_KEYS:
            _library.impl(name, self._compute_natively, key)
        for device_type, key in _AUTOCAST_KEYS.items():
            _library.impl(name, functools.partial(self._autocast, device_type), key)

    def call(self, provider: Provider, arguments: dict[str, Any]) -> Any:
        """Gives the results that were asked for. Compilers trace this."""
        tensors = [arguments.get(name) for name in self.tensor_names]
        is_direct = not (torch.compiler.is_compiling() or torch._C._is_any_autocast_enabled()) and is_plain(tensors)
        return self.call_checked(provider, arguments, tensors, is_direct)

    def call_checked(self, provider: Provider, arguments: dict[str, Any], tensors: list[Any], is_direct: bool) -> Any:
        """A direct call skips the dispatcher, which costs more than a small layer does."""
        is_recorded = needs_gradients(tensors)
        hides_indices = self.gives_indices and not arguments["return_indices"]
        if hides_indices and is_recorded:
            # Indices that only the gradient reads are kept, and may travel twice, so they go in the narrow type.
            narrowest = "int32" if arguments["input"].numel() < 2**31 else "int64"
            arguments = arguments | {"return_indices": True, "indices_dtype": narrowest}
        if not is_direct or (is_recorded and not self._has_gradient):
            results = self._dispatch(provider.name, arguments)
            return results[0] if hides_indices else results
        if is_recorded:
            results = _Recorded.apply(self, provider, arguments, *tensors)
        else:
            results = run(provider, self.operator, arguments)
        return results[0] if hides_indices or len(results) == 1 else tuple(results)

    def _dispatch(self, provider_name: str, arguments: Mapping[str, Any]) -> Any:
        if torch.jit.is_tracing() and arguments.get(self._sizes_field) is not None:
            raise invalid(f"torch.jit.trace would freeze {self._sizes_field}; use torch.export", self._sizes_field)
        tensors = [arguments.get(name) for name in self.tensor_names]
        apart = (*self.tensor_names, self._sizes_field)
        fields = plain_fields(self._name, {name: value for name, value in arguments.items() if name not in apart})
        return self._overload(*tensors, arguments.get(self._sizes_field), repr(fields), provider_name)

    def _arguments_of(self, inputs: Sequence[Any]) -> dict[str, Any]:
        *tensors, sizes, fields, _ = inputs
        given = dict(zip((*self.tensor_names, self._sizes_field), (*tensors, sizes), strict=True))
        arguments = {name: value for name, value in given.items() if value is not None}
        arguments.update(_fields_in(fields))
        if field := min(self._untaken_fields & arguments.keys(), default=None):
            raise invalid(f"torch.ops.opserve.{self._name} takes no {field}; call the function itself", field)
        if self.gives_indices:
            arguments.setdefault("return_indices", False)
        return arguments

    def _returned(self, results: list[Any]) -> Any:
        if self.gives_indices and len(results) == 1:
            results.append(results[0].new_empty(0, dtype=torch.int64))
        return one_or_tuple(results)

    def _compute(self, *inputs: Any) -> Any:
        return self._returned(run(provider_named(inputs[-1]), self.operator, self._arguments_of(inputs)))

    def _describe(self, *inputs: Any) -> Any:
        arguments = checked_arguments(self.operator, self._arguments_of(inputs))
        return self._returned(list(empty_results(self.operator, arguments).values()))

    def _compute_natively(self, *inputs: Any) -> Any:
        return self._returned(run_natively(self.operator, self._arguments_of(inputs)))

    def _autograd(self, keys: Any, *inputs: Any) -> Any:
        """Our kernels give first derivatives in reverse mode. PyTorch's give the rest, and all that ONNX exports."""
        if is_transformed() or torch.onnx.is_in_onnx_export() or (not self._has_gradient and needs_gradients(inputs)):
            return self._compute_natively(*inputs)
        return self._reverse_mode(keys, *inputs)

    def _autocast(self, device_type: str, *inputs: Any) -> Any:
        # An integer image's weight must stay float32.
        dtype = _autocast_dtype(self.operator, device_type) if inputs[0].is_floating_point() else None

        def cast(value: Any) -> Any:
            is_eligible = torch.is_tensor(value) and value.is_floating_point() and value.dtype != torch.float64
            return value.to(dtype) if dtype and is_eligible else value

        with torch.autocast(device_type, enabled=False):
            return self._overload(*map(cast, inputs))

    @functools.cached_property
    def _gradient(self) -> "TorchOperator":
        assert self.operator.definition.gradient
        return TORCH_OPERATORS[Operator(self.operator.definition.gradient, self.operator.rank).name]

    def save_for_gradients(self, ctx: Any, provider: Provider, arguments: Mapping[str, Any], results: Any) -> None:
        known = {**arguments, "input_shape": list(arguments["input"].shape)}
        if self.gives_indices:
            known["indices"] = results[1]
        ctx.provider = provider
        ctx.fields = {name: known[name] for name in self._gradient.operator.definition.fields() if name in known}
        ctx.save_for_backward(*(ctx.fields.pop(name, None) for name in self._gradient.tensor_names))

    def gradients(self, ctx: Any, grad_output: Any, are_wanted: Sequence[bool]) -> list[Any]:
        """One for each tensor."""
        if grad_output is None:
            return [None] * len(self.tensor_names)
        saved = dict(zip(self._gradient.tensor_names, ctx.saved_tensors, strict=True))
        results = self._gradient.call(ctx.provider, ctx.fields | saved | {"grad_output": grad_output})
        found = dict(zip(self._gradient.operator.results, as_tuple(results), strict=True))
        wanted = zip(self.tensor_names, are_wanted, strict=False)
        return [found[f"grad_{name}"] if is_wanted else None for name, is_wanted in wanted]

    def _set_up_context(self, ctx: Any, inputs: Sequence[Any], output: Any) -> None:
        arguments, provider = self._arguments_of(inputs), provider_named(inputs[-1])
        if self.gives_indices and not arguments["return_indices"]:  # in a graph that was traced without gradients
            output = self.call(provider, arguments | {"input": inputs[0].detach(), "return_indices": True})
        self.save_for_gradients(ctx, provider, arguments, output)

    def _backward(self, ctx: Any, grad_output: Any, *_: Any) -> tuple[Any, ...]:
        return *self.gradients(ctx, grad_output, ctx.needs_input_grad), None, None, None


class _Recorded(torch.autograd.Function):  # type: ignore[misc]
    """The same gradient, without the dispatcher."""

    @staticmethod
    def forward(ctx: Any, target: TorchOperator, provider: Provider, arguments: dict[str, Any], *_: Any) -> Any:
        """It is also given the tensors, since autograd does not look inside a map."""
        results, ctx.target = run(provider, target.operator, arguments), target
        target.save_for_gradients(ctx, provider, arguments, results)
        ctx.set_materialize_grads(False)  # or the indices would be given a gradient of zeros
        return tuple(results)

    @staticmethod
    def backward(ctx: Any, grad_output: Any, *_: Any) -> Any:
        return None, None, None, *ctx.target.gradients(ctx, grad_output, ctx.needs_input_grad[3:])


TORCH_OPERATORS = {  # by route. Medians and modes have no layers
    name: TorchOperator(operator)
    for name, operator in OPERATORS.items()
    if not issubclass(operator.definition, ranks.MedianPool)
}
