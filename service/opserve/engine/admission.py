"""Admission decides which requests may hold memory, and how long any may wait.

Small requests have a budget and a queue of their own, so large ones cannot crowd them out. Tiny ones need neither.
"""

import asyncio
import contextlib
import functools
import time
from collections.abc import AsyncIterator, Callable
from typing import Any, Self

from opserve_kernels.api import BufferPool

from ..errors import Refusal
from ..settings import Settings
from .budget import Budget, Claim
from .callers import Caller

# A connection's own buffers hold this much anyway, so turning it away would save nothing.
TINY_INPUT_BYTES, TINY_TOTAL_BYTES = 32 << 10, 128 << 10
SMALL_INPUT_BYTES, SMALL_TOTAL_BYTES = 1 << 20, 16 << 20
MAX_LARGE_REQUESTS = 128  # This bounds how many requests with few bytes and much work can wait for a worker.

# A peer lags once it has taken this long to move its quota: a share of what it holds, up to a limit.
LAG_SECONDS = 2
QUOTA_SHARE, MOST_QUOTA_BYTES = 1 / 16, 4 << 20


class Admission:
    def __init__(self, settings: Settings, buffers: BufferPool) -> None:
        self.settings, self.buffers = settings, buffers
        self.large = Budget(settings.max_inflight_bytes, in_order=True, most_waiting=settings.max_queue)
        self.small = Budget(settings.max_inflight_bytes // 8, in_order=False)


class Ticket:
    """A ticket records what one request holds, from before its inputs arrive until its results have left."""

    waited_seconds = 0.0
    # This is called whenever the request is about to leave the event loop.
    before_waiting: Callable[[], None] | None = None
    _nbytes = _result_bytes = _set_aside = _moved_bytes = 0
    _kept_pace_at = 0.0
    _task: asyncio.Future[Any] | None = None
    _eviction: asyncio.Timeout | None = None
    _displaced: asyncio.Future[None] | None = None  # This is set only while the request waits.

    def __init__(self, admission: Admission, find_caller: Callable[[], Caller]) -> None:
        self._admission, self._settings, self._find_caller = admission, admission.settings, find_caller

    @functools.cached_property
    def caller(self) -> Caller:
        """Return who sent the request. It is found lazily, because most requests never queue."""
        return self._find_caller()

    def clock(self) -> float:
        """Return a time in seconds, from a clock that stands still while the request waits."""
        return time.perf_counter() - self.waited_seconds

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        if self._task and not self._task.done():
            self._task.add_done_callback(lambda _: self._release())
        else:
            self._release()

    def hold_until(self, task: asyncio.Future[Any]) -> None:
        """Keep the memory until a worker's task has ended, which may be after the request has gone."""
        self._task = task
        if self.before_waiting:
            self.before_waiting()

    def _release(self) -> None:
        self._admission.small.release(self)
        self._admission.large.release(self)
        if self._set_aside:
            self._admission.buffers.take_back(self._set_aside)

    async def add_input(self, nbytes: int, *, pooled: bool = True) -> None:
        """Make room for input bytes. Inputs may fill only half of a budget, which leaves room for results."""
        total = self._nbytes + nbytes
        if total > TINY_INPUT_BYTES:
            budget = self._admission.small if total <= SMALL_INPUT_BYTES else self._admission.large
            await self._hold(budget, total, budget.limit // 2)
        self._nbytes = total
        if not pooled:
            self._set_aside += nbytes
            self._admission.buffers.set_aside(nbytes)

    async def add_results(self, nbytes: int, scratch_bytes: int, *, light: bool) -> None:
        """Make room for the results. If the job is tried on a second device, they are still counted only once."""
        small, large = self._admission.small, self._admission.large
        total = self._nbytes - self._result_bytes + nbytes
        if not light or total + scratch_bytes > SMALL_TOTAL_BYTES or large.holds(self):
            await self._hold(large, total + scratch_bytes, large.limit)
        elif total > TINY_TOTAL_BYTES:
            # Scratch lives only on a worker, so the number of workers bounds what small requests have of it.
            await self._hold(small, total, small.limit)
        self._nbytes, self._result_bytes = total, nbytes

    async def _hold(self, budget: Budget, nbytes: int, ceiling: int) -> None:
        is_large = budget is self._admission.large
        if is_large:
            nbytes = max(nbytes, budget.limit // MAX_LARGE_REQUESTS)
        if not budget.try_take(self, nbytes, ceiling):
            await self._wait_for_room(budget, nbytes, ceiling)
        if is_large:
            self._admission.small.release(self)

    async def _wait_for_room(self, budget: Budget, nbytes: int, ceiling: int) -> None:
        claim = Claim(self, nbytes, ceiling, asyncio.get_running_loop().create_future())
        eviction, self._eviction = self._eviction, None  # Time in the queue does not count as the peer's lag.
        try:
            budget.join(claim)
            await self.wait_for(claim.answer, "room")
        finally:
            budget.withdraw(claim)
            self._eviction, self._kept_pace_at = eviction, time.monotonic()
        if claim.answer.result() == "queue is full":
            raise self._overloaded("its queue is full", "max_queue")
        if claim.answer.result() == "would never end":
            raise self._overloaded(f"has no room for this request's {nbytes} bytes", "max_inflight_bytes")

    async def wait_for(self, turn: asyncio.Future[Any], what: str) -> None:
        """Wait for a turn, or raise a 429. All of a request's waits share one `queue_timeout`."""
        if self.before_waiting:
            self.before_waiting()
        started, left = time.perf_counter(), max(0, self._settings.queue_timeout - self.waited_seconds)
        displaced = self._displaced = asyncio.get_running_loop().create_future()
        try:
            await asyncio.wait([turn, displaced], timeout=left, return_when=asyncio.FIRST_COMPLETED)
        finally:
            self._displaced = None
        self.waited_seconds += time.perf_counter() - started
        if turn.done():
            return
        if displaced.done():
            raise self._overloaded("another caller needs this request's room", "max_inflight_bytes")
        raise self._overloaded(f"no {what} came free in time", "queue_timeout")

    def give_way(self) -> bool:
        if self._displaced and not self._displaced.done():
            self._displaced.set_result(None)
        return self._displaced is not None

    def _overloaded(self, cause: str, setting: str) -> Refusal:
        return Refusal("overloaded", f"the server is busy and {cause} ({self._settings.cite(setting)}); retry shortly")

    @contextlib.asynccontextmanager
    async def transfer(self) -> AsyncIterator[None]:
        """Wrap a transfer, which reports its progress to `moved`. Refuse it if it lags while others need room."""
        self._moved_bytes, self._kept_pace_at = 0, time.monotonic()
        eviction = self._eviction = asyncio.timeout(None)
        try:
            async with eviction:
                yield
        except TimeoutError:
            if not eviction.expired():
                raise
            raise self._overloaded("this transfer is too slow to keep its room", "max_inflight_bytes") from None
        finally:
            self._eviction = None

    def moved(self, nbytes: int) -> None:
        self._moved_bytes += nbytes
        if self._moved_bytes >= min(self._nbytes * QUOTA_SHARE, MOST_QUOTA_BYTES):
            self._moved_bytes, self._kept_pace_at = 0, time.monotonic()

    def evict_if_lagging(self) -> None:
        if self._eviction and self._eviction.when() is None and time.monotonic() - self._kept_pace_at > LAG_SECONDS:
            self._eviction.reschedule(0)
