"""This module tells callers apart, and decides whose turn is next."""

import collections
import itertools
from collections.abc import Hashable, Iterable
from typing import TypeAlias

# A caller is the groups that it is in, from the widest to itself alone. Turns are shared among the widest first,
# so posing as many callers cannot take capacity from other groups.
Caller: TypeAlias = tuple[Hashable, ...]

MOST_REMEMBERED_GROUPS = 4096


def caller_of(*marks: Hashable) -> Caller:
    """Return the caller that these marks identify. Give them from the hardest to forge to the easiest."""
    return tuple(marks[: at + 1] for at in range(len(marks)))


def shares(callers: Iterable[Caller]) -> dict[Caller, list[tuple[int, int]]]:
    """Count the requests in each caller's groups. The greatest list marks the heaviest user.

    Of two groups with equal counts, the one with the later request is the greater. A tie is therefore never settled
    by a narrower group, which a client could forge.
    """
    listed = list(callers)
    counts = collections.Counter(itertools.chain.from_iterable(listed))
    latest = {group: at for at, caller in enumerate(listed) for group in caller}
    return {caller: [(counts[group], latest[group]) for group in caller] for caller in set(listed)}


class Turns:
    """Whoever has gone longest without a turn is next."""

    def __init__(self) -> None:
        self._serial = itertools.count(1)
        self._latest: collections.OrderedDict[Hashable, int] = collections.OrderedDict()

    def place_of(self, caller: Caller) -> list[int]:
        """Return a key by which to sort callers. The caller with the smallest key goes first."""
        return [self._latest.get(group, 0) for group in caller]

    def give_to(self, caller: Caller) -> None:
        turn = next(self._serial)
        for group in caller:
            self._latest[group] = turn
            self._latest.move_to_end(group)
        while len(self._latest) > MOST_REMEMBERED_GROUPS:
            self._latest.popitem(last=False)
