"""Sorting networks over vectors: each lane is sorted on its own, with no branches."""

import functools
from collections.abc import Callable, Iterator, Sequence
from typing import TypeAlias

from ...jit.code import Value

Tap: TypeAlias = tuple[int, int, int]  # its slice, row and column


class Sorter:
    """Sorts windows that overlap. Each row's taps are sorted once, and what several windows hold is merged once."""

    def __init__(self, load: Callable[[Tap], Value], greater: Callable[[Value, Value], Value]) -> None:
        self._load, self._greater = load, greater
        self._sorted = functools.cache(self._sort)

    def _merged(self, first: Sequence[Value], second: Sequence[Value]) -> list[Value]:
        """Two sorted lists as one, by Batcher's odd-even merge. LLVM drops what no result needs."""
        if not first or not second:
            return [*first, *second]
        if len(first) == len(second) == 1:
            (one,), (other,) = first, second
            return [self._greater(other, one).select(one, other), self._greater(one, other).select(one, other)]
        (lowest, *evens), odds = self._merged(first[::2], second[::2]), self._merged(first[1::2], second[1::2])
        pairs = [cell for odd, even in zip(odds, evens, strict=False) for cell in self._merged([odd], [even])]
        return [lowest, *pairs, *odds[len(evens) :], *evens[len(odds) :]]

    def _sort(self, taps: tuple[Tap, ...]) -> list[Value]:
        if len(taps) <= 1:
            return list(map(self._load, taps))
        row_starts = [at for at in range(1, len(taps)) if taps[at][:2] != taps[at - 1][:2]]
        half = row_starts[len(row_starts) // 2] if row_starts else len(taps) // 2
        return self._merged(self._sorted(taps[:half]), self._sorted(taps[half:]))

    def ranks(
        self, windows: Sequence[frozenset[Tap]], wanted: range, known: Sequence[Value] = ()
    ) -> Iterator[list[Value]]:
        """For each window, the cells of the `wanted` ranks, among its taps and the sorted `known` cells."""
        shared = frozenset.intersection(*windows)
        new = self._sorted(tuple(sorted(shared, key=lambda tap: (tap[1], tap[0], tap[2]))))
        # A cell that is too high already, or too low whatever is still to come, is dropped.
        dropped = max(0, wanted.start - (len(windows[0]) - len(shared)))
        known = self._merged(known, new[: wanted.stop])[dropped : wanted.stop]
        if len(windows) == 1:
            yield known
            return
        rest, half = [window - shared for window in windows], len(windows) // 2
        for part in (rest[:half], rest[half:]):
            yield from self.ranks(part, range(wanted.start - dropped, wanted.stop - dropped), known)
