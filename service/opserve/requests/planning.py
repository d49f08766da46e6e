"""From a decoded request to a job, before anything is allocated."""

import dataclasses
import math
import sys
from collections.abc import Callable, Iterable, Mapping
from typing import Any

from pydantic import BaseModel

from opserve_client.wire import DTYPES
from opserve_kernels import ArgumentError, TensorSpec
from opserve_kernels.caches import SizedCache
from opserve_kernels.devices import device_name
from opserve_kernels.errors import shown
from opserve_kernels.problems import Problem
from opserve_kernels.stopping import current_stop_flag
from opserve_kernels.tensors import live_strides

from ..engine.cost import WORK_TO_CHECK_A_STEP, WORK_TO_CHECK_A_TENSOR, Allowance
from ..engine.jobs import Job, Step, blame
from ..errors import Refusal
from ..settings import Settings
from .decoding import Message
from .operators import OPERATORS, Operator
from .schemas import Name, Pipeline, Placement, StepHead, TensorHeader
from .validation import suggestion, validate

CACHED_JOBS_BYTES = 16 << 20
MOST_CACHED_ENTRIES = 1024  # fields or tensors; writing the key for many more would hold the GIL for long


class _NamedTensors(BaseModel):
    tensors: dict[Name, TensorHeader]


def _without_data(message: Message, names: Iterable[str]) -> Message:
    return message | {name: message[name] | {"data": None} for name in names if type(message.get(name)) is dict}


def _problem(operator: Operator, request: BaseModel, specs: Mapping[str, TensorSpec], layout: object) -> Problem:
    fields = {name: getattr(request, name) for name in operator.family.fields.model_fields}
    return operator.family.rule(operator.rank, **(fields | dict(specs)), output_layout=layout)


def _job(inputs: Mapping[str, TensorSpec], steps: list[Step], outputs: list[str], request: Placement) -> Job:
    job = Job(inputs, steps, outputs, device_name(request.device), str(request.output_layout))
    for name, spec in job.tensors.items():
        # Even with an empty batch: no array, and no msgpack integer, can describe such a tensor.
        if math.prod(filter(None, spec.shape)) * spec.dtype.itemsize >= 2**63:
            raise Refusal("too_large", f"{shown(name)} of shape {shown(list(spec.shape))} is past 2^63 bytes")
    return job


class Planner:
    """Plans are cached by the request's text, so a repeated one is neither validated nor measured again."""

    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._jobs: SizedCache[Job] = SizedCache(CACHED_JOBS_BYTES)

    def call(self, operator: Operator, message: Message, allowance: Allowance) -> Job:
        headers = _without_data(message, operator.tensors)
        return self._cached(operator.name, headers, lambda: self._plan_call(operator, headers, allowance))

    def pipeline(self, message: Message, allowance: Allowance) -> Job:
        if type(tensors := message.get("tensors")) is dict:
            if len(tensors) > MOST_CACHED_ENTRIES:
                return self._plan_pipeline(message, allowance)
            message = message | {"tensors": _without_data(tensors, tensors)}
        return self._cached("pipeline", message, lambda: self._plan_pipeline(message, allowance))

    def _cached(self, route: str, headers: Message, plan: Callable[[], Job]) -> Job:
        if len(headers) > MOST_CACHED_ENTRIES:
            return plan()
        text = repr(headers)  # unlike ==, repr tells true from 1
        if (job := self._jobs.get((route, text))) is None:
            job = plan()
            self._jobs.put((route, text), job, sys.getsizeof(text) + job.cached_bytes)
        return job

    def _spec(self, header: TensorHeader, name: str, field: str) -> TensorSpec:
        if len(header.shape) > self._settings.max_rank:
            raise ArgumentError(f"{name} has {len(header.shape)} axes; {self._settings.cite('max_rank')}", field)
        try:
            spec = TensorSpec(header.shape, DTYPES[header.dtype], header.strides)
        except ArgumentError as error:
            raise ArgumentError(f"{name}: {error}", field) from None
        return spec if header.strides is None else TensorSpec(spec.shape, spec.dtype, live_strides(spec))

    def _plan_call(self, operator: Operator, message: Message, allowance: Allowance) -> Job:
        allowance.require(WORK_TO_CHECK_A_STEP + WORK_TO_CHECK_A_TENSOR)
        request = validate(operator.header_model, message)
        assert isinstance(request, Placement)
        headers = {name: getattr(request, name) for name in operator.tensors}
        inputs = {name: self._spec(header, name, name) for name, header in headers.items() if header}
        problem = _problem(operator, request, inputs, request.output_layout)
        step = Step(problem, {role: role for role in (*problem.inputs, *problem.outputs)})
        return _job(inputs, [step], list(problem.outputs), request)

    def _plan_pipeline(self, message: Message, allowance: Allowance) -> Job:
        allowance.require(WORK_TO_CHECK_A_STEP + WORK_TO_CHECK_A_TENSOR)
        tensors = message.get("tensors")
        request = validate(Pipeline[Any], message | {"tensors": {}} if type(tensors) is dict else message)
        assert isinstance(tensors, dict)
        if len(request.steps) > self._settings.max_steps:
            sentence = f"there are {len(request.steps)} steps; {self._settings.cite('max_steps')}"
            raise Refusal("too_large", sentence, "steps")
        allowance.require(WORK_TO_CHECK_A_STEP * len(request.steps) + WORK_TO_CHECK_A_TENSOR * len(tensors))
        inputs = {}
        for name, tensor in tensors.items():
            # One at a time: Pydantic holds the GIL, and would go on to describe every bad one.
            current_stop_flag().check()
            header = validate(_NamedTensors, {"tensors": {name: tensor}}).tensors[name]
            inputs[name] = self._spec(header, f"tensor {shown(name)}", "tensors")
        known, steps, names = dict(inputs), [], set[str]()
        returned = {name.rpartition(".")[0] for name in request.outputs}
        for at, fields in enumerate(request.steps):
            given_name = fields.get("name")
            label = f"steps[{at}] ({shown(given_name)})" if isinstance(given_name, str) else f"steps[{at}]"
            try:
                head = validate(StepHead, {key: fields.get(key) for key in StepHead.model_fields})
                if head.name in names:
                    raise ArgumentError("an earlier step has this name", "name")
                names.add(head.name)
                # A result that nobody is sent keeps its input's layout, which is the faster one to write.
                layout = request.output_layout if head.name in returned else None
                steps.append(_plan_step(head, fields, known, layout, label))
            except ArgumentError as error:
                raise blame(label, error) from None
        results = dict.fromkeys(name for name in known if name not in inputs)
        for name in request.outputs:
            if name not in results:
                raise ArgumentError(
                    f"outputs has {shown(name)}, no step's result; {suggestion(name, results)}", "outputs"
                )
        read = {*request.outputs, *(step.names[role] for step in steps for role in step.problem.inputs)}
        return _job(inputs, [_without_unread_indices(step, read) for step in steps], request.outputs, request)


def _plan_step(head: StepHead, fields: Message, known: dict[str, TensorSpec], layout: object, label: str) -> Step:
    """Check one step against the `known` tensors, and add its results to them."""
    if head.op not in OPERATORS:
        raise ArgumentError(f"op {shown(head.op)} is not an operator; {suggestion(head.op, OPERATORS)}", "op")
    for field in Placement.model_fields.keys() & fields.keys():
        raise ArgumentError(f"{field} is the whole pipeline's; put it beside steps", field)
    operator = OPERATORS[head.op]
    request = validate(operator.step_model, fields)
    names = {role: name for role in operator.tensors if (name := getattr(request, role))}
    for role, name in names.items():
        if name not in known:
            rule = f"is not a tensor or an earlier step's result; {suggestion(name, known)}"
            raise ArgumentError(f"{role} {shown(name)} {rule}", role)
    problem = _problem(operator, request, {role: known[name] for role, name in names.items()}, layout)
    for role, spec in problem.outputs.items():
        names[role] = f"{head.name}.{role}"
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
