"""Cuts through a pipeline, along the batch that all its steps share."""

import math
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from opserve_core.arrays.specs import TensorSpec
from opserve_core.errors import ArgumentError
from opserve_core.geometry.boxes import Box, shape_of, whole_box
from opserve_core.operators import OPERATORS
from opserve_core.operators.problem import is_parameter

from .pieces import Piece, Size, Splitter
from .planes import PlaneSplitter


class PipelineSplitter(Splitter):
    why_no_smaller = "a pipeline is cut only along its batch, so make its calls one by one"

    def __init__(self, request: Mapping[str, Any], inputs: Mapping[str, TensorSpec]) -> None:
        """`request` is the pipeline's, without its tensors."""
        self._request, self._inputs, self._specs = request, inputs, dict(inputs)
        self._steps: list[PlaneSplitter] = []
        self._batched: set[str] = set()
        self._shared: set[str] = set()  # what steps take as a weight or a bias
        for at, step in enumerate(request["steps"]):
            try:
                self._add(step)
            except ArgumentError as error:
                raise ArgumentError(f"steps[{at}] ({step['name']!r}): {error}", error.field) from None
        self.outputs = {name: self._specs[name] for name in request["outputs"]}
        batches = {step.shape[0] if 0 in step.data_format.batch else None for step in self._steps}
        batch = batches.pop() if len(batches) == 1 else None
        # A weight's gradient is whole only once all pieces are added, so no step may read it.
        is_read_early = any(is_parameter(name) for name in self._batched - inputs.keys())
        if batch is None or is_read_early or not self._shared <= inputs.keys() - self._batched:
            self._batched.clear()
        self.shape = (batch,) if batch is not None and self._batched else (1,)

    def _add(self, step: Mapping[str, Any]) -> None:
        operator = OPERATORS[step["op"]]
        names = {role: step[role] for role in operator.tensors if role in step}
        options = {field: step[field] for field in operator.definition.option_names() if field in step}
        data_format = self._request.get("data_format")
        problem = operator.problem(
            **{role: self._specs[name] for role, name in names.items()},
            **options,
            data_format=data_format,
            output_layout=self._request.get("output_layout", None if data_format else "row_major"),
        )
        self._steps.append(PlaneSplitter(problem, step))
        self._specs |= {f"{step['name']}.{role}": spec for role, spec in problem.outputs.items()}
        for role, name in names.items():
            (self._shared if is_parameter(role) else self._batched).add(name)

    def _box_of(self, name: str, batch: range) -> Box:
        whole = whole_box(self._specs[name].shape)
        is_batched = name in self._batched if name in self._inputs else self._batched and not is_parameter(name)
        return (batch, *whole[1:]) if is_batched else whole

    def _step_box(self, step: PlaneSplitter, batch: range) -> Box:
        whole = whole_box(step.shape)
        return (batch, *whole[1:]) if self._batched else whole

    def piece(self, box: Box) -> Piece:
        [batch] = box
        steps = [step.piece(self._step_box(step, batch)).options for step in self._steps]
        reads = {name: [self._box_of(name, batch)] for name in self._inputs}
        writes = {name: self._box_of(name, batch) for name in self.outputs}
        return Piece(box, {**self._request, "steps": steps}, reads, writes)

    def size(self, lengths: Sequence[int]) -> Size:
        batch = range(lengths[0])
        of_steps = [step.size(shape_of(self._step_box(step, batch))) for step in self._steps]

        def bytes_of(names: Iterable[str]) -> int:
            cells = {name: math.prod(shape_of(self._box_of(name, batch))) for name in names}
            return sum(count * self._specs[name].dtype.itemsize for name, count in cells.items())

        input_bytes = bytes_of(self._inputs)
        # Intermediates are freed as they go, so only this much is sure to be held at once.
        output_bytes = max([bytes_of(self.outputs), *(size.output_bytes for size in of_steps)])
        return Size(
            input_bytes, output_bytes, sum(size.work for size in of_steps), sum(size.least_work for size in of_steps)
        )

    def cuttable_axes(self, lengths: Sequence[int]) -> list[int]:
        return [0] if lengths[0] > 1 else []
