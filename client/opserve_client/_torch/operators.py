"""This module registers each operator as `torch.ops.opserve.<function>`, with its shapes, gradient and autocast rule.

An operator's arguments are, in order:

- its tensors;
- `sizes`, which is an `input_shape` or unpooling's `output_size`, and whose entries a compiler may make symbols;
- `fields`, which holds its other arguments as a Python literal;
- `ops`, which is its provider's name.

Indices that were not asked for are returned empty. Saved programs depend on these schemas, so they must not change.
"""

import ast
import functools
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch._library import autograd

from opserve_core.operators import OPERATORS, Operator, averages, depthwise_conv, extremes, max_unpool
from opserve_core.operators.functions import as_tuple

from .._arguments import plain_fields
from .._layers import checked_arguments
from .._providers import Provider, keep_for_graphs, provider_named
from ..errors import invalid
from .arguments import accepted_fields, explicit_arguments
from .eager import is_plain, is_transformed, needs_gradients
from .native import run_natively
from .running import run
from .shapes import empty_results, laid_out

_library = torch.library.Library("opserve", "DEF")
_fields_in = functools.lru_cache(1024)(ast.literal_eval)
_AUTOCAST_KEYS = {"cpu": "AutocastCPU", "cuda": "AutocastCUDA"}
_NATIVE_KEYS = ("FuncTorchDynamicLayerFrontMode", "Batched", "ZeroTensor")  # torch.func, batched and zero gradients


def _autocast_dtype(operator: Operator, device_type: str) -> Any:
    """Return the dtype to which autocast converts the tensors of PyTorch's own layer, or None."""
    definition = operator.definition
    if definition is depthwise_conv.DepthwiseConv:
        return torch.get_autocast_dtype(device_type)
    pools_volumes = operator.rank == 3 and issubclass(definition, extremes.Extreme | averages.Average)
    return torch.float32 if device_type == "cpu" and (pools_volumes or definition is max_unpool.MaxUnpool) else None


def _run(provider: Provider, operator: Operator, arguments: Mapping[str, Any]) -> list[Any]:
    """Run a call on real tensors, which are read as PyTorch reads them, and return the results that it asks for."""
    explicit = explicit_arguments(operator, arguments)
    results = run(provider, operator, explicit)
    return results if explicit is arguments else laid_out(operator, arguments, results)


class TorchOperator:
    """This registers one operator with PyTorch, and calls it."""

    def __init__(self, operator: Operator) -> None:
        self.operator = operator
        definition, name = operator.definition, operator.function_name
        self.tensor_names, self.gives_indices = operator.tensors, "indices" in operator.results
        self._sizes_field = "output_size" if definition is max_unpool.MaxUnpool else "input_shape"
        self._name, self._has_gradient = name, definition.gradient is not None
        self._accepted_fields = accepted_fields(operator)
        fields = definition.fields()
        tensors = [f"Tensor {field}" if fields[field].is_required else f"Tensor? {field}" for field in operator.tensors]
        results = ", ".join(["Tensor"] * len(operator.results))
        schema = f"{name}({', '.join(tensors)}, SymInt[]? sizes, str fields, str ops) -> ({results})"
        # An operator that takes indices waits for its CUDA stream, in order to check them.
        waits = [torch.Tag.cudagraph_unsafe] if "indices" in operator.tensors else []
        _library.define(schema, tags=[torch.Tag.pt2_compliant_tag, *waits])
        self._overload = getattr(torch.ops.opserve, name).default
        _library.impl(name, self._compute, "CompositeExplicitAutograd")
        torch.library.register_fake(self._overload, self._describe, lib=_library)
        # torch.library.register_autograd does the same, but its kernel would silently drop a forward-mode tangent.
        self._reverse_mode = autograd.make_autograd_impl(
            self._overload, autograd.Info(self._backward, self._set_up_context)
        )
        _library.impl(name, self._autograd, "Autograd", with_keyset=True)
        for key in _NATIVE_KEYS:
            _library.impl(name, self._compute_natively, key)
        for device_type, key in _AUTOCAST_KEYS.items():
            _library.impl(name, functools.partial(self._autocast, device_type), key)

    def call(self, provider: Provider, arguments: dict[str, Any]) -> Any:
        """Return the results that were asked for. Compilers trace this method."""
        tensors = [arguments.get(name) for name in self.tensor_names]
        is_direct = not (torch.compiler.is_compiling() or torch._C._is_any_autocast_enabled()) and is_plain(tensors)
        return self.call_checked(provider, arguments, tensors, is_direct)

    def call_checked(self, provider: Provider, arguments: dict[str, Any], tensors: list[Any], is_direct: bool) -> Any:
        """Finish `call`. A direct call skips PyTorch's dispatcher, which costs more than a small layer does."""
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
            results = _run(provider, self.operator, arguments)
        return results[0] if hides_indices or len(results) == 1 else tuple(results)

    def _dispatch(self, provider_name: str, arguments: Mapping[str, Any]) -> Any:
        if torch.jit.is_tracing() and arguments.get(self._sizes_field) is not None:
            raise invalid(f"torch.jit.trace would freeze {self._sizes_field}; use torch.export", self._sizes_field)
        tensors = [arguments.get(name) for name in self.tensor_names]
        if not (torch.compiler.is_compiling() or is_plain(tensors)):  # a tracer may be recording the name
            keep_for_graphs(provider_name)
        apart = (*self.tensor_names, self._sizes_field)
        fields = plain_fields(self._name, {name: value for name, value in arguments.items() if name not in apart})
        return self._overload(*tensors, arguments.get(self._sizes_field), repr(fields), provider_name)

    def _arguments_of(self, inputs: Sequence[Any]) -> dict[str, Any]:
        *tensors, sizes, fields, _ = inputs
        given = dict(zip((*self.tensor_names, self._sizes_field), (*tensors, sizes), strict=True))
        arguments = {name: value for name, value in given.items() if value is not None}
        arguments.update(_fields_in(fields))
        if field := min(arguments.keys() - self._accepted_fields - {*self.tensor_names}, default=None):
            raise invalid(f"torch.ops.opserve.{self._name} takes no {field}; call the function itself", field)
        if self.gives_indices:
            arguments.setdefault("return_indices", False)
        return arguments

    def _returned(self, results: list[Any]) -> Any:
        if self.gives_indices and len(results) == 1:
            results.append(results[0].new_empty(0, dtype=torch.int64))
        return results[0] if len(results) == 1 else tuple(results)

    def _compute(self, *inputs: Any) -> Any:
        with torch.no_grad():  # autograd has already recorded the call, but the tensors still ask for gradients
            return self._returned(_run(provider_named(inputs[-1]), self.operator, self._arguments_of(inputs)))

    def _describe(self, *inputs: Any) -> Any:
        """Return results without values, for a compiler or an exporter that is making a graph."""
        keep_for_graphs(inputs[-1])
        arguments = checked_arguments(self.operator, self._arguments_of(inputs))
        return self._returned(list(empty_results(self.operator, arguments).values()))

    def _compute_natively(self, *inputs: Any) -> Any:
        return self._returned(run_natively(self.operator, self._arguments_of(inputs)))

    def _autograd(self, keys: Any, *inputs: Any) -> Any:
        """Use our kernels for first derivatives in reverse mode, and PyTorch's for the others and for ONNX."""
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
        """Return a gradient, or None, for each of the call's tensors."""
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
    """This records a direct call for autograd, with the gradient that the registered operator has."""

    @staticmethod
    def forward(ctx: Any, target: TorchOperator, provider: Provider, arguments: dict[str, Any], *_: Any) -> Any:
        """Run the call. Its tensors are passed a second time, because autograd does not look inside a dict."""
        results, ctx.target = _run(provider, target.operator, arguments), target
        target.save_for_gradients(ctx, provider, arguments, results)
        ctx.set_materialize_grads(False)  # or the indices would be given a gradient of zeros
        return tuple(results)

    @staticmethod
    def backward(ctx: Any, grad_output: Any, *_: Any) -> Any:
        return None, None, None, *ctx.target.gradients(ctx, grad_output, ctx.needs_input_grad[3:])


# Only the operators that have a gradient, and those gradients, are registered. Medians, for example, are not.
_GRADIENTS = {operator.definition.gradient for operator in OPERATORS.values()}
TORCH_OPERATORS = {
    route: TorchOperator(operator)
    for route, operator in OPERATORS.items()
    if operator.definition.gradient or operator.definition in _GRADIENTS
}
