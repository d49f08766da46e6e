"""All CPU kernels share one pool of threads, which is sized to the CPUs that this process may really use."""

import contextlib
import os
import queue
import threading
from collections.abc import Callable
from concurrent.futures import Future
from contextvars import ContextVar
from typing import Protocol, TypeAlias

from opserve_core.errors import ArgumentError, shown

from .cpu_count import available_cpus
from .forks import bookkeeping

MAX_THREADS = 1024
# Waking a thread and then waiting for it is repaid from about this many nanoseconds of work.
LEAST_COST_A_THREAD = 150_000
# Each thread gets several pieces, so that one which starts late or is preempted does not delay the call.
PIECES_PER_THREAD = 4

# A task does the units from `start` to `stop`.
# A `partial` is a compiled kernel with its other arguments, and cannot fail.
Task: TypeAlias = Callable[[int, int], object]


class Team(Protocol):
    """A team runs tasks on another library's threads."""

    def run(self, task: Task, units: int, cost: float, most_threads: int) -> None: ...


borrowed_team: ContextVar[Team | None] = ContextVar("borrowed_team", default=None)


class _Helpers:
    """These threads help with calls. The standard executor would refuse work once the main thread has ended."""

    def __init__(self) -> None:
        self._tasks: queue.SimpleQueue[tuple[Future[None], Callable[[], None]]] = queue.SimpleQueue()
        self._started = 0

    def ask(self, task: Callable[[], None], count: int) -> list[Future[None]]:
        """Have up to `count` threads run the task. Cancelling a future withdraws one that has not begun."""
        with bookkeeping, contextlib.suppress(RuntimeError):  # If no thread can start, the caller does all the work.
            while self._started < count:
                threading.Thread(target=self._serve, name="opserve-cpu", daemon=True).start()
                self._started += 1
        futures = [Future[None]() for _ in range(min(count, self._started))]
        for future in futures:
            self._tasks.put((future, task))
        return futures

    def _serve(self) -> None:
        while True:
            self._run(*self._tasks.get())  # It has a frame of its own, so that an idle thread holds no tensors.

    @staticmethod
    def _run(future: Future[None], task: Callable[[], None]) -> None:
        if future.set_running_or_notify_cancel():
            try:
                task()
                future.set_result(None)
            except Exception as error:
                future.set_exception(error)


def _forget_helpers() -> None:
    global _helpers
    _helpers = _Helpers()


_helpers = _Helpers()
_threads = available_cpus()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_forget_helpers)  # A child has none of its parent's threads.


def get_num_threads() -> int:
    """Return how many threads one CPU call may use."""
    return _threads


def set_num_threads(count: int) -> None:
    """Set how many threads one CPU call may use. Results do not depend on it."""
    global _threads
    if isinstance(count, bool) or not hasattr(count, "__index__") or not 1 <= count <= MAX_THREADS:
        raise ArgumentError(f"set_num_threads takes an integer from 1 to {MAX_THREADS}, not {shown(count)}", "count")
    _threads = int(count)


def taking_pieces(task: Task, units: int, threads: int) -> Callable[[], None]:
    """Return the function that each thread runs. It takes pieces of the units until none are left."""
    length = -(-units // (threads * PIECES_PER_THREAD))
    starts = iter(range(0, units, length))

    def take_pieces() -> None:
        for start in starts:
            task(start, min(start + length, units))

    return take_pieces


def run_split(task: Task, units: int, cost: float) -> None:
    """Run the task over the units, on as many threads as the cost repays, the caller among them."""
    units = int(units)  # A kernel refuses NumPy's integers.
    if team := borrowed_team.get():
        team.run(task, units, cost, _threads)
        return
    if cost < 2 * LEAST_COST_A_THREAD or (threads := min(_threads, units, int(cost / LEAST_COST_A_THREAD))) < 2:
        task(0, units)
        return
    take_pieces = taking_pieces(task, units, threads)
    helpers = _helpers.ask(take_pieces, threads - 1)
    try:
        take_pieces()
    finally:
        # Kernels hold raw addresses, so none may outlive the call.
        errors = [helper.exception() for helper in helpers if not helper.cancel()]
    for error in filter(None, errors):
        raise error
