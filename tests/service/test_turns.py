"""Turns go by caller. Each test fixes the order of events, and reads no clock."""

import asyncio
from unittest.mock import Mock

import pytest

from opserve.engine.admission import Admission, Ticket
from opserve.engine.budget import Budget, Claim
from opserve.engine.callers import caller_of
from opserve.engine.workers import WorkerPool
from opserve.errors import Refusal
from opserve.http.exchange import Exchange, SharedByExchanges
from opserve.settings import Settings
from opserve_kernels.api import BufferPool

MIB = 1 << 20


def tickets(**settings):
    """Makes a ticket from an address, or from a proxy's and a forwarded one, as in "proxy/a"."""
    admission = Admission(Settings(max_inflight_bytes=64 * MIB, queue_timeout=100, **settings), BufferPool(MIB))
    return lambda name: Ticket(admission, lambda: caller_of(*name.partition("/")[::2]))


async def outcomes(requests):
    found = await asyncio.gather(*requests, return_exceptions=True)
    return [error.message if isinstance(error, Refusal) else error for error in found]


@pytest.mark.parametrize("queue", ["workers", "room"])
@pytest.mark.parametrize(
    ("arrivals", "turns"),
    [
        ("a a a a b b c", "a b c a b a a"),
        ("proxy/a proxy/a proxy/a proxy/b", "proxy/a proxy/b proxy/a proxy/a"),
        ("a/1 a/2 a/3 a/4 b b", "a/1 b a/2 b a/3 a/4"),
    ],
)
def test_callers_take_turns(queue, arrivals, turns):
    ticket_for, workers, served = tickets(), WorkerPool(1, "test"), []

    async def request(name):
        with ticket_for(name) as ticket:
            if queue == "workers":
                await workers.run(lambda: served.append(name), 1, ticket)
            else:
                await ticket.add_input(20 * MIB)
                served.append(name)
                await asyncio.sleep(0)

    assert not any(asyncio.run(outcomes(map(request, arrivals.split()))))
    workers.close()
    assert served == turns.split()


def test_a_full_queue_refuses_the_caller_with_the_most_places():
    ticket_for = tickets(max_queue=2)

    async def request(name):
        with ticket_for(name) as ticket:
            await ticket.add_input(20 * MIB)
            await asyncio.sleep(0)

    found = asyncio.run(outcomes(map(request, "aaaba")))
    assert [bool(refusal and "--max-queue" in refusal) for refusal in found] == [False, False, True, False, True]


def test_requests_that_hold_room_only_to_wait_give_way_to_a_caller_with_fewer():
    ticket_for, worker = tickets(), []

    async def request(name):
        worker[:] = worker or [asyncio.get_running_loop().create_future()]
        with ticket_for(name) as ticket:
            await ticket.add_input(10 * MIB)
            if name == "b":
                worker[0].set_result(None)
            await ticket.wait_for(worker[0], "worker")

    found = asyncio.run(outcomes(map(request, "aaab")))
    assert [bool(refusal and "another caller" in refusal) for refusal in found] == [False, False, True, False]


def caller_with(headers, **settings):
    scope = {"headers": [(name.lower().encode(), value) for name, value in headers], "client": ("127.0.0.1", 5)}
    exchange = Exchange(scope, None, None, SharedByExchanges(Settings(**settings)))
    exchange.key_digest = b"key"
    return exchange.caller()


@pytest.mark.parametrize(
    ("header", "value", "address"),
    [
        ("X-Forwarded-For", b"made up, 192.0.2.1:4711", b"192.0.2.1"),
        ("X-Real-IP", b"2001:db8::1", b"2001:db8::1"),
        ("Forwarded", b'for=made-up, For="[2001:db8::1]:4711";proto=https', b"[2001:db8::1]"),
        ("Forwarded", b"for=made-up, proto=https", b""),
        ("Forwarded", b'host="for=made-up";for=192.0.2.1', b"192.0.2.1"),
    ],
)
def test_a_caller_is_a_key_a_peer_and_the_last_address_in_the_one_named_header(header, value, address):
    forged = [(name, b"for=forged") for name in ("X-Forwarded-For", "X-Real-IP", "Forwarded")]
    assert caller_with([*forged, (header, value)], forwarded_header=header) == caller_of(b"key", "127.0.0.1", address)


def test_by_default_only_x_forwarded_for_is_read():
    assert caller_with([("X-Real-IP", b"192.0.2.1"), ("Forwarded", b"for=192.0.2.1")]) == caller_with([])
    assert caller_with([("X-Forwarded-For", b"192.0.2.1")]) == caller_of(b"key", "127.0.0.1", b"192.0.2.1")


def test_a_forged_header_does_not_win_a_tie_for_a_place_in_the_queue():
    async def refused():
        budget, loop = Budget(10, in_order=True, most_waiting=3), asyncio.get_running_loop()
        marks = [("other", ""), ("honest", ""), ("honest", ""), ("forger", "a"), ("forger", "b")]
        first, *holders = [Mock(caller=caller_of(*mark), **{"give_way.return_value": False}) for mark in marks]
        assert budget.try_take(first, 10, 10)
        claims = [Claim(holder, 10, 10, loop.create_future()) for holder in holders]
        for claim in claims:
            budget.join(claim)
        return [claim.holder.caller for claim in claims if claim.answer.done()]

    assert asyncio.run(refused()) == [caller_of("forger", "b")]
