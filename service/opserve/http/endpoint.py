"""What every route with tensors does: receive the body, read it as a job, have the engine run that, and reply."""

import functools
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from types import MappingProxyType
from typing import Any, NamedTuple, TypeAlias, TypeVar

import numpy as np
from fastapi import FastAPI
from starlette.routing import Route
from starlette.types import Receive, Scope, Send

from opserve_kernels import DeviceLostError

from ..engine.admission import Ticket
from ..engine.cost import WORK_PER_LIST_ITEM, Allowance
from ..engine.engine import Engine
from ..engine.jobs import Arrays, Job
from ..engine.limits import past_limit
from ..engine.regions import Loan
from ..requests.decoding import ADVICE_ON_LISTS, input_arrays, listed_inputs, work_to_read_arrays
from ..requests.planning import Planner
from .bodies import read_body
from .exchange import SCOPE_KEY, Exchange, Reply
from .hangups import CancelledOnHangUp

Result = TypeVar("Result")

BYTES_PER_LIST_ITEM = 64  # a Python number, and its text


class ParsedRequest(NamedTuple):
    job: Job
    tensors: Mapping[str, Any]  # holds the decoded map of each of the job's inputs
    write_reply: Callable[[Arrays, str], Reply]  # from the results and the device's name
    listed_values: int = 0  # how many of the results' values the reply has in lists
    field: str | None = None  # the field that holds all the tensors, if one does
    loan: Loan | None = None  # if it uses shared memory
    targets: Mapping[str, memoryview] = MappingProxyType({})  # for the results that go there


# Decodes and plans a body. If it gives a reply, there is nothing to run.
Parser: TypeAlias = Callable[[memoryview, Allowance], ParsedRequest | Reply]


class _Stages:
    """Seconds spent on one request, for `Server-Timing`. What no stage claims was spent waiting."""

    def __init__(self) -> None:
        self._started = time.perf_counter()
        self.seconds = {"receive": 0.0, "decode": 0.0, "queue": 0.0, "compute": 0.0, "encode": 0.0}

    def timed(self, stage: str, task: Callable[..., Result], *arguments: Any) -> Result:
        began = time.perf_counter()
        result = task(*arguments)
        self.seconds[stage] += time.perf_counter() - began
        return result

    def end(self, stage: str, less: float = 0) -> None:
        """Give a stage all the time so far that no other has."""
        self.seconds[stage] = max(0.0, time.perf_counter() - self._started - sum(self.seconds.values()) - less)


class Endpoint(ABC):
    """A bare ASGI app: FastAPI's own parsing would copy the body, and echo it in a refusal."""

    advice_on_lists = ADVICE_ON_LISTS

    def __init__(self, engine: Engine, planner: Planner) -> None:
        self.engine, self.planner = engine, planner

    @abstractmethod
    def parser(self, exchange: Exchange) -> Parser:
        """How to read this request's body. It may refuse by the headers alone, before any of the body is read."""

    def add_to(self, app: FastAPI, path: str) -> None:
        self._route = Route(path, self, methods=["POST"], include_in_schema=False)
        app.router.routes.append(self._route)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        scope["route"] = self._route  # as FastAPI's own routes do
        exchange: Exchange = scope[SCOPE_KEY]
        exchange.path_params = scope.get("path_params", {})
        parse = self.parser(exchange)
        with Ticket(self.engine.admission) as ticket:
            try:
                reply = await self._answer(exchange, ticket, parse)
            except (MemoryError, DeviceLostError) as error:
                self.engine.recover_from(error)
                raise
            await exchange.stream(reply, ticket)

    async def _answer(self, exchange: Exchange, ticket: Ticket, parse: Parser) -> Reply:
        stages = _Stages()
        body = await read_body(exchange, ticket, self.engine)
        stages.end("receive", less=ticket.waited_seconds)
        with CancelledOnHangUp(exchange):
            parsing = functools.partial(stages.timed, "decode", parse, body)
            parsed = await self.engine.perform_unmeasured(parsing, ticket)
            return parsed if isinstance(parsed, Reply) else await self._run(parsed, exchange, ticket, stages)

    async def _run(self, parsed: ParsedRequest, exchange: Exchange, ticket: Ticket, stages: _Stages) -> Reply:
        engine, job, listed = self.engine, parsed.job, parsed.listed_values
        if job.footprint_cells:
            await ticket.add_input(job.footprint_cells, pooled=False)
        device = await engine.place(job, ticket)
        if listed > engine.settings.max_list_items:
            claim = f"the reply would list {listed} values; {self.advice_on_lists}"
            raise past_limit(engine.settings, "max_list_items", claim)
        if values := listed_inputs(job, parsed.tensors):
            await ticket.add_input(BYTES_PER_LIST_ITEM * values, pooled=False)
        reading = functools.partial(stages.timed, "decode", input_arrays, job, parsed.tensors, parsed.field)
        work = work_to_read_arrays(job, parsed.tensors) + WORK_PER_LIST_ITEM * values
        given = await engine.perform(reading, work, ticket)
        for name, target in parsed.targets.items():
            spec = job.outputs[name]
            given[name] = np.ndarray(spec.shape, spec.dtype, target, strides=spec.byte_strides)
        exchange.device = device.name
        results, stages.seconds["compute"] = await engine.run(job, device, given, ticket, BYTES_PER_LIST_ITEM * listed)
        if parsed.loan:
            parsed.loan.check_whole()
        writing = functools.partial(stages.timed, "encode", parsed.write_reply, results, device.name)
        reply = await engine.perform(writing, WORK_PER_LIST_ITEM * listed, ticket)
        stages.end("queue")
        exchange.stages = stages.seconds
        return reply
