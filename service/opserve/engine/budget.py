"""A number of bytes that requests share, and those who wait for some."""

import asyncio
from typing import NamedTuple, Protocol

PATROL_SECONDS = 0.2


class Holder(Protocol):
    def evict_if_lagging(self) -> None:
        """Give the room up if the peer is hardly sending or reading."""


class Claim(NamedTuple):
    holder: Holder
    nbytes: int  # in all, with what it already holds
    ceiling: int  # of everybody's bytes, once it has them
    granted: asyncio.Future[bool]  # false if waiting would never end


class Budget:
    """Runs on the event loop alone. Whoever is alone may have any amount.

    Holders that need more go first. With `in_order`, the others are served as they came; else as they fit.
    """

    def __init__(self, limit: int, *, in_order: bool) -> None:
        self.limit, self._in_order = limit, in_order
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
        self.waiting.sort(key=lambda other: not self.holds(other.holder))
        self._serve()
        if not self._patrol_timer:
            self._patrol()

    def withdraw(self, claim: Claim) -> None:
        if not claim.granted.done():
            self.waiting.remove(claim)
            self._serve()

    def release(self, holder: Holder) -> None:
        if self.holds(holder):
            self.held_bytes -= self._held.pop(holder)
            self._serve()

    def evict_laggards(self) -> None:
        for holder in self._held:
            holder.evict_if_lagging()

    def _patrol(self) -> None:
        self._patrol_timer = None
        if self.waiting:
            self.evict_laggards()
            self._patrol_timer = asyncio.get_running_loop().call_later(PATROL_SECONDS, self._patrol)

    def _take(self, holder: Holder, nbytes: int, ceiling: int) -> bool:
        own = self._held.get(holder, 0)
        others = self.held_bytes - own
        if nbytes <= own:
            return True
        if others and others + nbytes > ceiling:
            return False
        self._held[holder], self.held_bytes = nbytes, others + nbytes
        return True

    def _serve(self) -> None:
        unserved: list[Claim] = []
        for claim in self.waiting:
            behind_another = self._in_order and unserved and not self.holds(claim.holder)
            if not behind_another and self._take(claim.holder, claim.nbytes, claim.ceiling):
                claim.granted.set_result(True)
            else:
                unserved.append(claim)
        growing = [claim for claim in unserved if self.holds(claim.holder)]
        if growing and len(growing) == len(self._held):  # each waits for the others, so the last to ask gives way
            unserved.remove(growing[-1])
            growing[-1].granted.set_result(False)
        self.waiting = unserved
