"""This module defines the native routes: `/<operator>`, `/<operator>/shape` and `/pipeline`."""

from abc import abstractmethod
from collections.abc import Mapping
from typing import Any, NamedTuple

from fastapi import FastAPI

from opserve_core import wire
from opserve_core.arrays.specs import TensorSpec
from opserve_core.operators import OPERATORS, Operator

from ..engine.cost import WORK_TO_CHECK_A_TENSOR, Allowance
from ..engine.engine import Engine
from ..engine.jobs import Arrays, Job
from ..engine.regions import Loan
from ..errors import Refusal
from ..requests.decoding import Message, decode, reader_of_tensors
from ..requests.planning import Planner
from ..requests.ranges import RESULTS_IN, borrow_input, borrow_results, shared_inputs
from .endpoint import Endpoint, ParsedRequest, Parser
from .exchange import Exchange, Reply
from .file_bodies import file_parser, takes_a_file
from .media import FILE_TYPES, negotiate
from .shared_memory import loan_for

_ADVICE_ON_QUERIES = (
    "a JSON or msgpack body holds all of a request's fields, so move them into the body. "
    f"If the body is a file, give its Content-Type: {', '.join(FILE_TYPES)}"
)


def _reply(message: Message, media_type: str, lists: bool = False, strides: bool = False) -> Reply:
    try:
        body = wire.encode(message, media_type, lists=lists, strides=strides)
    except wire.WireError:  # This happens only where --max-output-bytes has been raised.
        raise Refusal("too_large", "a result is past the 4 GiB that a msgpack bin holds; ask for JSON") from None
    return Reply(body, body.nbytes, media_type)


class _Call(NamedTuple):
    """This is a planned request, before any shared memory is looked up."""

    job: Job
    tensors: Mapping[str, Any]
    is_pipeline: bool

    def parsed(self, media_type: str, places: Message | None = None) -> ParsedRequest:
        """Return the parsed request. `places` describes the results, if they go to shared memory."""
        job = self.job
        lists = not places and all(type(self.tensors[name].get("data")) is list for name in job.inputs)

        def write_reply(arrays: Arrays, device: str) -> Reply:
            results = places or arrays
            message: Message = {"outputs": results} if self.is_pipeline else {**results}
            return _reply(message | {"device": device}, media_type, lists, job.with_strides)

        inputs = reader_of_tensors(job, self.tensors, "tensors" if self.is_pipeline else None)
        return ParsedRequest(job, inputs, write_reply, job.output_size if lists else 0)

    def parsed_with_loan(self, media_type: str, results_in: object, loan: Loan) -> ParsedRequest:
        job, tensors = self.job, dict(self.tensors)
        for name in shared_inputs(job, tensors):
            tensors[name] = borrow_input(tensors[name], "tensors" if self.is_pipeline else name, loan)
        targets, ranges = ({}, {}) if results_in is None else borrow_results(job, results_in, loan)
        places = {name: _header(job.outputs[name], job.with_strides) | {"data": at} for name, at in ranges.items()}
        return self._replace(tensors=tensors).parsed(media_type, places)._replace(loan=loan, targets=targets)


def _header(spec: TensorSpec, with_strides: bool) -> Message:
    return {"dtype": spec.dtype.name, "shape": spec.shape} | ({"strides": spec.strides} if with_strides else {})


class _Native(Endpoint):
    subject: str

    @abstractmethod
    def plan(self, message: Message, reply_type: str, allowance: Allowance) -> _Call | Reply: ...

    def file_parser(self, media_type: str, exchange: Exchange) -> Parser:
        rule = "a file may be the body only of a request to run an operator whose one tensor is input"
        raise Refusal("unsupported_media_type", f"{rule}; send {wire.JSON} or {wire.MSGPACK}, not {media_type}")

    def parser(self, exchange: Exchange) -> Parser:
        exchange.subject, headers = self.subject, exchange.headers
        body_type, reply_type = negotiate(headers.get(b"content-type", b""), headers.get(b"accept", b""))
        if body_type in FILE_TYPES:
            return self.file_parser(body_type, exchange)
        exchange.refuse_query(_ADVICE_ON_QUERIES)

        def parse(body: memoryview, allowance: Allowance) -> ParsedRequest | Reply:
            message = decode(body, body_type, self.engine.settings, allowance)
            results_in = message.pop(RESULTS_IN, None)
            if isinstance(call := self.plan(message, reply_type, allowance), Reply):
                return call
            shared = shared_inputs(call.job, call.tensors)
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


class _Results(_OneOperator):
    def file_parser(self, media_type: str, exchange: Exchange) -> Parser:
        if takes_a_file(self.operator):
            return file_parser(self.operator, media_type, exchange, self.planner)
        return super().file_parser(media_type, exchange)

    def plan(self, message: Message, reply_type: str, allowance: Allowance) -> _Call:
        return _Call(self.planner.call(self.operator, message, allowance), message, is_pipeline=False)


class _Shapes(_OneOperator):
    def plan(self, message: Message, reply_type: str, allowance: Allowance) -> Reply:
        job = self.planner.call(self.operator, message, allowance)
        self.engine.devices.named_by(job)  # This refuses a device that is not there.
        return _reply({name: _header(spec, job.with_strides) for name, spec in job.outputs.items()}, reply_type)


def add_routes(app: FastAPI, engine: Engine, planner: Planner) -> None:
    _Pipeline(engine, planner).add_to(app, "/pipeline")
    for name, operator in OPERATORS.items():
        _Results(engine, planner, operator).add_to(app, f"/{name}")
    for name, operator in OPERATORS.items():
        _Shapes(engine, planner, operator).add_to(app, f"/{name}/shape")
