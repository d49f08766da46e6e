"""This module holds the worker threads, and decides the order in which tasks get them."""

import asyncio
import bisect
import threading
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple, TypeVar

from opserve_kernels.api import StopFlag

from .admission import Ticket
from .callers import Caller, Turns

Result = TypeVar("Result")

# Among its caller's tasks, a task queues as if it had come this much later. Cheap ones go first, but not for ever.
HANDICAP_SECONDS_PER_WORK, MOST_HANDICAP_SECONDS = 2e-8, 2.0


class _Waiter(NamedTuple):
    rank: float
    turn: asyncio.Future[None]


class WorkerPool:
    """A pool has a few threads for tasks of similar cost. Only the tasks run outside the event loop."""

    def __init__(self, workers: int, name: str) -> None:
        self._threads = ThreadPoolExecutor(workers, f"opserve-{name}")
        self._idle = workers
        self._waiting: dict[Caller, list[_Waiter]] = {}
        self._turns = Turns()
        # Its threads start now: later, with memory short, starting one could fail.
        all_started = threading.Barrier(workers)
        for _ in range(workers):
            self._threads.submit(all_started.wait)

    @property
    def queue_length(self) -> int:
        return sum(map(len, self._waiting.values()))

    async def run(self, task: Callable[[], Result], work: int, ticket: Ticket) -> Result:
        """Run a task on a worker. Cancelling this coroutine stops the task at its next check."""
        await self._take_turn(work, ticket)
        stop_flag, loop = StopFlag(), asyncio.get_running_loop()
        running = loop.run_in_executor(self._threads, _run_watching, stop_flag, task)
        ended = loop.create_future()  # Unlike `running`, this future holds no result for the ticket to keep alive.
        running.add_done_callback(lambda running: self._end(running, ended))
        ticket.hold_until(ended)
        try:
            return await asyncio.shield(running)
        finally:
            stop_flag.stop()

    def close(self) -> None:
        self._threads.shutdown(wait=False)

    async def _take_turn(self, work: int, ticket: Ticket) -> None:
        caller = ticket.caller
        if self._idle:
            self._idle -= 1
            self._turns.give_to(caller)
            return
        handicap = min(work * HANDICAP_SECONDS_PER_WORK, MOST_HANDICAP_SECONDS)
        waiter = _Waiter(time.monotonic() + handicap, asyncio.get_running_loop().create_future())
        bisect.insort(self._waiting.setdefault(caller, []), waiter, key=lambda other: other.rank)
        try:
            await ticket.wait_for(waiter.turn, "worker")
        except BaseException:
            if waiter.turn.done():
                self._pass_turn_on()
            else:
                self._leave(caller, waiter)
            raise

    def _leave(self, caller: Caller, waiter: _Waiter) -> None:
        self._waiting[caller].remove(waiter)
        if not self._waiting[caller]:
            del self._waiting[caller]

    def _end(self, running: asyncio.Future[Any], ended: asyncio.Future[None]) -> None:
        running.exception()  # Otherwise asyncio would log the error of a task that nobody waits for.
        ended.set_result(None)
        self._pass_turn_on()

    def _pass_turn_on(self) -> None:
        if self._waiting:
            caller = min(self._waiting, key=self._turns.place_of)
            waiter = self._waiting[caller][0]
            self._leave(caller, waiter)
            self._turns.give_to(caller)
            waiter.turn.set_result(None)
        else:
            self._idle += 1


def _run_watching(stop_flag: StopFlag, task: Callable[[], Result]) -> Result:
    with stop_flag.watched():
        return task()
