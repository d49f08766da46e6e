"""This module runs a checked graph on a back end. Functions, plans, pipelines, PyTorch and the service all end here."""

from collections.abc import Callable, Mapping, Sequence
from typing import TypeAlias

from opserve_core.arrays.specs import Array
from opserve_core.errors import error_context
from opserve_core.graph import CheckedGraph, CheckedStep
from opserve_core.pieces.pieces import Arrays
from opserve_kernels.lowering.axes import prepare
from opserve_kernels.runtime.backend import Backend, Program
from opserve_kernels.runtime.stopping import current_stop_flag

_RunStep: TypeAlias = Callable[[Mapping[str, Array]], None]


def _with_graph_names(step: CheckedStep, program: Program) -> _RunStep:
    """Return the program's `run`, for tensors that have the graph's names in place of their roles."""
    if not step.label:  # In a single call those are the same.
        return program.run

    def run(tensors: Mapping[str, Array]) -> None:
        current_stop_flag().check()
        with error_context(step.label):
            program.run({role: tensors[name] for role, name in step.names.items()})

    return run


class GraphProgram:
    """A graph program is one program for each step of a graph. Any number of threads may run it at once."""

    def __init__(self, graph: CheckedGraph, backend: Backend, programs: Sequence[Program] | None = None) -> None:
        """Prepare the steps for the back end, unless their `programs` are given."""
        self.graph, self.backend = graph, backend
        self.programs = programs or [prepare(step.problem, backend) for step in graph.steps]
        # A CPU reads a cache line before it writes it, so writing over an operand saves a quarter of the traffic.
        spares = [graph.overwritten_by(at) if backend.device == "cpu" else None for at in range(len(graph.steps))]
        self._steps = [
            (list(step.results.items()), spare, _with_graph_names(step, program), freed)
            for step, spare, program, freed in zip(graph.steps, spares, self.programs, graph.freed_after, strict=True)
        ]

    def run(self, tensors: dict[str, Array]) -> None:
        """Run on the device's own arrays, inside `backend.activate()`.

        `tensors` has the inputs, and any outputs that are to be written in place. The other outputs are added to it.
        An intermediate result is freed after its last use.
        """
        for results, spare, run_step, freed in self._steps:
            for name, spec in results:
                if name not in tensors:
                    tensors[name] = tensors[spare].view(spec.dtype) if spare else self.backend.empty(spec)
            run_step(tensors)
            for name in freed:
                del tensors[name]

    def run_from_host(self, given: Arrays) -> Arrays:
        """Run on host arrays, and return the outputs as such. Only the inputs and the outputs are copied.

        `given` has the inputs, and an array for any output that is to be written into it.
        """
        backend, outputs = self.backend, self.graph.outputs
        copied_into = () if backend.device == "cpu" else outputs.keys() & given.keys()
        with backend.activate():
            tensors = {name: backend.upload(array) for name, array in given.items() if name not in copied_into}
            self.run(tensors)
            results = {name: backend.download(tensors[name]) for name in outputs}
        for name in copied_into:
            given[name][...] = results[name]
        return results
