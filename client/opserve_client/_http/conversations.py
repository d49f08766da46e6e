"""A conversation is a call that may take several requests, written once for `Client` and `AsyncClient`.

It is a generator. It yields what is to be done next, and is resumed with the result or with the refusal.
"""

import asyncio
import contextlib
from collections.abc import Awaitable, Callable, Coroutine, Generator
from typing import Any, NamedTuple, TypeAlias

from opserve_core.pieces.threads import start_thread

from ..errors import OpserveError
from .service_address import Request


class Blocking(NamedTuple):
    """This is work that must not run on an event loop."""

    work: Callable[[], Any]


class Sending(NamedTuple):
    """This is blocking work that sends requests itself, from any thread, through the function that it is given."""

    work: Callable[["Send"], Any]


Action: TypeAlias = Request | Blocking | Sending
Send: TypeAlias = Callable[[Action], Any]
Conversation: TypeAlias = Generator[Action, Any, Any]


def converse(conversation: Conversation, send: Send) -> Any:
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


async def converse_async(conversation: Conversation, send: Callable[[Action], Awaitable[Any]]) -> Any:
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


class _Cancelled(Exception):
    """The task that waits for a thread's work was cancelled."""


async def send_from_thread(sending: Sending, send: Callable[[Action], Coroutine[Any, Any, Any]]) -> Any:
    """Do the work on a thread, and its requests on this event loop. Cancelling this ends both before it returns."""
    loop, tasks, is_cancelled = asyncio.get_running_loop(), set[asyncio.Task[Any]](), False

    async def send_unless_cancelled(action: Action) -> Any:
        if is_cancelled:
            raise _Cancelled
        tasks.add(task := asyncio.create_task(send(action)))
        try:
            return await task
        except asyncio.CancelledError:
            raise _Cancelled from None
        finally:
            tasks.remove(task)

    def send_and_wait(action: Action) -> Any:
        return asyncio.run_coroutine_threadsafe(send_unless_cancelled(action), loop).result()

    work = asyncio.wrap_future(start_thread(lambda: sending.work(send_and_wait)))
    try:
        return await asyncio.shield(work)
    except asyncio.CancelledError:
        is_cancelled = True
        for task in tasks:
            task.cancel()
        with contextlib.suppress(Exception):
            await work  # The thread may be writing to the caller's arrays.
        raise
