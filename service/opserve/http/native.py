"""The native routes: `/<operator>`, `/<operator>/shape` and `/pipeline`."""

from abc import abstractmethod
from collections.abc import Mapping
from typing import Any, NamedTuple

from opserve_core import wire
from opserve_core.errors import ArgumentError
from opserve_core.operators import OPERATORS, Operator
from opserve_core.shared_files import offsets_of
from opserve_core.tensors import TensorSpec

from ..engine.cost import WORK_TO_CHECK_A_TENSOR, Allowance
from ..engine.engine import Engine
from ..engine.jobs import Arrays, Job
from ..engine.regions import Loan
from ..errors import Refusal
from ..requests.decoding import Message, decode
from ..requests.planning import Planner
from ..requests.schemas import Fields, Length, Name
from ..requests.validation import validate
from .endpoint import Endpoint, ParsedRequest, Parser
from .exchange import Exchange, Reply
from .media import negotiate
from .shared_memory import loan_for

RESULTS_IN = "results_in"


def _reply(message: Message, media_type: str, lists: bool = False, strides: bool = False) -> Reply:
    try:
        body = wire.encode(message, media_type, lists=lists, strides=strides)
    except wire.WireError:  # only where --max-output-bytes has been raised
        raise Refusal("too_large", "a result is past the 4 GiB that a msgpack bin holds; ask for JSON") from None
    return Reply(body, body.nbytes, media_type)


class _Range(Fields):
    """Of a registered region of shared memory."""

    region: Name
    offset: Length = 0
    nbytes: Length


def _range(value: object, field: str) -> _Range:
    try:
        return validate(_Range, value if isinstance(value, dict) else {})
    except ArgumentError as error:
        raise ArgumentError(f"{field}, as a range of shared memory: {error}", field) from None


def _is_range(data: object) -> bool:
    return type(data) is dict and "region" in data


class _Call(NamedTuple):
    """A planned request, before any shared memory is looked up."""

    job: Job
    tensors: Mapping[str, Any]
    is_pipeline: bool

    def parsed(self, media_type: str, places: Message | None = None) -> ParsedRequest:
        """`places` describes the results, if they go to shared memory."""
        job = self.job
        lists = not places and all(type(self.tensors[name].get("data")) is list for name in job.inputs)

        def write_reply(arrays: Arrays, device: str) -> Reply:
            results = places or arrays
            message: Message = {"outputs": results} if self.is_pipeline else {**results}
            return _reply(message | {"device": device}, media_type, lists, job.with_strides)

        field = "tensors" if self.is_pipeline else None
        return ParsedRequest(job, self.tensors, write_reply, job.output_size if lists else 0, field)

    def parsed_with_loan(self, media_type: str, results_in: object, loan: Loan) -> ParsedRequest:
        job, tensors = self.job, dict(self.tensors)
        for name in job.inputs:
            if _is_range(data := tensors[name].get("data")):
                field = "tensors" if self.is_pipeline else name
                found = _range(data, field)
                tensors[name] = tensors[name] | {"data": loan.borrow(found.region, found.offset, found.nbytes, field)}
        targets, places = {}, {}
        if results_in is not None:
            found = _range(results_in, RESULTS_IN)
            *offsets, needed = offsets_of(spec.nbytes for spec in job.outputs.values())
            if needed > found.nbytes:
                raise ArgumentError(f"{RESULTS_IN} has {found.nbytes} bytes, and the results need {needed}", RESULTS_IN)
            room = loan.borrow(found.region, found.offset, found.nbytes, RESULTS_IN, to_write=True)
            for (name, spec), offset in zip(job.outputs.items(), offsets, strict=True):
                targets[name] = room[offset : offset + spec.nbytes]
                data = {"region": found.region, "offset": found.offset + offset, "nbytes": spec.nbytes}
                places[name] = _header(spec, job.with_strides) | {"data": data}
        return self._replace(tensors=tensors).parsed(media_type, places)._replace(loan=loan, targets=targets)


def _header(spec: TensorSpec, with_strides: bool) -> Message:
    return {"dtype": spec.dtype.name, "shape": spec.shape} | ({"strides": spec.strides} if with_strides else {})


class _Native(Endpoint):
    subject: str

    @abstractmethod
    def plan(self, message: Message, reply_type: str, allowance: Allowance) -> _Call | Reply: ...

    def parser(self, exchange: Exchange) -> Parser:
        exchange.subject, headers = self.subject, exchange.headers
        body_type, reply_type = negotiate(headers.get(b"content-type", b""), headers.get(b"accept", b""))

        def parse(body: memoryview, allowance: Allowance) -> ParsedRequest | Reply:
            message = decode(body, body_type, self.engine.settings, allowance)
            results_in = message.pop(RESULTS_IN, None)
            if isinstance(call := self.plan(message, reply_type, allowance), Reply):
                return call
            shared = [name for name in call.job.inputs if _is_range(call.tensors[name].get("data"))]
            if not shared and results_in is None:
                return call.parsed(reply_type)
            allowance.require(WORK_TO_CHECK_A_TENSOR * len(shared))
            loan = loan_for(exchange, self.engine, shared[0] if shared else RESULTS_IN)
            return call.parsed_with_loan(reply_type, results_in, loan)

        return parse


class _Pipeline(_Native):
    subject = "pipeline"

    def plan(self, message: Message, reply_type: str, allowance: Allowance) -> _Call:
        return _Call(self.planner.pipeline(message, allowance), message["tensors"], is_pipeline=True)


class _OneOperator(_Native):
    def __init__(self, engine: Engine, planner: Planner, operator: Operator) -> None:
        super().__init__(engine, planner)
        self.operator, self.subject = operator, operator.name

    def plan(self, message: Message, reply_type: str, allowance: Allowance) -> _Call | Reply:
        return _Call(self.planner.call(self.operator, message, allowance), message, is_pipeline=False)


class _Shapes(_OneOperator):
    def plan(self, message: Message, reply_type: str, allowance: Allowance) -> Reply:
        job = self.planner.call(self.operator, message, allowance)
        self.engine.devices.choose(job)  # to refuse a device that is not there
        return _reply({name: _header(spec, job.with_strides) for name, spec in job.outputs.items()}, reply_type)


def endpoints(engine: Engine, planner: Planner) -> dict[str, Endpoint]:
    """Each POST route by its path."""
    table: dict[str, Endpoint] = {"/pipeline": _Pipeline(engine, planner)}
    for name, operator in OPERATORS.items():
        table[f"/{name}"] = _OneOperator(engine, planner, operator)
        table[f"/{name}/shape"] = _Shapes(engine, planner, operator)
    return table
