"""One operator's request as a job, before anything is allocated."""

import math
from collections.abc import Mapping

from pydantic import BaseModel

from opserve_core.arrays.dtypes import DTYPES
from opserve_core.arrays.specs import Layout, TensorSpec, live_strides
from opserve_core.devices import device_name
from opserve_core.errors import ArgumentError, shown
from opserve_core.operators import Operator
from opserve_core.operators.problem import Problem

from ..engine.cost import WORK_PER_FOOTPRINT_CELL, WORK_TO_CHECK_A_STEP, WORK_TO_CHECK_A_TENSOR, Allowance
from ..engine.jobs import Job, Step
from ..errors import Refusal
from ..settings import Settings
from .decoding import Message
from .footprints import check_footprint_form, footprint_cells
from .schemas import Placement, TensorHeader, header_model
from .validation import validate


def problem_of(operator: Operator, request: BaseModel, specs: Mapping[str, TensorSpec], **overrides: object) -> Problem:
    options = {name: value for name, value in request if name in operator.definition.option_names()}
    check_footprint_form(options.get("footprint"))
    return operator.problem(**specs, **(options | overrides))


def reply_layout(request: Placement, data_format: object) -> Layout | None:
    """A `data_format` takes the place of the default layout. With one that was asked for, it is refused."""
    is_default = "output_layout" not in request.model_fields_set
    return None if is_default and data_format is not None else request.output_layout


def job_of(inputs: Mapping[str, TensorSpec], steps: list[Step], outputs: list[str], request: Placement) -> Job:
    job = Job(inputs, steps, outputs, device_name(request.device), str(request.output_layout))
    for name, spec in job.tensors.items():
        # Even with an empty batch: no array, and no msgpack integer, can describe such a tensor.
        if math.prod(filter(None, spec.shape)) * spec.dtype.itemsize >= 2**63:
            raise Refusal("too_large", f"{shown(name)} of shape {shown(list(spec.shape))} is past 2^63 bytes")
    return job


def spec_of(header: TensorHeader, name: str, field: str, settings: Settings) -> TensorSpec:
    if len(header.shape) > settings.max_rank:
        raise ArgumentError(f"{name} has {len(header.shape)} axes; {settings.cite('max_rank')}", field)
    try:
        spec = TensorSpec(header.shape, DTYPES[header.dtype], header.strides)
    except ArgumentError as error:
        raise ArgumentError(f"{name}: {error}", field) from None
    return spec if header.strides is None else TensorSpec(spec.shape, spec.dtype, live_strides(spec))


def plan_call(operator: Operator, message: Message, allowance: Allowance, settings: Settings) -> Job:
    allowance.require(WORK_TO_CHECK_A_STEP + WORK_TO_CHECK_A_TENSOR)
    request = validate(header_model(operator), message)
    assert isinstance(request, Placement)
    allowance.require(WORK_PER_FOOTPRINT_CELL * footprint_cells(request, operator.rank))
    headers = {name: getattr(request, name) for name in operator.tensors}
    inputs = {name: spec_of(header, name, name, settings) for name, header in headers.items() if header}
    layout = reply_layout(request, message.get("data_format"))
    problem = problem_of(operator, request, inputs, output_layout=layout)
    step = Step(problem, {role: role for role in (*problem.inputs, *problem.outputs)})
    return job_of(inputs, [step], list(problem.outputs), request)
