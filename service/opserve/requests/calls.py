"""This module turns one operator's request into a job, before anything is allocated."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

from pydantic import BaseModel

from opserve_core.arrays.dtypes import DTYPES
from opserve_core.arrays.specs import TensorSpec, live_strides
from opserve_core.devices import device_name
from opserve_core.errors import ArgumentError, shown
from opserve_core.graph import Graph, Step, check
from opserve_core.operators import Operator

from ..engine.cost import WORK_PER_FOOTPRINT_CELL, WORK_TO_CHECK_A_STEP, WORK_TO_CHECK_A_TENSOR, Allowance
from ..engine.jobs import Job
from ..errors import Refusal
from ..settings import Settings
from .decoding import Message
from .footprints import check_footprint_form, footprint_cells
from .schemas import Placement, TensorHeader, header_model
from .validation import validate


def options_of(operator: Operator, request: BaseModel) -> dict[str, Any]:
    """Return a request's, or a step's, fields that belong to the operator and are not tensors."""
    options = {name: value for name, value in request if name in operator.definition.option_names()}
    check_footprint_form(options.get("footprint"))
    return options


def job_of(steps: Sequence[Step], inputs: Mapping[str, TensorSpec], outputs: Sequence[str], request: Placement) -> Job:
    """Check the graph of these steps. Results are row-major unless the request says otherwise."""
    layout = request.output_layout if "output_layout" in request.model_fields_set else None
    graph = check(Graph(steps, outputs, request.device, layout), inputs, default_layout="row_major")
    for name, spec in graph.tensors.items():
        # This holds even for an empty batch: no array, and no msgpack integer, can describe such a tensor.
        if math.prod(filter(None, spec.shape)) * spec.dtype.itemsize >= 2**63:
            raise Refusal("too_large", f"{shown(name)} of shape {shown(list(spec.shape))} is past 2^63 bytes")
    return Job(graph, device_name(request.device), with_strides=request.output_layout != "row_major")


def spec_of_header(header: TensorHeader, name: str, field: str, settings: Settings) -> TensorSpec:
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
    inputs = {name: spec_of_header(header, name, name, settings) for name, header in headers.items() if header}
    step = Step("", operator, {role: role for role in inputs}, options_of(operator, request))
    return job_of([step], inputs, [], request)
