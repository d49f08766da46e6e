"""This module runs a graph in this process: whole if its arrays are in memory, and otherwise in pieces."""

import pickle
from collections.abc import Mapping
from typing import Any

import numpy as np

from opserve_core.arrays.specs import Array, TensorSpec
from opserve_core.arrays.stored import is_in_a_file, is_stored, spec_of
from opserve_core.arrays.targets import Target, checked_targets
from opserve_core.errors import error_context
from opserve_core.graph import CheckedGraph, Graph, check
from opserve_core.images.data_arrays import LabelledGraph, has_data_array
from opserve_core.pieces import sizing
from opserve_core.pieces.driver import Driver
from opserve_core.pieces.executor import Executor
from opserve_core.pieces.pieces import Arrays
from opserve_core.pieces.progress import Progress
from opserve_core.pieces.splitters import splitter_for

from .arrays import as_array, as_footprint, as_source, as_target, home_of_all, is_addressable
from .devices import backend_for, home_of, resolve
from .plans import Plan, cached_plans, remember

# A pipeline whose intermediate results would take more than this many pieces' memory is run in pieces.
MOST_PIECES_OF_INTERMEDIATES = 4


class LocalExecutor(Executor):
    """This executor runs pieces on the kernels of this process."""

    def run(self, graph: Graph, arrays: Arrays, progress: Progress) -> Arrays:
        inputs = {name: as_array(array, name) for name, array in arrays.items()}
        return _plan_for(graph, inputs, graph_key(graph))._run(inputs, {})


def cache_key(options: object) -> tuple[Any, ...]:
    """Return the part of the plan cache's key that comes from options.

    They are pickled, because lists cannot be hashed, True equals 1, and an array's repr leaves out values.
    """
    try:
        return (pickle.dumps(options),)
    except (pickle.PicklingError, TypeError, AttributeError):
        return (object(),)  # It equals no other key.


def graph_key(graph: Graph) -> tuple[Any, ...]:
    """Return the part of the plan cache's key that comes from a graph. Its operators would be slow to pickle."""
    fields = [(step.name, step.inputs, step.options) for step in graph.steps], *graph[1:]
    return *cache_key(fields), *(step.operator for step in graph.steps)


def with_plain_footprints(graph: Graph) -> Graph:
    if all(step.options.get("footprint") is None for step in graph.steps):
        return graph
    return graph.with_options(
        [
            {name: as_footprint(value) if name == "footprint" else value for name, value in step.options.items()}
            for step in graph.steps
        ]
    )


def new_plan(graph: Graph, specs: Mapping[str, TensorSpec], home: str) -> Plan:
    """Check a graph, and plan it for the device that it names, or else for `home`, where its inputs live."""
    device = resolve(graph.device, home)
    return Plan(check(graph, specs), backend_for(device))


def _with_layouts(key: tuple[Any, ...], inputs: Mapping[str, Array]) -> tuple[Any, ...]:
    for name, array in inputs.items():
        key += name, array.shape, array.dtype, array.strides, home_of(array)
    return key


def _plan_for(graph: Graph, inputs: Mapping[str, Array], key: tuple[Any, ...]) -> Plan:
    if (plan := cached_plans.get(key := _with_layouts(key, inputs))) is None:
        specs = {name: TensorSpec.of(array) for name, array in inputs.items()}
        remember(key, plan := new_plan(graph, specs, home_of(next(iter(inputs.values())))))
    return plan


def run_graph(
    graph: Graph, given: Mapping[str, Any], targets: Mapping[str, Target], key: tuple[Any, ...]
) -> dict[str, Any]:
    """Return a graph's tensors by name, its outputs among them, for the caller's own arrays.

    `key` stands for the graph among the cached plans.
    """
    if not targets and all(type(value) is np.ndarray for value in given.values()):
        # A graph like an earlier one, on NumPy's own arrays, finds that one's plan and is not checked again.
        plan = cached_plans.get(_with_layouts(key, given))
        if plan is not None and plan._is_on_host and not _has_large_intermediates(plan._graph):
            plan._program.run(tensors := dict(given))
            return tensors
    if has_data_array(given):
        labelled = LabelledGraph(graph, given, targets, as_source)
        return labelled.results(run_graph(labelled.graph, labelled.arrays, labelled.targets, graph_key(labelled.graph)))
    sources = {name: as_source(value, name) for name, value in given.items()}
    if not _is_streamed(sources, [target.array for target in targets.values()]):
        inputs = {name: as_array(source, name) for name, source in sources.items()}
        plan = _plan_for(graph, inputs, key)
        if home_of_all(inputs) != "cpu" or not _has_large_intermediates(plan._graph):
            return plan._run(inputs, targets)
    checked = check(graph, {name: _spec_of(source) for name, source in sources.items()})
    with error_context(graph.name):
        arrays = checked_targets(targets, checked.outputs, sources, as_target)
        home_of_all({"a piece": None, **sources, **arrays})  # Pieces are read and written in the host's memory.
    backend_for(resolve(graph.device, "cpu"))  # A missing device is refused before anything is read.
    return Driver(LocalExecutor()).run(splitter_for(graph, checked), sources, arrays)


def _spec_of(source: Any) -> TensorSpec:
    return TensorSpec.of(source) if is_addressable(source) else spec_of(source)


def _is_streamed(sources: Mapping[str, Any], targets: list[Any]) -> bool:
    """Return whether the arrays are read and written a piece at a time, so that memory does not follow their size."""
    arrays = [*sources.values(), *targets]
    if any(map(is_stored, arrays)):
        return True
    # A result that has no target takes its memory anyway.
    mapped = [array for array in arrays if is_in_a_file(array)] if targets else []
    is_on_host = all(home_of(array) == "cpu" for array in arrays)
    return is_on_host and sum(array.nbytes for array in mapped) > sizing.PIECE_BYTES


def _has_large_intermediates(graph: CheckedGraph) -> bool:
    return graph.peak_bytes - graph.output_bytes > MOST_PIECES_OF_INTERMEDIATES * sizing.PIECE_BYTES
