"""Every route with tensors receives the body, reads it as a job, has the engine run that, and replies."""

import contextlib
import functools
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from types import MappingProxyType
from typing import NamedTuple, TypeAlias

import numpy as np
from fastapi import FastAPI
from starlette.routing import Match, Route
from starlette.types import Receive, Scope, Send

from opserve_kernels import DeviceLostError

from ..engine.admission import Ticket
from ..engine.cost import WORK_PER_LIST_ITEM, Allowance
from ..engine.engine import Engine
from ..engine.jobs import Arrays, Job
from ..engine.limits import past_limit
from ..engine.regions import Loan
from ..requests.decoding import ADVICE_ON_LISTS, BYTES_PER_LIST_ITEM, InputReader
from ..requests.planning import Planner
from .bodies import read_body
from .exchange import SCOPE_KEY, Exchange, Reply
from .hangups import CancelledOnHangUp
from .reports import describe_in_span

SHORT_REPLY_BYTES = 1 << 16
_NO_MATCH = Match.NONE


class ParsedRequest(NamedTuple):
    job: Job
    inputs: InputReader
    write_reply: Callable[[Arrays, str], Reply]  # This takes the results and the device's name.
    listed_values: int = 0  # The reply has this many of the results' values in lists.
    encoding_work: int = 0  # Writing the reply takes this much work beside its lists.
    encoding_bytes: int = 0  # It also takes this much memory beside its lists and the results.
    loan: Loan | None = None  # This is set if the request uses shared memory.
    # These are the ranges of shared memory that results are written to.
    targets: Mapping[str, memoryview] = MappingProxyType({})


# A parser decodes and plans a body. If it returns a reply, there is nothing to run.
Parser: TypeAlias = Callable[[memoryview, Allowance], ParsedRequest | Reply]


class _Route(Route):
    """The router tries a hundred of these in turn, so this route rules most paths out before it tries its pattern."""

    @functools.cached_property
    def _ending(self) -> str:
        return self.path.rpartition("}")[2]

    def matches(self, scope: Scope) -> tuple[Match, Scope]:
        if not scope["path"].endswith(self._ending):
            return _NO_MATCH, {}
        match, found = super().matches(scope)
        return match, {**found, "route": self}  # Middleware finds FastAPI's own routes under this key too.


class Endpoint(ABC):
    """An endpoint is a bare ASGI app. FastAPI's own parsing would copy the body, and echo it in a refusal."""

    advice_on_lists = ADVICE_ON_LISTS

    def __init__(self, engine: Engine, planner: Planner) -> None:
        self.engine, self.planner = engine, planner

    @abstractmethod
    def parser(self, exchange: Exchange) -> Parser:
        """Return the parser for this request's body. This may refuse the request before any of the body is read."""

    def add_to(self, app: FastAPI, path: str) -> None:
        app.router.routes.append(_Route(path, self, methods=["POST"], include_in_schema=False))

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        exchange: Exchange = scope[SCOPE_KEY]
        exchange.path_params = scope["path_params"]
        parse = self.parser(exchange)
        with Ticket(self.engine.admission, exchange.caller) as ticket:
            try:
                reply = await self._answer(exchange, ticket, parse)
            except (MemoryError, DeviceLostError) as error:
                self.engine.recover_from(error)
                raise
            describe_in_span(exchange)
            if reply.nbytes > SHORT_REPLY_BYTES:
                await exchange.stream(reply, ticket)
                return
            reply = reply._replace(pieces=[b"".join(reply.pieces)])
        await exchange.respond(reply)  # This copy holds no room, so a client that is slow to read it harms nobody.

    async def _answer(self, exchange: Exchange, ticket: Ticket, parse: Parser) -> Reply:
        engine, began = self.engine, time.perf_counter()
        body = await read_body(exchange, ticket, engine)
        received = ticket.clock()
        with CancelledOnHangUp(exchange, ticket):
            parsed = await engine.perform_unmeasured(functools.partial(parse, body), ticket)
            if isinstance(parsed, Reply):
                return parsed
            job, listed = parsed.job, parsed.listed_values
            if job.footprint_cells:
                await ticket.add_input(job.footprint_cells, pooled=False)
            engine.check(job)
            given = await self._arrays(parsed, ticket)
            decoded = ticket.clock()
            reply_bytes = parsed.encoding_bytes + BYTES_PER_LIST_ITEM * listed
            results, compute = await self._run(job, given, exchange, ticket, reply_bytes)
            if parsed.loan:
                parsed.loan.check_whole()
            computed, writing = ticket.clock(), functools.partial(parsed.write_reply, results, str(exchange.device))
            reply = await engine.perform(writing, parsed.encoding_work + WORK_PER_LIST_ITEM * listed, ticket)
        encode = ticket.clock() - computed
        queue = time.perf_counter() - decoded - compute - encode  # This is the time that no other stage claims.
        receive, decode = received - began, decoded - received
        exchange.stage_milliseconds = 1e3 * receive, 1e3 * decode, 1e3 * queue, 1e3 * compute, 1e3 * encode
        return reply

    async def _run(
        self, job: Job, given: Arrays, exchange: Exchange, ticket: Ticket, further_bytes: int
    ) -> tuple[Arrays, float]:
        """Run a job as `Engine.run` does, and note its device in the exchange."""
        engine = self.engine
        named = engine.devices.named_by(job)
        device = named or await engine.choose_device(job, ticket)
        if not named and device is not engine.devices.cpu:
            exchange.device = device.name
            # Other programs may have filled the GPU. The caller did not ask for it, so the CPU takes over.
            with contextlib.suppress(MemoryError):
                return await engine.run(job, device, given, ticket, further_bytes)
            device = engine.devices.cpu
        exchange.device = device.name
        return await engine.run(job, device, given, ticket, further_bytes)

    async def _arrays(self, parsed: ParsedRequest, ticket: Ticket) -> Arrays:
        """Return the arrays of the inputs, and of the results that are written in place."""
        engine, job = self.engine, parsed.job
        if parsed.listed_values > engine.settings.max_list_items:
            claim = f"the reply would list {parsed.listed_values} values; {self.advice_on_lists}"
            raise past_limit(engine.settings, "max_list_items", claim)
        if parsed.inputs.nbytes:
            await ticket.add_input(parsed.inputs.nbytes, pooled=False)
        given = await engine.perform(parsed.inputs.read, parsed.inputs.work, ticket)
        for name, target in parsed.targets.items():
            spec = job.outputs[name]
            given[name] = np.ndarray(spec.shape, spec.dtype, target, strides=spec.byte_strides)
        return given
