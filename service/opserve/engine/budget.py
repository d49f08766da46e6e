"""A budget is a number of bytes that requests share, with a queue of those that wait for some."""

import asyncio
import sys
from typing import Literal, NamedTuple, Protocol

from .callers import Caller, Turns, shares

PATROL_SECONDS = 0.2


class Holder(Protocol):
    @property
    def caller(self) -> Caller: ...

    def give_way(self) -> bool:
        """Give the room up if the request is only waiting, and say whether it is."""

    def evict_if_lagging(self) -> None:
        """Give the room up if the peer is hardly sending or reading."""


class Claim(NamedTuple):
    holder: Holder
    nbytes: int  # This is the holder's total, including what it already holds.
    ceiling: int  # All holders together may have this many bytes once the claim is granted.
    answer: asyncio.Future[Literal["granted", "queue is full", "would never end"]]


class Budget:
    """A budget is used on the event loop only. A request that is alone may have any amount.

    Holders that need more go first, and then callers take turns. With `in_order`, none passes a claim that must wait.
    """

    def __init__(self, limit: int, *, in_order: bool, most_waiting: int = sys.maxsize) -> None:
        self.limit, self._in_order, self._most_waiting = limit, in_order, most_waiting
        self._turns = Turns()
        self.held_bytes = 0
        self.waiting: list[Claim] = []
        self._held: dict[Holder, int] = {}
        self._patrol_timer: asyncio.TimerHandle | None = None

    def holds(self, holder: Holder) -> bool:
        return holder in self._held

    def try_take(self, holder: Holder, nbytes: int, ceiling: int) -> bool:
        """Bring a holder's bytes up to `nbytes`, if that needs no waiting."""
        if self._in_order and self.waiting and not self.holds(holder):
            return False
        return self._take(holder, nbytes, ceiling)

    def join(self, claim: Claim) -> None:
        self.waiting.append(claim)
        self._serve()
        if len(self.waiting) > self._most_waiting and not self.holds(claim.holder):
            self._shorten_queue()
        if not self._patrol_timer:
            self._patrol()

    def withdraw(self, claim: Claim) -> None:
        if not claim.answer.done():
            self.waiting.remove(claim)
            self._serve()

    def release(self, holder: Holder) -> None:
        if holder in self._held:
            self.held_bytes -= self._held.pop(holder)
            self._serve()

    def _shorten_queue(self) -> None:
        """Refuse the newest claim of the caller that has the most places in the queue."""
        newcomers = [claim for claim in self.waiting if not self.holds(claim.holder)]
        share = shares(claim.holder.caller for claim in newcomers)
        loser = max(reversed(newcomers), key=lambda claim: share[claim.holder.caller])
        self.waiting.remove(loser)
        loser.answer.set_result("queue is full")
        self._evict_laggards()  # A retry then finds room.

    def _evict_laggards(self) -> None:
        for holder in self._held:
            holder.evict_if_lagging()

    def _patrol(self) -> None:
        self._patrol_timer = None
        if self.waiting:
            self._evict_laggards()
            self._patrol_timer = asyncio.get_running_loop().call_later(PATROL_SECONDS, self._patrol)

    def _take(self, holder: Holder, nbytes: int, ceiling: int) -> bool:
        own = self._held.get(holder, 0)
        others = self.held_bytes - own
        if nbytes <= own:
            return True
        if others and others + nbytes > ceiling:
            return False
        if not own:
            self._turns.give_to(holder.caller)
        self._held[holder], self.held_bytes = nbytes, others + nbytes
        return True

    def _in_turn(self) -> list[Claim]:
        place_of = self._turns.place_of
        return sorted(self.waiting, key=lambda claim: (not self.holds(claim.holder), place_of(claim.holder.caller)))

    def _grant_one(self) -> bool:
        is_blocked = False
        for claim in self._in_turn():
            if is_blocked and not self.holds(claim.holder):
                break
            if self._take(claim.holder, claim.nbytes, claim.ceiling):
                self.waiting.remove(claim)
                claim.answer.set_result("granted")
                return True
            is_blocked = self._in_order
        return False

    def _serve(self) -> None:
        while self._grant_one():
            pass
        growing = [claim for claim in self.waiting if self.holds(claim.holder)]
        # Each holder waits for the others, so the last to ask gives way.
        if growing and len(growing) == len(self._held):
            self.waiting.remove(growing[-1])
            growing[-1].answer.set_result("would never end")
        elif self.waiting:
            self._make_way_for(min((claim.holder.caller for claim in self.waiting), key=self._turns.place_of))

    def _make_way_for(self, caller: Caller) -> None:
        """Displace one waiting request of a caller that holds more. When it leaves, `_serve` runs again."""
        share = shares([*(holder.caller for holder in self._held), caller])
        # Of one caller's requests, the newest comes first.
        for holder in sorted(self._held, key=lambda holder: share[holder.caller])[::-1]:
            if share[holder.caller] <= share[caller] or holder.give_way():
                break
