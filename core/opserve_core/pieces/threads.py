"""This module works on a few pieces at a time, so that reading, computing and writing overlap."""

import collections
import contextvars
import functools
import threading
from collections.abc import Callable, Iterable
from concurrent.futures import Future, wait
from typing import TypeVar

PIECES_AT_ONCE = 3

Item = TypeVar("Item")
Result = TypeVar("Result")


def start_thread(work: Callable[[], Result]) -> Future[Result]:
    """Start work on a thread of its own, because the standard pool refuses work once the main thread has ended."""
    future = Future[Result]()
    future.set_running_or_notify_cancel()

    def run() -> None:
        try:
            future.set_result(work())
        except BaseException as error:
            future.set_exception(error)

    threading.Thread(target=contextvars.copy_context().run, args=[run], name="opserve-piece", daemon=True).start()
    return future


def run_in_order(items: Iterable[Item], work: Callable[[Item], Result], take: Callable[[Item, Result], None]) -> None:
    """Work on the items in threads. `take` runs on this thread and in the items' order, so timing changes nothing."""
    running: collections.deque[tuple[Item, Future[Result]]] = collections.deque()

    def take_oldest() -> None:
        item, future = running.popleft()
        take(item, future.result())

    try:
        for item in items:
            running.append((item, start_thread(functools.partial(work, item))))
            if len(running) == PIECES_AT_ONCE:
                take_oldest()
        while running:
            take_oldest()
    except Exception:  # An interrupt is no Exception, and does not wait.
        wait([future for _, future in running])
        raise
