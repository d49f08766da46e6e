"""Sorting networks over vectors: each lane is sorted on its own, with no branches."""

import functools
from collections.abc import Callable, Iterator, Sequence
from typing import TypeAlias

from ...jit.code import Value

Tap: TypeAlias = tuple[int, int, int]  # its slice, row and column


def _lower(first: Value, second: Value, which: str = "smin") -> Value:
    return first.code.call(which, first.raw.type, [first.raw.type], first, second)


def merged(first: Sequence[Value], second: Sequence[Value]) -> list[Value]:
    """Two sorted lists as one, by Batcher's odd-even merge. LLVM drops what no result needs."""
    if not first or not second:
        return [*first, *second]
    if len(first) == len(second) == 1:
        return [_lower(first[0], second[0]), _lower(first[0], second[0], "smax")]
    (lowest, *evens), odds = merged(first[::2], second[::2]), merged(first[1::2], second[1::2])
    pairs = [key for odd, even in zip(odds, evens, strict=False) for key in merged([odd], [even])]
    return [lowest, *pairs, *odds[len(evens) :], *evens[len(odds) :]]


class Sorter:
    """Sorts windows that overlap. Each row's taps are sorted once, and what several windows hold is merged once."""

    def __init__(self, load: Callable[[Tap], Value]) -> None:
        self._load = load
        self._sorted = functools.cache(self._sort)

    def _sort(self, taps: tuple[Tap, ...]) -> list[Value]:
        if len(taps) <= 1:
            return list(map(self._load, taps))
        row_starts = [at for at in range(1, len(taps)) if taps[at][:2] != taps[at - 1][:2]]
        half = row_starts[len(row_starts) // 2] if row_starts else len(taps) // 2
        return merged(self._sorted(taps[:half]), self._sorted(taps[half:]))

    def _in_order(self, taps: frozenset[Tap]) -> list[Value]:
        return self._sorted(tuple(sorted(taps, key=lambda tap: (tap[1], tap[0], tap[2]))))

    def ranks(
        self, windows: Sequence[frozenset[Tap]], wanted: range, known: Sequence[Value] = (), lowest: Value | None = None
    ) -> Iterator[tuple[list[Value], Value]]:
        """For each window, the keys of the `wanted` ranks among its taps and the `known` keys; and its lowest."""
        shared = frozenset.intersection(*windows)
        new, unseen = self._in_order(shared), len(windows[0]) - len(shared)
        if new:
            lowest = new[0] if lowest is None else _lower(lowest, new[0])
        # A key that is too high already, or too low whatever is still to come, is dropped.
        dropped = max(0, wanted.start - unseen)
        known = merged(known, new[: wanted.stop])[dropped : wanted.stop]
        if len(windows) == 1:
            assert lowest is not None
            yield list(known), lowest
            return
        rest, half = [window - shared for window in windows], len(windows) // 2
        for part in (rest[:half], rest[half:]):
            yield from self.ranks(part, range(wanted.start - dropped, wanted.stop - dropped), known, lowest)
