"""The native routes: `/<operator>`, `/<operator>/shape` and `/pipeline`."""

from abc import abstractmethod
from collections.abc import Mapping
from typing import Any

from opserve_core import wire
from opserve_core.operators import OPERATORS, Operator

from ..engine.cost import Allowance
from ..engine.engine import Engine
from ..engine.jobs import Arrays, Job
from ..errors import Refusal
from ..requests.decoding import Message, decode
from ..requests.planning import Planner
from .endpoint import Endpoint, ParsedRequest, Parser
from .exchange import Exchange, Reply
from .media import negotiate


def _reply(message: Message, media_type: str, lists: bool = False, strides: bool = False) -> Reply:
    try:
        body = wire.encode(message, media_type, lists=lists, strides=strides)
    except wire.WireError:  # only where --max-output-bytes has been raised
        raise Refusal("too_large", "a result is past the 4 GiB that a msgpack bin holds; ask for JSON") from None
    return Reply(body, body.nbytes, media_type)


def _to_run(job: Job, tensors: Mapping[str, Any], media_type: str, *, pipeline: bool) -> ParsedRequest:
    lists = all(type(tensors[name].get("data")) is list for name in job.inputs)

    def write_reply(results: Arrays, device: str) -> Reply:
        message: Message = {"outputs": results, "device": device} if pipeline else {**results, "device": device}
        return _reply(message, media_type, lists, job.with_strides)

    return ParsedRequest(job, tensors, write_reply, job.output_size if lists else 0, "tensors" if pipeline else None)


class _Native(Endpoint):
    subject: str

    @abstractmethod
    def plan(self, message: Message, reply_type: str, allowance: Allowance) -> ParsedRequest | Reply: ...

    def parser(self, exchange: Exchange) -> Parser:
        exchange.subject, headers = self.subject, exchange.headers
        body_type, reply_type = negotiate(headers.get(b"content-type", b""), headers.get(b"accept", b""))

        def parse(body: memoryview, allowance: Allowance) -> ParsedRequest | Reply:
            return self.plan(decode(body, body_type, self.engine.settings, allowance), reply_type, allowance)

        return parse


class _Pipeline(_Native):
    subject = "pipeline"

    def plan(self, message: Message, reply_type: str, allowance: Allowance) -> ParsedRequest:
        return _to_run(self.planner.pipeline(message, allowance), message["tensors"], reply_type, pipeline=True)


class _OneOperator(_Native):
    def __init__(self, engine: Engine, planner: Planner, operator: Operator) -> None:
        super().__init__(engine, planner)
        self.operator, self.subject = operator, operator.name

    def plan(self, message: Message, reply_type: str, allowance: Allowance) -> ParsedRequest | Reply:
        return _to_run(self.planner.call(self.operator, message, allowance), message, reply_type, pipeline=False)


class _Shapes(_OneOperator):
    def plan(self, message: Message, reply_type: str, allowance: Allowance) -> Reply:
        job = self.planner.call(self.operator, message, allowance)
        self.engine.devices.choose(job)  # to refuse a device that is not there
        shapes: Message = {}
        for name, spec in job.outputs.items():
            strides = {"strides": spec.strides} if job.with_strides else {}
            shapes[name] = {"dtype": spec.dtype.name, "shape": spec.shape, **strides}
        return _reply(shapes, reply_type)


def endpoints(engine: Engine, planner: Planner) -> dict[str, Endpoint]:
    """Each POST route by its path."""
    table: dict[str, Endpoint] = {"/pipeline": _Pipeline(engine, planner)}
    for name, operator in OPERATORS.items():
        table[f"/{name}"] = _OneOperator(engine, planner, operator)
        table[f"/{name}/shape"] = _Shapes(engine, planner, operator)
    return table
