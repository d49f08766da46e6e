"""A plan is a checked graph that is bound to a device, and so is ready to run many times."""

import functools
import sys
from collections.abc import Mapping
from typing import Any

import numpy as np

from opserve_core.arrays.overlap import overlaps
from opserve_core.arrays.specs import Array, TensorSpec, live_strides
from opserve_core.arrays.targets import Target, checked_targets, targets_of_call
from opserve_core.errors import ArgumentError, error_context
from opserve_core.graph import CheckedGraph
from opserve_core.operators.functions import one_or_tuple
from opserve_core.operators.problem import Problem
from opserve_kernels.runtime.backend import BYTES_PER_PASS, Backend
from opserve_kernels.runtime.caches import SizedCache

from .arrays import as_view, home_of_all
from .devices import backend_for
from .programs import GraphProgram

KEPT_OUTPUT_LAYOUTS = 4
CACHED_PLANS_BYTES = 16 << 20

cached_plans: "SizedCache[Plan]" = SizedCache(CACHED_PLANS_BYTES)


class Plan:
    """An operator's `plan` method makes one. Call it with the input arrays, in the operator's order.

    `out=` (and `indices=` in pooling) take the caller's arrays, with any strides.
    """

    def __init__(self, work: CheckedGraph | Problem, backend: Backend) -> None:
        self._graph = graph = work if isinstance(work, CheckedGraph) else CheckedGraph.of_problem(work)
        self._name = "pipeline" if graph.steps[0].label else graph.steps[0].problem.name
        self._backend, self._is_on_host = backend, backend.device == "cpu"
        self._program = GraphProgram(graph, backend)
        self._program_into = functools.lru_cache(KEPT_OUTPUT_LAYOUTS)(self._prepare)
        self._input_layouts = [(name, (s.shape, s.dtype, s.byte_strides)) for name, s in graph.inputs.items()]
        self._output_names = list(graph.outputs)
        # This is the layout of the last `out=` that passed all the checks, and the program that writes it.
        self._last_out: tuple[object, GraphProgram] = None, self._program

    @property
    def inputs(self) -> Mapping[str, TensorSpec]:
        return self._graph.inputs

    @property
    def outputs(self) -> Mapping[str, TensorSpec]:
        return self._graph.outputs

    @property
    def device(self) -> str:
        return self._backend.device

    def __repr__(self) -> str:
        shapes = ", ".join(f"{name}={spec.dtype}{list(spec.shape)}" for name, spec in self.outputs.items())
        return f"<Plan {self._name} on {self.device}: {shapes}>"

    def __call__(self, *inputs: Array, out: Array | None = None, indices: Array | None = None) -> Any:
        if indices is None and (tensors := self._as_planned(inputs)) is not None:
            if out is None:
                return self._run_on_host(tensors)
            if self._run_on_host_into(tensors, out):
                return out
        with error_context(self._name):
            tensors = self._checked_inputs([array for array in inputs if array is not None])
            targets = targets_of_call(self._output_names, out, indices)
        return one_or_tuple(list(self._run(tensors, targets).values()))

    def _as_planned(self, inputs: tuple[Array, ...]) -> dict[str, Array] | None:
        """Return the inputs by name, if they are NumPy's own arrays and have exactly the planned layouts."""
        if not self._is_on_host or len(inputs) != len(self._input_layouts):
            return None
        tensors = {}
        for array, (name, layout) in zip(inputs, self._input_layouts):  # noqa: B905 (the keyword costs 0.2 microseconds)
            if type(array) is not np.ndarray or (array.shape, array.dtype, array.strides) != layout:
                return None
            tensors[name] = array
        return tensors

    def _run_on_host(self, tensors: dict[str, Array]) -> Any:
        """Run with no checks, on NumPy arrays that are known to fit."""
        self._program.run(tensors)
        names = self._output_names
        return tensors[names[0]] if len(names) == 1 else tuple(map(tensors.get, names))

    def _run_on_host_into(self, tensors: dict[str, Array], out: Array) -> bool:
        """Run into an array like the last one, with only the checks that its layout does not settle, if those pass."""
        layout, program = self._last_out
        if type(out) is not np.ndarray or (out.shape, out.dtype, out.strides) != layout or not out.flags.writeable:
            return False
        for array in tensors.values():
            if overlaps(out, array):
                return False
        tensors[self._output_names[0]] = out
        program.run(tensors)
        return True

    def _run(self, inputs: Mapping[str, Array], targets: Mapping[str, Target]) -> dict[str, Array]:
        """Run on inputs that are known to fit, after checking the targets. Return the outputs by name."""
        with error_context(self._name):
            home = home_of_all(inputs)
            given = checked_targets(targets, self.outputs, inputs, as_view)
            home_of_all({"the input": next(iter(inputs.values()))} | {targets[n].field: a for n, a in given.items()})
        if home != self.device:
            return self._run_away_from(backend_for(home), inputs, given)
        program = self._program
        if given:
            program = self._program_into(*((name, TensorSpec.of(array)) for name, array in given.items()))
            if len(self.outputs) == 1:
                [out] = given.values()
                self._last_out = (out.shape, out.dtype, out.strides), program
        tensors = {**inputs, **given}
        with self._backend.activate():
            program.run(tensors)
        return {name: tensors[name] for name in self.outputs}

    def _prepare(self, *layouts: tuple[str, TensorSpec]) -> GraphProgram:
        if all(spec == self.outputs[name] for name, spec in layouts):
            return self._program
        return GraphProgram(self._graph.with_layouts(dict(layouts)), self._backend)

    def _run_away_from(
        self, home: Backend, inputs: Mapping[str, Array], given: Mapping[str, Array]
    ) -> dict[str, Array]:
        """Move the inputs to this plan's device, and the results back to where the inputs live."""
        with home.activate():
            on_host = {name: home.download(array) for name, array in inputs.items()}
        on_host = self._program.run_from_host(on_host)
        with home.activate():
            results = {name: home.upload(array) for name, array in on_host.items()}
            for name, array in given.items():
                array[...] = results[name]
        return {**results, **given}

    def _checked_inputs(self, arrays: list[Array]) -> dict[str, Array]:
        if len(arrays) != len(self.inputs):
            raise ArgumentError(f"this plan takes {', '.join(self.inputs)}, but got {len(arrays)} arrays")
        tensors = {name: as_view(array, name) for name, array in zip(self.inputs, arrays, strict=True)}
        for name, array in tensors.items():
            _check_layout(name, array, self.inputs[name])
        return tensors


def _check_layout(name: str, array: Array, spec: TensorSpec) -> None:
    """Refuse an array that differs from its spec, other than in strides that are never stepped along."""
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


def remember(key: tuple[Any, ...], plan: Plan) -> None:
    """Keep a plan in `cached_plans`. Only the key's first entry may be large."""
    passes = sum(program.passes for program in plan._program.programs)
    footprints = [step.problem.footprint for step in plan._graph.steps]
    footprint_bytes = sum(footprint.nbytes for footprint in footprints if footprint is not None)
    cached_plans.put(key, plan, sys.getsizeof(key[0]) + KEPT_OUTPUT_LAYOUTS * passes * BYTES_PER_PASS + footprint_bytes)
