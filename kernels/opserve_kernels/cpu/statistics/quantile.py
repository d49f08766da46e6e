"""The lower middle of a window's counted cells, or NaN if one of them is."""

from collections.abc import Sequence

from ..jit.code import I8, Value, Variable
from .ranked import Ranked, Tally

_BLOCK = 64


def _place_of_one(bits: Value, ones_before: Value) -> Value:
    """Of the set bit that has so many set bits below it, by halving."""
    place = bits.code.integer(0)
    for half in (32, 16, 8, 4, 2, 1):
        in_lower_half = (bits >> place & (1 << half) - 1).ones()
        is_higher = ones_before >= in_lower_half
        place, ones_before = place + is_higher.select(half, 0), ones_before - is_higher.select(in_lower_half, 0)
    return place


class _Marks(Tally):
    """A byte for each number says whether the window has it. The middle seldom moves far, so it is sought from the
    block where it last was, with a count of the window's cells before that block."""

    numbers_equals_alike, number_bytes = False, 1

    def __init__(self, statistic: Ranked, memory: Value, numbers: Value, nans: Value) -> None:
        super().__init__(statistic, memory, numbers, nans)
        self._block, self._before, self._nans_held = (Variable(self.code.integer(0)) for _ in range(3))

    def change(self, number: Value, by: int) -> None:
        self.code.store(self.memory + number, self.code.constant(I8, -(by > 0)))
        self._before.value += (number < self._block.value).as_count() * by
        if self.statistic.is_real:
            self._nans_held.value += (number < self.nans).as_count() * by

    def _marks(self) -> Value:
        return (self.code.load(self.memory + self._block.value, I8, _BLOCK) < 0).bits()

    def result(self, count: Value) -> Value:
        rank = self.statistic.rank_among(count.max(1))
        with self.code.repeat_while(lambda: self._before.value > rank):
            self._block.value -= _BLOCK
            self._before.value -= self._marks().ones()
        with self.code.repeat_while(lambda: (self._before.value + self._marks().ones() <= rank) & (count > 0)):
            self._before.value += self._marks().ones()
            self._block.value += _BLOCK
        middle = self._block.value + _place_of_one(self._marks(), rank - self._before.value)
        return ((self._nans_held.value > 0) | count.equals(0)).select(0, middle)


class Quantile(Ranked):
    tally, is_one_rank = _Marks, True

    def wanted_ranks(self, cells: int, all_count: bool) -> range:
        middle = (cells - 1) // 2
        return range(middle if all_count else 0, middle + 1)

    def rank_among(self, count: Value) -> Value:
        return (count - 1) >> 1

    def pick(self, ranked: Sequence[Value], counted: Value | None) -> Value:
        median = lowest = ranked[0]
        if counted is None:
            return median
        for rank in range(1, len(ranked)):
            median = (counted > 2 * rank).select(ranked[rank], median)
        return lowest.equals(self.lowest_key).select(lowest, median) if self.is_real else median
