"""This module plans requests, and keeps the resulting jobs in a cache."""

import sys
from collections.abc import Callable, Iterable
from typing import Any

from opserve_core.operators import Operator
from opserve_kernels.api import SizedCache

from ..engine.cost import MOST_INLINE_WORK, Allowance
from ..engine.jobs import CACHED_JOBS_BYTES, Job
from ..settings import Settings
from .calls import plan_call
from .decoding import Message
from .pipelines import plan_pipeline

MOST_KEY_BYTES = 1 << 18
MOST_CACHED_TENSORS = 1024


def _without_data(message: Message, names: Iterable[str]) -> Message:
    return message | {name: message[name] | {"data": None} for name in names if type(message.get(name)) is dict}


def _is_short(headers: Message) -> bool:
    """Return whether the text of these fields would be short. Writing a long one would hold the GIL for long."""
    room = MOST_KEY_BYTES
    pending: list[Any] = [headers]
    while pending and len(pending) < room:
        value = pending.pop()
        room -= sys.getsizeof(value)
        if type(value) is dict:
            pending += *value, *value.values()
        elif type(value) is list:
            pending += value
    return not pending and room > 0


class Planner:
    """A planner caches jobs by the request's text, so a repeated one is neither validated nor measured again."""

    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._jobs: SizedCache[Job] = SizedCache(CACHED_JOBS_BYTES)

    def call(self, operator: Operator, message: Message, allowance: Allowance) -> Job:
        headers = _without_data(message, operator.definition.tensor_names())
        return self._cached(
            operator, headers, allowance, lambda: plan_call(operator, headers, allowance, self._settings)
        )

    def pipeline(self, message: Message, allowance: Allowance) -> Job:
        if type(tensors := message.get("tensors")) is dict:
            if len(tensors) > MOST_CACHED_TENSORS:
                return plan_pipeline(message, allowance, self._settings)
            message = message | {"tensors": _without_data(tensors, tensors)}
        return self._cached("pipeline", message, allowance, lambda: plan_pipeline(message, allowance, self._settings))

    def _cached(self, route: Operator | str, headers: Message, allowance: Allowance, plan: Callable[[], Job]) -> Job:
        if allowance.most_work > MOST_INLINE_WORK and not _is_short(headers):
            return plan()
        text = repr(headers)  # Unlike ==, repr tells true from 1.
        if (job := self._jobs.get((route, text))) is None:
            job = plan()
            self._jobs.put((route, text), job, sys.getsizeof(text) + job.cached_bytes)
        return job
