"""This module checks a graph against the shapes and types of its inputs. It is the only place that does."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import NamedTuple, Self

from opserve_core.arrays.specs import Layout, TensorSpec
from opserve_core.errors import ArgumentError, error_context, shown, suggestion
from opserve_core.operators.problem import Family, Problem

from .steps import Graph, Step, step_label


class CheckedStep(NamedTuple):
    """A checked step is a problem, with the graph's names for its tensors."""

    problem: Problem
    names: Mapping[str, str]  # This gives the tensor's name for each role among the problem's inputs and outputs.
    label: str = ""  # Messages call the step by it. A single call has none.

    @property
    def inputs(self) -> list[str]:
        return [self.names[role] for role in self.problem.inputs]

    @property
    def results(self) -> dict[str, TensorSpec]:
        return {self.names[role]: spec for role, spec in self.problem.outputs.items()}


class CheckedGraph:
    """A checked graph knows the shape, type and layout of each of its tensors, and how long each is needed."""

    def __init__(self, inputs: Mapping[str, TensorSpec], steps: Sequence[CheckedStep], outputs: Sequence[str]) -> None:
        self.inputs, self.steps = inputs, steps
        self.results = {name: spec for step in steps for name, spec in step.results.items()}
        self.tensors = {**inputs, **self.results}
        self.outputs = {name: self.results[name] for name in outputs}
        last_use = {name: at for at, step in enumerate(steps) for name in step.names.values()}
        # For each step, this lists the intermediate results that no later step reads.
        self.freed_after: list[list[str]] = [[] for _ in steps]
        for name in self.results.keys() - self.outputs.keys():
            self.freed_after[last_use[name]].append(name)
        self.output_bytes = sum(spec.nbytes for spec in self.outputs.values())
        self.peak_bytes = self.peak_bytes_with({name: spec.nbytes for name, spec in self.results.items()})

    @classmethod
    def of_problem(cls, problem: Problem) -> Self:
        """Return the graph of a single call that has already been checked."""
        step = CheckedStep(problem, {role: role for role in (*problem.inputs, *problem.outputs)})
        return cls(problem.inputs, [step], list(problem.outputs))

    def peak_bytes_with(self, result_bytes: Mapping[str, int]) -> int:
        """Return the most memory that results of these sizes take at once, intermediate ones included."""
        peak = live = 0
        for step, freed in zip(self.steps, self.freed_after, strict=True):
            live += sum(result_bytes[step.names[role]] for role in step.problem.outputs)
            peak = max(peak, live)
            live -= sum(result_bytes[name] for name in freed)
        return peak

    def overwritten_by(self, position: int) -> str | None:
        """Name an intermediate result that a step of arithmetic is the last to read, and so may write over."""
        step = self.steps[position]
        if step.problem.arithmetic is None:
            return None
        output = step.problem.outputs["output"]
        spare = (name for name in step.inputs if name in self.freed_after[position])
        return next((name for name in spare if _lie_alike(self.results[name], output)), None)

    def with_layouts(self, specs: Mapping[str, TensorSpec]) -> Self:
        """Return the same graph with other strides for some of its outputs, such as those of the caller's arrays."""

        def laid_out(step: CheckedStep) -> CheckedStep:
            inputs, outputs = (
                {role: specs.get(step.names[role], spec) for role, spec in tensors.items()}
                for tensors in (step.problem.inputs, step.problem.outputs)
            )
            return step._replace(problem=dataclasses.replace(step.problem, inputs=inputs, outputs=outputs))

        return type(self)(self.inputs, list(map(laid_out, self.steps)), list(self.outputs))


def _lie_alike(first: TensorSpec, second: TensorSpec) -> bool:
    return (first.dtype.itemsize, first.strides) == (second.dtype.itemsize, second.strides)


def check(graph: Graph, inputs: Mapping[str, TensorSpec], default_layout: Layout | None = None) -> CheckedGraph:
    """Check every step, or raise an `ArgumentError` that names the step and its field.

    `default_layout` is for the outputs of a graph that names no layout. With None, they follow their steps' inputs.
    """
    known, steps, step_names = dict(inputs), list[CheckedStep](), set[str]()
    named_layout = default_layout if graph.output_layout is None else graph.output_layout
    returning = {name.rpartition(".")[0] for name in graph.outputs} or {graph.steps[-1].name}
    for position, step in enumerate(graph.steps):
        label = step.name and step_label(position, step.name)
        with error_context(label):
            if step.name in step_names:
                raise ArgumentError("an earlier step has this name", "name")
            step_names.add(step.name)
            # An intermediate result keeps its input's layout, which is the faster one to write.
            layout = named_layout if step.name in returning else None
            if step.operator.family is Family.ELEMENTWISE and layout == "channels_last":
                step = step._replace(options={**step.options, "data_format": _format_before(step, steps, known)})
            steps.append(_checked_step(step, known, layout)._replace(label=label))
        known |= steps[-1].results
    results = [name for name in known if name not in inputs]
    outputs = list(dict.fromkeys(graph.outputs or steps[-1].results))
    for name in outputs:
        if name in inputs or name not in known:
            raise ArgumentError(f"outputs has {shown(name)}, no step's result; {suggestion(name, results)}", "outputs")
    read = {*outputs, *(name for step in steps for name in step.inputs)}
    return CheckedGraph(inputs, [_without_unread_indices(step, read) for step in steps], outputs)


def _format_before(step: Step, earlier: Sequence[CheckedStep], known: Mapping[str, TensorSpec]) -> str | None:
    """Return the data format of the last step with a window whose tensors have as many axes as this step's."""
    ranks = {len(known[name].shape) for name in step.inputs.values() if name in known}
    formats = (each.problem.data_format.letters for each in reversed(earlier) if each.problem.arithmetic is None)
    return next((letters for letters in formats if len(letters) in ranks), None)


def _checked_step(step: Step, known: Mapping[str, TensorSpec], layout: Layout | None) -> CheckedStep:
    for role, name in step.inputs.items():
        if name not in known:
            rule = f"is not a tensor or an earlier step's result; {suggestion(name, known)}"
            raise ArgumentError(f"{role} {shown(name)} {rule}", role)
    specs = {role: known[name] for role, name in step.inputs.items()}
    problem = step.operator.problem(**specs, **step.options, output_layout=layout)
    results = {role: step.result(role) for role in problem.outputs}
    for name in results.values():
        if name in known:
            raise ArgumentError(f"its result {shown(name)} has the name of a tensor", "name")
    return CheckedStep(problem, {**step.inputs, **results})


def _without_unread_indices(step: CheckedStep, read: set[str]) -> CheckedStep:
    if "indices" not in step.problem.outputs or step.names["indices"] in read:
        return step
    outputs = {role: spec for role, spec in step.problem.outputs.items() if role != "indices"}
    names = {role: name for role, name in step.names.items() if role != "indices"}
    return step._replace(problem=dataclasses.replace(step.problem, outputs=outputs), names=names)
