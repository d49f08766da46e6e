"""This module has the operators as functions that run in this process."""

from collections.abc import Callable
from operator import attrgetter
from typing import Any, Protocol, TypeAlias

import numpy as np
from numpy.typing import NDArray

from opserve_core.arrays.specs import TensorSpec
from opserve_core.arrays.targets import targets_of_call
from opserve_core.errors import ArgumentError, error_context
from opserve_core.graph import Graph
from opserve_core.operators import Call, Operator
from opserve_core.operators.functions import (
    RANKS,
    Arguments,
    AtEachRank,
    Function,
    FunctionWithIndices,
    Result,
    WithIndices,
    WithoutIndices,
    definition_of,
    one_or_tuple,
)

from .arrays import as_array, as_footprint, is_foreign
from .devices import home_of
from .executor import cache_key, new_plan, run_graph, with_plain_footprints
from .plans import Plan, cached_plans

_One: TypeAlias = NDArray[Any]


class InProcessFunction(Function[Arguments, Result]):
    def __init__(self, operator: Operator) -> None:
        super().__init__(operator, self._check_and_run)
        self._tensor_names = operator.definition.tensor_names()
        self._options_of = attrgetter(*operator.definition.option_names(), "output_layout", "device")

    def __call__(self, *args: Arguments.args, **kwargs: Arguments.kwargs) -> Result:
        # A call like an earlier one, on NumPy's own arrays, finds that one's plan and is not checked again.
        call = self._describe(args, kwargs)
        given, arrays, key = vars(call), {}, self._key(call)
        for name in self._tensor_names:
            if type(array := given[name]) is np.ndarray:
                arrays[name] = array
                key += name, array.shape, array.dtype, array.strides, "cpu"
            elif array is not None:
                return self._check_and_run(self._operator, call)
        plan = cached_plans.get(key)
        if plan is not None and plan._is_on_host and call.indices_target() is None:
            if call.out is None:
                return plan._run_on_host(arrays)  # type: ignore[no-any-return]
            if plan._run_on_host_into(arrays, call.out):
                return call.out  # type: ignore[return-value]
        return self._check_and_run(self._operator, call)

    def _key(self, call: Call) -> tuple[Any, ...]:
        """Return the part of the plan cache's key that comes from the operator and its options."""
        if getattr(call, "footprint", None) is not None:
            vars(call)["footprint"] = as_footprint(vars(call)["footprint"])
        return *cache_key(self._options_of(call)), self

    def _check_and_run(self, operator: Operator, call: Call) -> Result:
        graph = Graph.of_call(operator, call)
        with error_context(operator.name):
            targets = targets_of_call(graph.outputs, call.out, call.indices_target())
        results = run_graph(graph, call.tensors(), targets, self._key(call))
        result: Result = one_or_tuple([results[name] for name in graph.outputs])
        return result

    def plan(self, *args: Arguments.args, **kwargs: Arguments.kwargs) -> Plan:
        """Check a call once, to run it many times.

        It takes the operator's own arguments, less `out` and `indices=`, with a `TensorSpec` or an example array for
        each tensor. With no `device`, the plan runs where the example arrays live, or else on the CPU.
        """
        call = self._describe(args, kwargs)
        if call.out is not None or call.indices_target() is not None:
            raise ArgumentError(f"{self._operator.name}: give out= and indices= when you call the plan", "out")
        specs, home = call.tensors(), "cpu"
        for name, example in specs.items():
            example = as_array(example, name) if is_foreign(example) else example
            if hasattr(example, "strides") and not isinstance(example, TensorSpec):
                specs[name], home = TensorSpec.of(example), home_of(example)
        return new_plan(with_plain_footprints(Graph.of_call(self._operator, call)), specs, home)


class _FunctionWithIndices(
    FunctionWithIndices[WithoutIndices, WithIndices, Arguments, _One, tuple[_One, _One]],
    Protocol[WithoutIndices, WithIndices, Arguments],
):
    """This is how a type checker sees an `InProcessFunction` that takes `return_indices`."""

    def plan(self, *args: Arguments.args, **kwargs: Arguments.kwargs) -> Plan: ...


def _at_each_rank(definition: Callable[..., Call]) -> Any:
    return tuple(InProcessFunction[..., Any](Operator(definition_of(definition), rank)) for rank in RANKS)


# These three make an operator's functions for ranks 1 to 3. They differ only in what they tell a type checker.


def one_result(definition: Callable[Arguments, Call]) -> AtEachRank[InProcessFunction[Arguments, _One]]:
    return _at_each_rank(definition)  # type: ignore[no-any-return]


def three_results(
    definition: Callable[Arguments, Call],
) -> AtEachRank[InProcessFunction[Arguments, tuple[_One, _One, _One]]]:
    return _at_each_rank(definition)  # type: ignore[no-any-return]


def optional_indices(
    without: Callable[WithoutIndices, Call], with_them: Callable[WithIndices, Call], either: Callable[Arguments, Call]
) -> AtEachRank[_FunctionWithIndices[WithoutIndices, WithIndices, Arguments]]:
    return _at_each_rank(either)  # type: ignore[no-any-return]
