"""A call that may take several requests, written once for both sessions.

It is a generator. It yields what is to be sent, and is resumed with the result or with the refusal.
"""

import asyncio
import collections
from collections.abc import Awaitable, Callable, Generator, Iterator
from typing import Any, NamedTuple, TypeAlias

from opserve_core.pieces.threads import PIECES_AT_ONCE, run_in_order

from ..errors import OpserveError
from .service_address import Request


class Series(NamedTuple):
    """Requests to send a few at a time. Its functions may be slow, so none runs on an event loop."""

    items: Iterator[Any]
    request_for: Callable[[Any], Request]
    take: Callable[[Any, Any], None]  # is given each item and its result, or its refusal, in the items' order


class Blocking(NamedTuple):
    """Work that must not run on an event loop."""

    work: Callable[[], Any]


Step: TypeAlias = Request | Series | Blocking
Conversation: TypeAlias = Generator[Step, Any, Any]


def send_series(series: Series, send: Callable[[Request], Any]) -> None:
    def send_one(item: Any) -> Any:
        try:
            return send(series.request_for(item))
        except OpserveError as error:
            return error

    run_in_order(series.items, send_one, series.take)


def converse(conversation: Conversation, send: Callable[[Step], Any]) -> Any:
    try:
        asked = next(conversation)
        while True:
            try:
                result = send(asked)
            except OpserveError as error:
                asked = conversation.throw(error)
            else:
                asked = conversation.send(result)
    except StopIteration as end:
        return end.value
    finally:
        conversation.close()


async def send_series_async(series: Series, send: Callable[[Request], Awaitable[Any]]) -> None:
    running: collections.deque[tuple[Any, asyncio.Task[Any]]] = collections.deque()

    async def send_one(item: Any) -> Any:
        try:
            return await send(await asyncio.to_thread(series.request_for, item))
        except OpserveError as error:
            return error

    async def take_oldest() -> None:
        item, task = running.popleft()
        await asyncio.to_thread(series.take, item, await task)

    try:
        while (item := await asyncio.to_thread(next, series.items, None)) is not None:
            running.append((item, asyncio.create_task(send_one(item))))
            if len(running) == PIECES_AT_ONCE:
                await take_oldest()
        while running:
            await take_oldest()
    finally:
        for _, task in running:
            task.cancel()
        await asyncio.gather(*(task for _, task in running), return_exceptions=True)


async def converse_async(conversation: Conversation, send: Callable[[Step], Awaitable[Any]]) -> Any:
    try:
        asked = next(conversation)
        while True:
            try:
                result = await send(asked)
            except OpserveError as error:
                asked = conversation.throw(error)
            else:
                asked = conversation.send(result)
    except StopIteration as end:
        return end.value
    finally:
        conversation.close()
