"""The operators as in-process calls."""

import dataclasses
import pickle
from collections.abc import Callable
from operator import attrgetter
from typing import Any

import numpy as np

from opserve_core.arrays.plain_values import reading, to_numpy
from opserve_core.arrays.specs import Array, TensorSpec
from opserve_core.errors import ArgumentError
from opserve_core.operators import Call, Operator
from opserve_core.operators.functions import RANKS, Arguments, AtEachRank, Function, definition_of

from .arrays import as_array, is_foreign
from .devices import backend_for, home_of, resolve
from .plans import Plan, cached_plans, remember

_SELF_CONTAINED = (type(None), str, list, tuple, np.ndarray)


class InProcessFunction(Function[Arguments, Any]):
    def __init__(self, operator: Operator) -> None:
        super().__init__(operator, self._check_and_run)
        self._tensor_names = operator.definition.tensor_names()
        self._options_of = attrgetter(*operator.definition.option_names(), "output_layout", "device")

    def __call__(self, *args: Arguments.args, **kwargs: Arguments.kwargs) -> Any:
        """A call like an earlier one, on NumPy's own arrays, has been checked. It takes a few microseconds."""
        call = self._describe(*args, **kwargs)
        given, arrays, key = vars(call), {}, self._key(call)
        for name in self._tensor_names:
            if type(array := given[name]) is np.ndarray:
                arrays[name] = array
                key += name, array.shape, array.dtype, array.strides, "cpu"
            elif array is not None:
                return self._check_and_run(self._operator, call)
        plan = cached_plans.get(key)
        if plan is None or not plan._is_on_host or call.out is not None or call.indices_target() is not None:
            return self._check_and_run(self._operator, call)
        return plan._run_on_host(arrays)

    def _key(self, call: Call) -> tuple[Any, ...]:
        """Its start, to which each tensor's layout is added.

        The options are pickled, because lists cannot be hashed, True equals 1, and an array's repr leaves out values.
        """
        if not isinstance(footprint := getattr(call, "footprint", None), _SELF_CONTAINED):
            with reading("footprint", "is not an array of booleans"):
                vars(call)["footprint"] = to_numpy(footprint, "footprint")  # a stored array is pickled as its path
        try:
            return pickle.dumps(self._options_of(call)), self
        except (pickle.PicklingError, TypeError, AttributeError):
            return object(), self  # like no other call

    def _check_and_run(self, operator: Operator, call: Call) -> Any:
        arrays: dict[str, Array] = {name: as_array(value, name) for name, value in call.tensors().items()}
        key = self._key(call)
        for name, array in arrays.items():
            key += name, array.shape, array.dtype, array.strides, home_of(array)
        if (plan := cached_plans.get(key)) is None:
            specs = {name: TensorSpec.of(array) for name, array in arrays.items()}
            plan = self._plan(call, specs, home_of(next(iter(arrays.values()))))
            remember(key, plan)
        return plan(*arrays.values(), out=call.out, indices=call.indices_target())

    def _plan(self, call: Call, specs: dict[str, Any], home: str) -> Plan:
        device = resolve(call.device, home)
        return Plan(dataclasses.replace(call, **specs).problem(self._operator.rank), backend_for(device))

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
            example = as_array(example, name) if is_foreign(example) else example
            if hasattr(example, "strides") and not isinstance(example, TensorSpec):
                specs[name], home = TensorSpec.of(example), home_of(example)
        return self._plan(call, specs, home)


def at_each_rank(definition: Callable[Arguments, Call]) -> AtEachRank[InProcessFunction[Arguments]]:
    first, second, third = (InProcessFunction[Arguments](Operator(definition_of(definition), rank)) for rank in RANKS)
    return first, second, third
