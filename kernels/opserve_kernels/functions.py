"""The operators as in-process calls."""

import dataclasses
import sys
from collections.abc import Callable
from typing import Any

from opserve_core.errors import ArgumentError
from opserve_core.operators import Call, Operator
from opserve_core.operators.functions import RANKS, Arguments, AtEachRank, Function, definition_of
from opserve_core.tensors import TensorSpec

from .arrays import as_array
from .caches import SizedCache
from .devices import backend_for, home_of, resolve
from .plans import Plan

CACHED_PLANS_BYTES = 16 << 20

_plans: SizedCache[Plan] = SizedCache(CACHED_PLANS_BYTES)


def _plan(operator: Operator, call: Call, specs: dict[str, Any], device: str) -> Plan:
    return Plan(dataclasses.replace(call, **specs).problem(operator.rank), backend_for(device))


def _run(operator: Operator, call: Call) -> Any:
    arrays = {name: as_array(value, name) for name, value in call.tensors().items()}
    device = resolve(call.device, home_of(next(iter(arrays.values()))))
    options = repr((call.options(), call.output_layout))  # lists cannot be hashed, and True must not pass for 1
    key = (operator, device, options, *[(array.shape, array.dtype, array.strides) for array in arrays.values()])
    if (plan := _plans.get(key)) is None:
        plan = _plan(operator, call, {name: TensorSpec.of(array) for name, array in arrays.items()}, device)
        _plans.put(key, plan, sys.getsizeof(options) + plan._cached_bytes)
    return plan(*arrays.values(), out=call.out, indices=call.indices_target())


class InProcessFunction(Function[Arguments, Any]):
    def plan(self, *args: Arguments.args, **kwargs: Arguments.kwargs) -> Plan:
        """Check a call once, to run it many times.

        Takes the operator's own arguments, less `out` and `indices=`, with a `TensorSpec` or an example array for each
        tensor. With no `device`, the plan runs where the example arrays live, else on the CPU.
        """
        call = self._describe(*args, **kwargs)
        if call.out is not None or call.indices_target() is not None:
            raise ArgumentError(f"{self._operator.name}: give out= and indices= when you call the plan", "out")
        specs, home = {}, "cpu"
        for name, example in call.tensors().items():
            if hasattr(example, "strides") and not isinstance(example, TensorSpec):
                specs[name], home = TensorSpec.of(example), home_of(example)
        return _plan(self._operator, call, specs, resolve(call.device, home))


def at_each_rank(definition: Callable[Arguments, Call]) -> AtEachRank[InProcessFunction[Arguments]]:
    first, second, third = (
        InProcessFunction[Arguments](Operator(definition_of(definition), rank), _run) for rank in RANKS
    )
    return first, second, third
