"""This module turns a pipeline's request into a job, before anything is allocated."""

from collections.abc import Container
from typing import Any

from pydantic import BaseModel

from opserve_core.errors import ArgumentError, error_context, shown, suggestion
from opserve_core.geometry.footprints import MOST_FOOTPRINT_CELLS
from opserve_core.graph import Step, step_label
from opserve_core.operators import STEPS, Operator
from opserve_core.operators.examples import counting
from opserve_core.operators.operands import named_number
from opserve_kernels.api import current_stop_flag

from ..engine.cost import WORK_PER_FOOTPRINT_CELL, WORK_TO_CHECK_A_STEP, WORK_TO_CHECK_A_TENSOR, Allowance
from ..engine.jobs import Job
from ..errors import Refusal
from ..settings import Settings
from .calls import job_of, options_of, spec_of_header
from .decoding import Message
from .footprints import footprint_cells
from .schemas import Name, PipelineRequest, Placement, StepHead, TensorHeader, step_model
from .validation import validate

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
        claim = f"there are {len(request.steps)} steps; {settings.cite('max_steps')}"
        raise Refusal("too_large", claim, "steps", limit="max_steps")
    allowance.require(WORK_TO_CHECK_A_STEP * len(request.steps) + WORK_TO_CHECK_A_TENSOR * len(tensors))
    inputs = {}
    for name, tensor in tensors.items():
        # They are checked one at a time, because Pydantic holds the GIL, and would go on to describe every bad one.
        current_stop_flag().check()
        header = validate(_NamedTensors, {"tensors": {name: tensor}}).tensors[name]
        inputs[name] = spec_of_header(header, f"tensor {shown(name)}", "tensors", settings)
    steps, all_footprint_cells = [], 0
    for position, fields in enumerate(request.steps):
        with error_context(label := step_label(position, fields.get("name"))):
            operator, step = _validated_step(fields, request)
            all_footprint_cells += footprint_cells(step, operator.rank)
            if all_footprint_cells > MOST_FOOTPRINT_CELLS:
                claim = f"the steps' footprints have {all_footprint_cells} cells; the most is {MOST_FOOTPRINT_CELLS}"
                raise Refusal("too_large", f"{label}: {claim}", "footprint")
            allowance.require(WORK_PER_FOOTPRINT_CELL * all_footprint_cells)
            names, numbers = _operands_of(operator, step, inputs)
            steps.append(Step(step.name, operator, names, options_of(operator, step) | numbers))
    return job_of(steps, inputs, request.outputs, request)


def _operands_of(operator: Operator, step: StepHead, inputs: Container[str]) -> tuple[dict[str, str], dict[str, Any]]:
    """Return the names of a step's tensors and its numbers, by role. A tensor called "NaN" hides that number."""
    given = {role: value for role in operator.tensors if (value := getattr(step, role)) is not None}
    names = {
        role: value
        for role, value in given.items()
        if isinstance(value, str) and (operator.has_route or value in inputs or named_number(value) is None)
    }
    return names, {role: value for role, value in given.items() if role not in names}


def _validated_step(fields: Message, pipeline: PipelineRequest[Any]) -> tuple[Operator, StepHead]:
    """Check which fields a step has. One that does not say which axes are spatial takes the pipeline's axes."""
    head = validate(StepHead, {key: fields.get(key) for key in StepHead.model_fields})
    if head.op not in STEPS:
        raise ArgumentError(f"op {shown(head.op)} is not an operator; {suggestion(head.op, STEPS)}", "op")
    for field in Placement.model_fields.keys() & fields.keys():
        raise ArgumentError(f"{field} is the whole pipeline's; put it beside steps", field)
    operator = STEPS[head.op]
    if (
        "data_format" in operator.definition.fields()
        and fields.get("axes") is None
        and fields.get("data_format") is None
    ):
        if pipeline.axes is not None and "axes" not in operator.definition.fields():
            raise ArgumentError(f"{head.op} takes no axes; give them to the other steps, or use data_format", "axes")
        shared = {"axes": pipeline.axes, "data_format": pipeline.data_format}
        fields = fields | {name: value for name, value in shared.items() if value is not None}
    step = validate(step_model(operator), fields)
    assert isinstance(step, StepHead)
    return operator, step
