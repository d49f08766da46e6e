"""This module reports a request in the log and in its span. Neither may hold any text that the caller chose."""

import contextlib
import functools
import ipaddress
import logging
from typing import Any

from opentelemetry import trace

from opserve_core.operators import STEPS

from ..errors import Refusal
from ..requests.schemas import Fields
from .exchange import STAGES, Exchange
from .protocol_maps import ProtocolMap

log = logging.getLogger(__name__)


def _fields_below(model: type[Fields | ProtocolMap]) -> set[str]:
    return set(model.model_fields).union(*map(_fields_below, model.__subclasses__()))


@functools.cache
def _known_fields() -> set[str]:
    names = {"results_in", "binary_data_output"} | _fields_below(Fields) | _fields_below(ProtocolMap)
    return names.union(*({*operator.definition.fields(), *operator.results} for operator in STEPS.values()))


def _about_refusal(refusal: Refusal | None) -> dict[str, str | None]:
    if refusal is None:
        return {}
    # The name of a field that does not exist is the caller's own text.
    field = refusal.field if refusal.field is None or refusal.field in _known_fields() else "other"
    return {"code": refusal.code, "field": field, "limit": refusal.limit}


def _forwarded_address(exchange: Exchange) -> str | None:
    with contextlib.suppress(ValueError):  # Anything but an address is the caller's text, and so is an IPv6 zone.
        return str(ipaddress.ip_address(exchange.forwarded_for.decode().strip("[]").partition("%")[0]))
    return None


def describe_in_span(exchange: Exchange) -> None:
    """Add what the service knows of a request to its span. Call this before the reply ends, which ends the span."""
    span = trace.get_current_span()
    if span.is_recording():
        facts: dict[str, Any] = {"operator": exchange.subject, "device": exchange.device}
        facts |= {f"{stage}_ms": ms for stage, ms in zip(STAGES, exchange.stage_milliseconds, strict=False)}
        facts |= _about_refusal(exchange.refusal)
        span.set_attributes({f"opserve.{name}": value for name, value in facts.items() if value is not None})


def log_request(exchange: Exchange, route: str, seconds: float) -> None:
    level = logging.DEBUG if exchange.status < 400 else logging.INFO if exchange.status < 500 else logging.WARNING
    if log.isEnabledFor(level):
        span = trace.get_current_span().get_span_context()
        # The line has the route and the code. The path and the message may hold what the caller sent.
        fields = {
            "request_id": exchange.id.decode(),
            "trace_id": trace.format_trace_id(span.trace_id) if span.is_valid else None,
            "peer": exchange.peer or None,
            "forwarded_for": _forwarded_address(exchange),
            "method": exchange.scope["method"],
            "route": route,
            "status": exchange.status,
            **_about_refusal(exchange.refusal),
            "device": exchange.device,
            "received_bytes": exchange.received_bytes,
            "ms": round(seconds * 1e3, 3),
        }
        log.log(level, "request", extra={"fields": fields})
