"""A few pieces at a time, so that reading, computing and writing overlap."""

import collections
import threading
from collections.abc import Callable, Iterable
from concurrent.futures import Future, wait
from typing import TypeVar

PIECES_AT_ONCE = 3

Item = TypeVar("Item")
Result = TypeVar("Result")


def _started(work: Callable[[Item], Result], item: Item) -> Future[Result]:
    """On a thread of its own: the standard executor would refuse work once the main thread has ended."""
    future = Future[Result]()

    def run() -> None:
        try:
            future.set_result(work(item))
        except BaseException as error:
            future.set_exception(error)

    threading.Thread(target=run, name="opserve-piece", daemon=True).start()
    return future


def run_in_order(items: Iterable[Item], work: Callable[[Item], Result], take: Callable[[Item, Result], None]) -> None:
    """`take` runs on this thread and in the items' order, so no result depends on timing."""
    running: collections.deque[tuple[Item, Future[Result]]] = collections.deque()

    def take_oldest() -> None:
        item, future = running.popleft()
        take(item, future.result())

    try:
        for item in items:
            running.append((item, _started(work, item)))
            if len(running) == PIECES_AT_ONCE:
                take_oldest()
        while running:
            take_oldest()
    except Exception:  # an interrupt does not wait
        wait([future for _, future in running])
        raise
