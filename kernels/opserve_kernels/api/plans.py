"""A checked call bound to a device, ready to run many times."""

import dataclasses
import functools
import sys
from collections.abc import Mapping
from typing import Any

from opserve_core.arrays.specs import Array, TensorSpec, live_strides
from opserve_core.arrays.targets import check_target, named_targets
from opserve_core.errors import ArgumentError
from opserve_core.operators.problem import Problem
from opserve_kernels.lowering.axes import prepare
from opserve_kernels.runtime.backend import BYTES_PER_PASS, Backend, Program
from opserve_kernels.runtime.caches import SizedCache

from .arrays import as_view, home_of_all
from .devices import backend_for, home_of

KEPT_OUTPUT_LAYOUTS = 4
CACHED_PLANS_BYTES = 16 << 20

cached_plans: "SizedCache[Plan]" = SizedCache(CACHED_PLANS_BYTES)


class Plan:
    """Made by an operator's `plan` method. Call it with the input arrays, in the operator's order.

    `out=` (and `indices=` in pooling) take the caller's arrays, with any strides.
    """

    def __init__(self, problem: Problem, backend: Backend) -> None:
        self._problem, self._backend = problem, backend
        self._expected = [(spec.shape, spec.dtype, spec.byte_strides) for spec in problem.inputs.values()]
        self._program_into = functools.lru_cache(KEPT_OUTPUT_LAYOUTS)(self._prepare)
        self._program = self._program_into(*problem.outputs.values())
        self._outputs, self._is_on_host = list(problem.outputs.items()), backend.device == "cpu"
        self._cached_bytes = KEPT_OUTPUT_LAYOUTS * self._program.passes * BYTES_PER_PASS  # the most that it holds
        self._cached_bytes += 0 if problem.footprint is None else problem.footprint.nbytes

    @property
    def inputs(self) -> Mapping[str, TensorSpec]:
        return self._problem.inputs

    @property
    def outputs(self) -> Mapping[str, TensorSpec]:
        return self._problem.outputs

    @property
    def device(self) -> str:
        return self._backend.device

    def __repr__(self) -> str:
        shapes = ", ".join(f"{name}={spec.dtype}{list(spec.shape)}" for name, spec in self.outputs.items())
        return f"<Plan {self._problem.name} on {self.device}: {shapes}>"

    def __call__(self, *inputs: Array, out: Array | None = None, indices: Array | None = None) -> Any:
        try:
            tensors = self._check_inputs([array for array in inputs if array is not None])
            home = home_of_all(tensors)
            given = {} if out is None and indices is None else self._check_outputs(out, indices, tensors, home)
        except ArgumentError as error:
            raise ArgumentError(f"{self._problem.name}: {error}", error.field) from None
        if home == self.device:
            with self._backend.activate():
                results = self._run(tensors, given)
        else:
            results = self._run_away_from(backend_for(home), tensors, given)
        return tuple(results.values()) if len(results) > 1 else next(iter(results.values()))

    def _run_on_host(self, tensors: dict[str, Array]) -> Any:
        """The short way, for NumPy arrays that are known to fit. The results are added to `tensors`."""
        results = []
        for name, spec in self._outputs:
            tensors[name] = result = self._backend.empty(spec)
            results.append(result)
        self._program.run(tensors)
        return tuple(results) if len(results) > 1 else result

    def _prepare(self, *outputs: TensorSpec) -> Program:
        named = dict(zip(self.outputs, outputs, strict=True))
        return prepare(dataclasses.replace(self._problem, outputs=named), self._backend)

    def _run(self, inputs: Mapping[str, Array], given: Mapping[str, Array]) -> dict[str, Array]:
        results = {name: given[name] if name in given else self._backend.empty(s) for name, s in self.outputs.items()}
        program = self._program_into(*map(TensorSpec.of, results.values())) if given else self._program
        program.run({**inputs, **results})
        return results

    def _run_away_from(
        self, home: Backend, inputs: Mapping[str, Array], given: Mapping[str, Array]
    ) -> dict[str, Array]:
        """Move the inputs here, and the results back to where the inputs live."""
        with home.activate():
            on_host = {name: home.download(array) for name, array in inputs.items()}
        with self._backend.activate():
            results = self._run({name: self._backend.upload(array) for name, array in on_host.items()}, {})
            on_host = {name: self._backend.download(array) for name, array in results.items()}
        with home.activate():
            results = {name: home.upload(array) for name, array in on_host.items()}
            for name, array in given.items():
                array[...] = results[name]
        return {**results, **given}

    def _check_inputs(self, arrays: list[Array]) -> dict[str, Array]:
        if len(arrays) != len(self.inputs):
            raise ArgumentError(f"this plan takes {', '.join(self.inputs)}, but got {len(arrays)} arrays")
        tensors = {name: as_view(array, name) for name, array in zip(self.inputs, arrays, strict=True)}
        for (name, array), expected in zip(tensors.items(), self._expected, strict=True):
            if (array.shape, array.dtype, array.strides) != expected:
                self._check_equivalent(name, array)
        return tensors

    def _check_equivalent(self, name: str, array: Array) -> None:
        spec = self.inputs[name]
        if (array.shape, array.dtype) == (spec.shape, spec.dtype):
            steps = zip(array.shape, array.strides, live_strides(spec), strict=True)
            if spec.size == 0 or all(length == 1 or got == want * array.itemsize for length, got, want in steps):
                return
        got = TensorSpec.of(array)
        raise ArgumentError(
            f"{name} is {got.dtype}{list(got.shape)} with strides {list(got.strides)}, but this plan is for "
            f"{spec.dtype}{list(spec.shape)} with strides {list(spec.strides)}",
            name,
        )

    def _check_outputs(self, out: Array, indices: Array, inputs: Mapping[str, Array], home: str) -> dict[str, Array]:
        given: dict[str, Array] = {}
        for name, field, target in named_targets(self.outputs, out, indices):
            array = as_view(target, field)
            if home_of(array) != home:
                raise ArgumentError(f"{field} is on {home_of(array)}, but the input is on {home}", field)
            check_target(array, self.outputs[name], {**inputs, **given}, field)
            given[name] = array
        return given


def remember(key: tuple[Any, ...], plan: Plan) -> None:
    """Keep it in `cached_plans`. The key starts with its only large part."""
    cached_plans.put(key, plan, sys.getsizeof(key[0]) + plan._cached_bytes)
