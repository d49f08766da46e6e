"""The native face: `/<operator>`, `/<operator>/shape` and `/pipeline`."""

import functools
from collections.abc import Callable, Mapping
from typing import Any

from opserve_client import wire

from .endpoint import Endpoint
from .engine import Arrays, Call, Engine, Parse
from .errors import Refusal
from .exchange import Exchange, Reply
from .jobs import Job
from .media import negotiate
from .operators import OPERATORS, Operator
from .planning import Message


class _Native(Endpoint):
    """`plan` takes the decoded request and the reply's media type."""

    def __init__(self, engine: Engine, subject: str, plan: Callable[[Message, str], Call | Reply]) -> None:
        super().__init__(engine)
        self._subject, self._plan = subject, plan

    def parser(self, exchange: Exchange) -> Parse:
        exchange.subject = self._subject
        request, reply = negotiate(exchange.headers.get(b"content-type", b""), exchange.headers.get(b"accept", b""))
        return lambda body: self._plan(self.engine.decode(body, request), reply)


def _reply(message: Message, media_type: str, lists: bool = False, strides: bool = False) -> Reply:
    try:
        body = wire.encode(message, media_type, lists=lists, strides=strides)
    except wire.WireError:  # only where --max-output-bytes has been raised
        raise Refusal("too_large", "a result is past the 4 GiB that a msgpack bin holds; ask for JSON") from None
    return Reply(body, body.nbytes, media_type)


def _call(job: Job, tensors: Mapping[str, Any], media_type: str, pipeline: bool = False) -> Call:
    lists = all(type(tensors[name].get("data")) is list for name in job.inputs)

    def reply(results: Arrays, device: str) -> Reply:
        message: Message = {"outputs": results, "device": device} if pipeline else {**results, "device": device}
        return _reply(message, media_type, lists, job.with_strides)

    return Call(job, tensors, reply, job.output_size if lists else 0, "tensors" if pipeline else None)


def _plan_operator(engine: Engine, operator: Operator, message: Message, media_type: str) -> Call:
    return _call(engine.planner.call(operator, message), message, media_type)


def _plan_pipeline(engine: Engine, message: Message, media_type: str) -> Call:
    return _call(engine.planner.pipeline(message), message["tensors"], media_type, pipeline=True)


def _answer_shape(engine: Engine, operator: Operator, message: Message, media_type: str) -> Reply:
    job = engine.planner.call(operator, message)
    engine.devices.choose(job)
    shapes = {
        name: {"dtype": spec.dtype.name, "shape": spec.shape} | ({"strides": spec.strides} if job.with_strides else {})
        for name, spec in job.outputs.items()
    }
    return _reply(shapes, media_type)


def endpoints(engine: Engine) -> dict[str, Endpoint]:
    """Each POST route by its path."""
    table: dict[str, Endpoint] = {"/pipeline": _Native(engine, "pipeline", functools.partial(_plan_pipeline, engine))}
    for name, operator in OPERATORS.items():
        table[f"/{name}"] = _Native(engine, name, functools.partial(_plan_operator, engine, operator))
        table[f"/{name}/shape"] = _Native(engine, name, functools.partial(_answer_shape, engine, operator))
    return table
