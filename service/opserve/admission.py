"""The one admission point. It counts bytes, and runs on the event loop alone.

Small requests have a budget of their own, so large ones cannot crowd them out. A request waits only while it holds none
of the large budget, so waiting cannot deadlock.
"""

import asyncio
import collections
import time
from typing import NamedTuple, Self

from .errors import Refusal
from .settings import Settings

TINY_BODY_BYTES = 1 << 15  # the HTTP server buffers this much anyway, so turning it away would save nothing
SMALL_BODY_BYTES = 1 << 20
SMALL_TOTAL_BYTES = 16 << 20
# These two bound how many requests of few bytes and much work can wait for a worker.
LEAST_SMALL_CHARGE = 1 << 18
MAX_LARGE_REQUESTS = 128


class _Waiter(NamedTuple):
    nbytes: int
    ceiling: int
    admitted: asyncio.Future[None]


class Admission:
    def __init__(self, settings: Settings) -> None:
        self.settings = settings
        self.large_limit = int(settings.max_inflight_bytes)
        self.small_limit = self.large_limit // 8
        self.large_bytes = self.small_bytes = 0
        self.queue: collections.deque[_Waiter] = collections.deque()

    def overloaded(self, cause: str, setting: str) -> Refusal:
        return Refusal("overloaded", f"the server is busy and {cause} ({self.settings.cite(setting)}); retry shortly")

    def _fits(self, nbytes: int, ceiling: int) -> bool:
        return not self.large_bytes or self.large_bytes + nbytes <= ceiling

    async def enter(self, nbytes: int, ceiling: int) -> None:
        """Take `nbytes` of the large budget, in turn, once that leaves it under `ceiling` or nobody else holds any."""
        if not self.queue and self._fits(nbytes, ceiling):
            self.large_bytes += nbytes
            return
        if len(self.queue) >= self.settings.max_queue:
            raise self.overloaded("its queue is full", "max_queue")
        waiter = _Waiter(nbytes, ceiling, asyncio.get_running_loop().create_future())
        self.queue.append(waiter)
        try:
            await asyncio.wait([waiter.admitted], timeout=self.settings.queue_timeout)
            if not waiter.admitted.done():
                raise self.overloaded("no room came free in time", "queue_timeout")
        except BaseException:
            if not waiter.admitted.done():
                self.queue.remove(waiter)
            self.leave(nbytes if waiter.admitted.done() else 0)
            raise

    def leave(self, nbytes: int) -> None:
        self.large_bytes -= nbytes
        while self.queue and self._fits(self.queue[0].nbytes, self.queue[0].ceiling):
            waiter = self.queue.popleft()
            self.large_bytes += waiter.nbytes
            waiter.admitted.set_result(None)


class Ticket:
    """What one request holds, from before its body is read until its reply is sent."""

    def __init__(self, admission: Admission) -> None:
        self._admission = admission
        self._small = self._large = 0
        self.nbytes = 0
        self.waited = 0.0

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._admission.small_bytes -= self._small
        if self._large:
            self._admission.leave(self._large)

    async def add_body(self, nbytes: int) -> None:
        """Bodies may fill only half of a budget. The rest is for their results, which cannot wait."""
        total = self.nbytes + nbytes
        if not (total <= SMALL_BODY_BYTES and self._hold_small(total, 2, always=total <= TINY_BODY_BYTES)):
            await self._hold_large(total, 2)
        self.nbytes = total

    async def add_results(self, nbytes: int, scratch: int, light: bool) -> None:
        total = self.nbytes + nbytes + scratch
        # Scratch lives only on a worker, so the number of workers already bounds what small requests have of it.
        charge = max(total - scratch, LEAST_SMALL_CHARGE)
        if not (light and total <= SMALL_TOTAL_BYTES and self._hold_small(charge, 1)):
            await self._hold_large(total, 1)
        self.nbytes = total

    def _hold_small(self, total: int, share: int, always: bool = False) -> bool:
        admission = self._admission
        others = admission.small_bytes - self._small
        if self._large or not (always or not others or others + total <= admission.small_limit // share):
            return False
        admission.small_bytes, self._small = others + total, total
        return True

    async def _hold_large(self, total: int, share: int) -> None:
        admission = self._admission
        total = max(total, admission.large_limit // MAX_LARGE_REQUESTS)
        if not self._large:
            started = time.perf_counter()
            await admission.enter(total, admission.large_limit // share)
            self.waited += time.perf_counter() - started
            admission.small_bytes -= self._small
            self._small = 0
        else:
            others = admission.large_bytes - self._large
            if others and others + total > admission.large_limit // share:
                raise admission.overloaded(f"has no room for this request's {total} bytes", "max_inflight_bytes")
            admission.large_bytes = others + total
        self._large = total
