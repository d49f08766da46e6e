"""The cache of jobs."""

import sys
from collections.abc import Callable, Iterable

from opserve_core.operators import Operator
from opserve_kernels.caches import SizedCache

from ..engine.cost import Allowance
from ..engine.jobs import Job
from ..settings import Settings
from .calls import plan_call
from .decoding import Message
from .pipelines import plan_pipeline

CACHED_JOBS_BYTES = 16 << 20
MOST_CACHED_ENTRIES = 1024  # fields or tensors; writing the key for many more would hold the GIL for long


def _without_data(message: Message, names: Iterable[str]) -> Message:
    return message | {name: message[name] | {"data": None} for name in names if type(message.get(name)) is dict}


class Planner:
    """Plans are cached by the request's text, so a repeated one is neither validated nor measured again."""

    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._jobs: SizedCache[Job] = SizedCache(CACHED_JOBS_BYTES)

    def call(self, operator: Operator, message: Message, allowance: Allowance) -> Job:
        headers = _without_data(message, operator.definition.tensor_names())
        return self._cached(operator.name, headers, lambda: plan_call(operator, headers, allowance, self._settings))

    def pipeline(self, message: Message, allowance: Allowance) -> Job:
        if type(tensors := message.get("tensors")) is dict:
            if len(tensors) > MOST_CACHED_ENTRIES:
                return plan_pipeline(message, allowance, self._settings)
            message = message | {"tensors": _without_data(tensors, tensors)}
        return self._cached("pipeline", message, lambda: plan_pipeline(message, allowance, self._settings))

    def _cached(self, route: str, headers: Message, plan: Callable[[], Job]) -> Job:
        if len(headers) > MOST_CACHED_ENTRIES:
            return plan()
        text = repr(headers)  # unlike ==, repr tells true from 1
        if (job := self._jobs.get((route, text))) is None:
            job = plan()
            self._jobs.put((route, text), job, sys.getsizeof(text) + job.cached_bytes)
        return job
