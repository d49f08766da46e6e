"""A pipeline's request as a job, before anything is allocated."""

import dataclasses
from typing import Any

from pydantic import BaseModel

from opserve_core.arrays.specs import TensorSpec
from opserve_core.errors import ArgumentError, shown
from opserve_core.geometry.footprints import MOST_FOOTPRINT_CELLS
from opserve_core.operators import OPERATORS, Operator
from opserve_core.operators.examples import counting
from opserve_kernels.api import current_stop_flag

from ..engine.cost import WORK_PER_FOOTPRINT_CELL, WORK_TO_CHECK_A_STEP, WORK_TO_CHECK_A_TENSOR, Allowance
from ..engine.jobs import Job, Step, blame
from ..errors import Refusal
from ..settings import Settings
from .calls import job_of, problem_of, reply_layout, spec_of
from .decoding import Message
from .footprints import footprint_cells
from .schemas import Name, PipelineRequest, Placement, StepHead, TensorHeader, step_model
from .validation import suggestion, validate

EXAMPLE = {
    "tensors": {"x": counting(2, 4), "w": counting(2, 3)},
    "steps": [
        {"name": "conv", "op": "depthwise_conv2d", "input": "x", "weight": "w", "padding": 1},
        {"name": "pool", "op": "maxpool2d", "input": "conv.output", "kernel_size": 2},
        {"name": "up", "op": "maxunpool2d", "input": "pool.output", "indices": "pool.indices", "kernel_size": 2},
    ],
    "outputs": ["up.output"],
}


class _NamedTensors(BaseModel):
    tensors: dict[Name, TensorHeader]


def plan_pipeline(message: Message, allowance: Allowance, settings: Settings) -> Job:
    allowance.require(WORK_TO_CHECK_A_STEP + WORK_TO_CHECK_A_TENSOR)
    tensors = message.get("tensors")
    request = validate(PipelineRequest[Any], message | {"tensors": {}} if type(tensors) is dict else message)
    assert isinstance(tensors, dict)
    if len(request.steps) > settings.max_steps:
        sentence = f"there are {len(request.steps)} steps; {settings.cite('max_steps')}"
        raise Refusal("too_large", sentence, "steps")
    allowance.require(WORK_TO_CHECK_A_STEP * len(request.steps) + WORK_TO_CHECK_A_TENSOR * len(tensors))
    inputs = {}
    for name, tensor in tensors.items():
        # One at a time: Pydantic holds the GIL, and would go on to describe every bad one.
        current_stop_flag().check()
        header = validate(_NamedTensors, {"tensors": {name: tensor}}).tensors[name]
        inputs[name] = spec_of(header, f"tensor {shown(name)}", "tensors", settings)
    known, steps, names = dict(inputs), [], set[str]()
    returned = {name.rpartition(".")[0] for name in request.outputs}
    cells = 0  # of all the footprints so far
    for at, fields in enumerate(request.steps):
        given_name = fields.get("name")
        label = f"steps[{at}] ({shown(given_name)})" if isinstance(given_name, str) else f"steps[{at}]"
        try:
            head = validate(StepHead, {key: fields.get(key) for key in StepHead.model_fields})
            if head.name in names:
                raise ArgumentError("an earlier step has this name", "name")
            names.add(head.name)
            operator, step = _checked_step(head, fields, request.axes)
            if (cells := cells + footprint_cells(step, operator.rank)) > MOST_FOOTPRINT_CELLS:
                sentence = f"{label}: the steps' footprints have {cells} cells; the most is {MOST_FOOTPRINT_CELLS}"
                raise Refusal("too_large", sentence, "footprint")
            allowance.require(WORK_PER_FOOTPRINT_CELL * cells)
            # A result that nobody is sent keeps its input's layout, which is the faster one to write.
            layout = reply_layout(request, request.data_format) if head.name in returned else None
            shared = {"output_layout": layout, "data_format": request.data_format}
            steps.append(_plan_step(operator, step, known, label, **shared))
        except ArgumentError as error:
            raise blame(label, error) from None
    results = dict.fromkeys(name for name in known if name not in inputs)
    for name in request.outputs:
        if name not in results:
            raise ArgumentError(f"outputs has {shown(name)}, no step's result; {suggestion(name, results)}", "outputs")
    read = {*request.outputs, *(step.names[role] for step in steps for role in step.problem.inputs)}
    return job_of(inputs, [_without_unread_indices(step, read) for step in steps], request.outputs, request)


def _checked_step(head: StepHead, fields: Message, axes: object) -> tuple[Operator, StepHead]:
    if head.op not in OPERATORS:
        raise ArgumentError(f"op {shown(head.op)} is not an operator; {suggestion(head.op, OPERATORS)}", "op")
    for field in {*Placement.model_fields, "data_format"} & fields.keys():
        raise ArgumentError(f"{field} is the whole pipeline's; put it beside steps", field)
    operator = OPERATORS[head.op]
    if axes is not None and fields.get("axes") is None:
        if "axes" not in operator.definition.fields():
            raise ArgumentError(f"{head.op} takes no axes; give them to the other steps, or use data_format", "axes")
        fields = fields | {"axes": axes}
    request = validate(step_model(operator), fields)
    assert isinstance(request, StepHead)
    return operator, request


def _plan_step(
    operator: Operator, request: StepHead, known: dict[str, TensorSpec], label: str, **shared: object
) -> Step:
    """Check one step against the `known` tensors, and add its results to them."""
    names = {role: name for role in operator.tensors if (name := getattr(request, role))}
    for role, name in names.items():
        if name not in known:
            rule = f"is not a tensor or an earlier step's result; {suggestion(name, known)}"
            raise ArgumentError(f"{role} {shown(name)} {rule}", role)
    problem = problem_of(operator, request, {role: known[name] for role, name in names.items()}, **shared)
    for role, spec in problem.outputs.items():
        names[role] = f"{request.name}.{role}"
        if names[role] in known:
            raise ArgumentError(f"its result {shown(names[role])} has the name of a tensor", "name")
        known[names[role]] = spec
    return Step(problem, names, label)


def _without_unread_indices(step: Step, read: set[str]) -> Step:
    if "indices" not in step.problem.outputs or step.names["indices"] in read:
        return step
    outputs = {role: spec for role, spec in step.problem.outputs.items() if role != "indices"}
    names = {role: name for role, name in step.names.items() if role != "indices"}
    return Step(dataclasses.replace(step.problem, outputs=outputs), names, step.label)
