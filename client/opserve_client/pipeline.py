"""Several operators in one request, with the intermediates left on the service."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, Generic, TypeVar, overload

from opserve_core.operators import Call, Operator, Operators

from ._arguments import plain_fields, plain_options, refuse_targets
from ._arrays import as_source, is_torch
from ._requests import Requests, one_or_tuple
from ._sendable import PipelineRun, Sendable
from .errors import invalid

_One = TypeVar("_One")
_Several = TypeVar("_Several")


@dataclass(frozen=True)
class Ref:
    """Stands for a step's result. Give it to later steps, or to `Pipeline.run`."""

    name: str
    _pipeline: object = field(repr=False)


class Pipeline(Operators[Ref, tuple[Ref, Ref], tuple[Ref, Ref, Ref]], Generic[_One, _Several]):
    """Made by a client's `pipeline` method. Each operator call adds a step; nothing is sent until `run`."""

    def __init__(self, requests: Requests, send: Callable[[Sendable], Any], options: dict[str, Any]) -> None:
        super().__init__(self._add_step)
        self._requests, self._send = requests, send
        self._options = plain_fields("pipeline", options)
        self._steps: list[dict[str, Any]] = []
        self._tensors: dict[str, Any] = {}
        # By identity, so that an array that several steps read travels once. Holding it keeps its id from reuse.
        self._given: dict[int, tuple[str, object]] = {}

    @overload
    def run(self, output: Ref, /) -> _One: ...

    @overload
    def run(self, output: Ref, second: Ref, /, *more: Ref) -> _Several: ...

    def run(self, *outputs: Ref) -> Any:
        """Run the steps on what their arrays hold now, and return the chosen results: one, or a tuple of them."""
        names = [self._name_of(output, "pipeline", "outputs") for output in outputs]
        as_torch = any(is_torch(first) for _, first in list(self._given.values())[:1])
        options = self._options | {"steps": list(self._steps)}
        return self._send(PipelineRun(self._requests, options, dict(self._tensors), names, as_torch))

    def _name_of(self, ref: object, operator: str, argument: str) -> str:
        if not isinstance(ref, Ref) or ref._pipeline is not self:
            raise invalid(f"{operator}: {argument} must come from a step of this pipeline", argument)
        return ref.name

    def _add_step(self, operator: Operator, call: Call) -> Any:
        refuse_targets(operator, call, "a pipeline's step")
        step = plain_options(operator, call)
        for option in step.keys() & {"device", "output_layout", "data_format"}:
            raise invalid(f"{operator.name}: {option} holds for a whole pipeline; give it to pipeline()", option)
        tensors, arrays = call.tensors(), {}
        for argument, value in tensors.items():
            if isinstance(value, Ref):
                step[argument] = self._name_of(value, operator.name, argument)
            else:
                arrays[argument] = as_source(value, operator.name, argument)
        # Only now, so that a refused step leaves nothing behind.
        for argument, array in arrays.items():
            value = tensors[argument]
            step[argument], _ = self._given.setdefault(id(value), (f"{argument}_{len(self._given)}", value))
            self._tensors[step[argument]] = array
        name = f"step_{len(self._steps)}"
        self._steps.append({"name": name, "op": operator.name, **step})
        return one_or_tuple([Ref(f"{name}.{output}", self) for output in call.result_names()])
