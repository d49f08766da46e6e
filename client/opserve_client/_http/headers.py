"""This module checks a client's own headers, and adds the API key, the user agent and the current trace."""

import re
import sys
from collections.abc import Mapping

from opserve_core.version import VERSION

from ..errors import invalid

_NAME = re.compile(r"[-!#$%&'*+.^_`|~0-9A-Za-z]+")
# These describe the bodies and the connection, so any value but the SDK's would break a call.
_RESERVED = frozenset(
    {
        "accept",
        "accept-encoding",
        "connection",
        "content-encoding",
        "content-length",
        "content-type",
        "expect",
        "transfer-encoding",
        "upgrade",
    }
)
_SHORTEST_SECRET = 8  # A shorter word, such as "Bearer", may well be in an error page for another reason.


def _is_printable_ascii(text: str) -> bool:
    return text.isascii() and text.isprintable()


def checked_headers(headers: Mapping[str, str] | None) -> dict[str, str]:
    """Return the caller's headers without surrounding spaces. An error never quotes a value, which may be a secret."""
    if headers is None:
        return {}
    if not isinstance(headers, Mapping):
        raise invalid(f"headers is a {type(headers).__name__}; give a dict of names and values", "headers")
    checked: dict[str, str] = {}
    for name, value in headers.items():
        if not (isinstance(name, str) and _NAME.fullmatch(name.strip())):
            # The name is not quoted either, because it may be a whole line such as "X-Token: secret".
            raise invalid("headers: a name must be a word such as X-Tenant, with no space or colon in it", "headers")
        name = name.strip()
        if name.lower() in _RESERVED:
            raise invalid(f"headers: {name} cannot be given, because the SDK decides how tensors travel", "headers")
        if name.lower() in map(str.lower, checked):
            raise invalid(f"headers: {name} is given twice", "headers")
        if not isinstance(value, str):
            raise invalid(f"headers: the value of {name} must be a str, not {type(value).__name__}", "headers")
        if not _is_printable_ascii(value.strip()):
            raise invalid(f"headers: the value of {name} must be one line of printable ASCII", "headers")
        checked[name] = value.strip()
    return checked


def has_authorization(headers: Mapping[str, str]) -> bool:
    return "authorization" in map(str.lower, headers)


def _current_trace() -> dict[str, str]:
    """Return `traceparent` and `tracestate` for the current OpenTelemetry span, if there is one."""
    carrier: dict[str, str] = {}
    # A process that has not imported OpenTelemetry has no span, and should not pay for the import.
    if "opentelemetry.trace" in sys.modules:
        from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

        TraceContextTextMapPropagator().inject(carrier)
    return carrier


class Headers:
    """These are the headers that every request of one client has. The caller's own replace the SDK's."""

    def __init__(self, host: str, api_key: str, own: Mapping[str, str]) -> None:
        if not _is_printable_ascii(api_key):
            raise invalid("api_key must be printable ASCII", "api_key")
        if api_key and has_authorization(own):
            raise invalid("api_key is sent as Authorization, which headers has too; give only one of them", "headers")
        defaults = {"Host": host, "User-Agent": f"opserve-client/{VERSION}"}
        if api_key:
            defaults["Authorization"] = f"Bearer {api_key}"
        self._by_name = {name.lower(): (name, value) for name, value in (defaults | dict(own)).items()}
        words = re.split(r"[ ;,]", " ".join([api_key, *own.values()]))
        self._secrets = [word.encode() for word in words if len(word) >= _SHORTEST_SECRET]

    def now(self) -> list[tuple[str, str]]:
        """Return the headers for a request that this thread or task is about to send."""
        trace = {} if "traceparent" in self._by_name else _current_trace()
        return [*self._by_name.values(), *trace.items()]

    def without_secrets(self, page: bytes) -> bytes:
        """Return a gateway's reply without the header values that it repeats, as in "the token ... has expired"."""
        for secret in self._secrets:
            page = page.replace(secret, b"***")
        return page
