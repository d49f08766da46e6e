"""This module emits sorting networks over vectors. Each lane is sorted on its own, with no branches."""

import functools
from collections.abc import Callable, Iterator, Sequence
from typing import TypeAlias

import numpy as np
from numpy.typing import NDArray

from ...jit.code import I16, Value
from ...statistics.stored import StoredVectors
from .variants import Table

Tap: TypeAlias = tuple[int, int, int]  # These are a tap's slice, row and column.


class Sorter:
    """A sorter sorts windows that overlap. It sorts each row once, and merges what several windows hold once."""

    def __init__(self, load: Callable[[Tap], Value], greater: Callable[[Value, Value], Value]) -> None:
        self._load, self._greater = load, greater
        self.in_order: dict[tuple[Tap, ...], list[Value]] = {}  # It has the cells of the taps that are sorted already.

    def sorted(self, taps: tuple[Tap, ...]) -> list[Value]:
        if taps not in self.in_order:
            self.in_order[taps] = self._sort(taps)
        return self.in_order[taps]

    def _merged(self, first: Sequence[Value], second: Sequence[Value]) -> list[Value]:
        """Merge two sorted lists by Batcher's odd-even merge. LLVM drops what no result needs."""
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
        return self._merged(self.sorted(taps[:half]), self.sorted(taps[half:]))

    def ranks(
        self, windows: Sequence[frozenset[Tap]], wanted: range, known: Sequence[Value] = ()
    ) -> Iterator[list[Value]]:
        """Yield each window's cells of the `wanted` ranks, among its taps and the sorted `known` cells."""
        shared = frozenset.intersection(*windows)
        new = self.sorted(tuple(sorted(shared, key=lambda tap: (tap[1], tap[0], tap[2]))))
        # A cell that is too high already, or too low whatever is still to come, is dropped.
        dropped = max(0, wanted.start - (len(windows[0]) - len(shared)))
        known = self._merged(known, new[: wanted.stop])[dropped : wanted.stop]
        if len(windows) == 1:
            yield known
            return
        rest, half = [window - shared for window in windows], len(windows) // 2
        for part in (rest[:half], rest[half:]):
            yield from self.ranks(part, range(wanted.start - dropped, wanted.stop - dropped), known)


@functools.cache
def comparisons_for(count: int) -> NDArray[np.int64]:
    """Return the pairs of places that Batcher's merge exchange compares, in 16 bits each, for `sort_by_table`."""
    pairs, bits = [], (count - 1).bit_length()
    for bit in reversed(range(bits)):
        step = 1 << bit
        rounds = [(step, 0), *(((1 << higher) - step, step) for higher in range(bits - 1, bit, -1))]
        pairs += [(at, at + gap) for gap, side in rounds for at in range(count - gap) if at & step == side]
    pairs += [(0, 0)] * (len(pairs) % 2)  # A table has whole words of 64 bits.
    return np.array(pairs, np.int16).reshape(-1).view(np.int64)


def sort_by_table(keys: StoredVectors, comparisons: Table) -> None:
    """Sort signed keys with a loop. That takes longer to run than a `Sorter`'s code, and far less time to compile."""
    code = keys.address.code
    with code.loop(comparisons.address, comparisons.address + 8 * comparisons.length, 4) as pair:
        low, high = (code.load(pair + at, I16).as_count() for at in (0, 2))
        one, other = keys[low], keys[high]
        keys[low], keys[high] = one.min(other), one.max(other)
