"""This module decides who may use shared memory, and has the routes of Triton's `system_shared_memory`."""

import asyncio
import ipaddress
from collections.abc import Mapping
from typing import Annotated, Any

from fastapi import FastAPI, Request
from pydantic import Field, Strict

from opserve_core import wire
from opserve_core.errors import ArgumentError

from ..engine.cost import MOST_INLINE_WORK, Allowance
from ..engine.engine import Engine
from ..engine.regions import Loan, Registration
from ..errors import Refusal
from ..requests.decoding import decode
from ..requests.planning import Planner
from ..requests.schemas import Length
from ..requests.validation import validate
from ..settings import flag
from .endpoint import Endpoint, Parser
from .exchange import SCOPE_KEY, Exchange, Reply
from .protocol_maps import ProtocolMap

_ROOT = "/v2/systemsharedmemory"
_LONGEST_NAME = 128
_IS_OFF = f"shared memory is off; start the server with {flag('allow_shared_memory')}"
# A proxy or a web page on this machine speaks for somebody who is not.
_RELAY_HEADERS = (b"forwarded", b"x-forwarded-for", b"x-real-ip", b"via", b"origin")


def _is_loopback(host: str) -> bool:
    try:
        address = ipaddress.ip_address(host)
    except ValueError:
        return False
    return (getattr(address, "ipv4_mapped", None) or address).is_loopback


def _check_peer(exchange: Exchange) -> None:
    relay_headers = (*_RELAY_HEADERS, exchange.settings.forwarded_header.encode())
    if not _is_loopback(exchange.peer) or any(name in exchange.headers for name in relay_headers):
        raise Refusal("forbidden", "shared memory is only for programs that connect to a loopback address, directly")


def loan_for(exchange: Exchange, engine: Engine, field: str) -> Loan:
    """Return a loan for a request whose `field` names a region, or refuse the request."""
    if not exchange.settings.allow_shared_memory:
        raise ArgumentError(_IS_OFF, field)
    _check_peer(exchange)
    return Loan(engine.regions)


def _region_name(exchange: Exchange, path_params: Mapping[str, str]) -> str | None:
    """Refuse a request that may not use these routes. Return the region's name, if the path has one."""
    if not exchange.settings.allow_shared_memory:
        raise Refusal("not_found", _IS_OFF)
    _check_peer(exchange)
    exchange.refuse_query("give a region's name in the path, and its other fields in the body")
    name = path_params.get("name")
    if name and len(name) > _LONGEST_NAME:
        raise ArgumentError(f"a region's name has at most {_LONGEST_NAME} characters", "name")
    return name


class _RegisterRequest(ProtocolMap):
    key: Annotated[str, Strict()]
    offset: Length = 0
    byte_size: Annotated[Length, Field(gt=0)]


class _Register(Endpoint):
    def parser(self, exchange: Exchange) -> Parser:
        name = str(_region_name(exchange, exchange.path_params))

        def register(body: memoryview, allowance: Allowance) -> Reply:
            request = validate(_RegisterRequest, decode(body, wire.JSON, self.engine.settings, allowance))
            # Registering may wait for a lock and for the system, so it needs a worker.
            allowance.require(MOST_INLINE_WORK + 1)
            self.engine.regions.register(Registration(name, request.key, request.offset, request.byte_size))
            return Reply([b"{}"], 2, wire.JSON)

        return register


def add_routes(app: FastAPI, engine: Engine, planner: Planner) -> None:
    async def status(request: Request) -> list[dict[str, Any]]:
        name = _region_name(request.scope[SCOPE_KEY], request.path_params)
        registrations = await asyncio.to_thread(engine.regions.registrations)
        if name:
            registrations = [engine.regions.named(name, None).registration]
        return [registration._asdict() for registration in registrations]

    async def unregister(request: Request) -> dict[str, Any]:
        await asyncio.to_thread(engine.regions.unregister, _region_name(request.scope[SCOPE_KEY], request.path_params))
        return {}

    for path in (_ROOT, f"{_ROOT}/region/{{name}}"):
        app.add_api_route(f"{path}/status", status, include_in_schema=False)
        app.add_api_route(f"{path}/unregister", unregister, methods=["POST"], include_in_schema=False)
    _Register(engine, planner).add_to(app, f"{_ROOT}/region/{{name}}/register")
