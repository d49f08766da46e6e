"""This module describes a graph as its caller gave it, before anything is checked."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, Self

from opserve_core.arrays.specs import Layout
from opserve_core.devices import Device
from opserve_core.errors import shown
from opserve_core.operators import Call, Operator


class Step(NamedTuple):
    """A step applies one operator to named tensors.

    A tensor's role is the name that the operator has for it, such as `input`, `weight` or `indices`.
    """

    name: str  # It is empty in a single call, whose tensors are named by their roles.
    operator: Operator
    inputs: Mapping[str, str]  # This gives the name of the tensor in each role.
    options: Mapping[str, Any]  # These are its other fields. One that is left out has the default of a request.

    def result(self, role: str) -> str:
        """Return the name of one of its results."""
        return f"{self.name}.{role}" if self.name else role


def _step_of(tensor: str) -> str:
    """Return the name of the step whose result a tensor is. An input's name gives no step's."""
    return tensor.rpartition(".")[0]


def step_label(position: int, name: object) -> str:
    """Return what a message calls a pipeline's step."""
    return f"steps[{position}] ({shown(name)})" if isinstance(name, str) else f"steps[{position}]"


class Graph(NamedTuple):
    """A graph is a list of steps, each of which reads the graph's inputs or the results of earlier steps."""

    steps: Sequence[Step]
    outputs: Sequence[str] = ()  # These are the results that the caller wants. With none, it wants the last step's.
    device: Device = None
    output_layout: Layout | None = None

    @classmethod
    def of_call(cls, operator: Operator, call: Call) -> Self:
        """Return the graph of a single call."""
        step = Step("", operator, {role: role for role in call.tensors()}, call.options())
        return cls([step], call.result_names(), call.device, call.output_layout)

    @property
    def is_call(self) -> bool:
        """Return whether it is a single call, and not a pipeline."""
        return not self.steps[0].name

    @property
    def name(self) -> str:
        """Return what messages call it, which is also its route."""
        return self.steps[0].operator.name if self.is_call else "pipeline"

    def with_options(self, options: Sequence[Mapping[str, Any]]) -> Self:
        """Return the same graph with other options, which are given for each step."""
        return self._replace(steps=[step._replace(options=own) for step, own in zip(self.steps, options, strict=True)])

    def without_unused_steps(self) -> Self:
        """Return the same graph without the steps that none of its outputs depends on."""
        needed, kept = set(map(_step_of, self.outputs)), []
        for step in reversed(self.steps):
            if step.name in needed:
                needed.update(map(_step_of, step.inputs.values()))
                kept.append(step)
        return self._replace(steps=kept[::-1])
