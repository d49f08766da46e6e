"""This module reads a request's fields from its query string, where they are spelled as on the command line."""

from typing import Any
from urllib.parse import parse_qsl

from opserve_core.errors import ArgumentError, shown
from opserve_core.operators import Operator
from opserve_files.fields import parse_fields

from ..engine.cost import Allowance
from ..engine.limits import past_limit
from ..settings import Settings
from .decoding import Message

WORK_PER_QUERY_BYTE = 1 << 9


def _depth(fields: Message) -> int:
    """Return how deeply lists and maps are nested, with the fields themselves as the first level."""
    depth = 0
    level: list[Any] = [fields]
    while level:
        depth += 1
        entries = (entry for each in level for entry in (each.values() if isinstance(each, dict) else each))
        level = [entry for entry in entries if isinstance(entry, list | dict)]
    return depth


def fields_of_query(operator: Operator, query: bytes, settings: Settings, allowance: Allowance) -> Message:
    """Return the fields as a JSON request would have them, for a reply that is the result `output` alone."""
    allowance.require(WORK_PER_QUERY_BYTE * len(query))
    texts: dict[str, str] = {}
    for name, text in parse_qsl(query.decode(errors="replace"), keep_blank_values=True):
        if name in texts:
            raise ArgumentError(f"{shown(name)} is given twice in the query string", name)
        texts[name] = text
    device = texts.pop("device", None)
    fields = parse_fields(operator, texts)
    if _depth(fields) > settings.max_nesting:
        raise past_limit(settings, "max_nesting", "the query string's lists are nested too deeply")
    if fields.get("return_indices"):
        raise ArgumentError("the reply holds only the output; for indices, send JSON or msgpack", "return_indices")
    if "indices" in operator.results:
        fields["return_indices"] = False
    return fields if device is None else fields | {"device": device}
