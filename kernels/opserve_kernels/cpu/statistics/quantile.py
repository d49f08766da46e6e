"""A quantile is the counted cell at rank `floor(q * (n - 1))`, or NaN if one of the `n` cells is.

The median has kernels of its own, which sort only as far as the middle. All other quantiles share kernels that read `q`
at run time.
"""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

from opserve_core.operators.problem import Problem
from opserve_core.statistics import ranks

from ..jit.code import BIT, F64, I8, I32, I64, Value, Variable
from .ranked import Count, Index, Ranked, Tally
from .stored import Vectors, fold_after_first

_BLOCK_BITS = 6
_BLOCK = 1 << _BLOCK_BITS  # So many marks are read at once, as the bits of one integer.
_BLOCK_INSTRUCTIONS = 6
_MOST_SEARCH_FACTOR = 4  # The longest search may take this many times the rest of a result's work.


def _place_of_one(bits: Value, ones_before: Value) -> Value:
    """Return the position of the set bit that has `ones_before` set bits below it, by a binary search."""
    place = bits.code.integer(0)
    for half in (32, 16, 8, 4, 2, 1):
        in_lower_half = (bits >> place & (1 << half) - 1).ones()
        is_higher = ones_before >= in_lower_half
        place, ones_before = place + is_higher.select(half, 0), ones_before - is_higher.select(in_lower_half, 0)
    return place


def _marks_at(address: Value) -> Value:
    return (address.code.load(address, I8, _BLOCK) < 0).bits()


class _Marks(Tally):
    """A byte for each number marks whether the window has it.

    The wanted rank seldom moves far, so the search starts from the block of marks where it last ended, and keeps a
    count of the window's cells before that block.

    Some orders of cells, such as 0, 1, 0, 1, make every search cross a long run of empty blocks. Each level of the
    index therefore marks which blocks of the level below may hold a mark. A search clears those that it finds empty.
    """

    numbers_equals_alike, number_bytes = False, 1

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self._block, self._before, self._nans_held = (Variable(self.code.integer(0)) for _ in range(3))

    @staticmethod
    def index_levels(numbers: int, other_instructions: float) -> int:
        most_blocks = _MOST_SEARCH_FACTOR * other_instructions / _BLOCK_INSTRUCTIONS
        return next(levels for levels in itertools.count() if numbers <= most_blocks * _BLOCK ** (levels + 1))

    @staticmethod
    def level_bytes(numbers: Count, level: int) -> Count:
        return (numbers >> (level + 1) * _BLOCK_BITS) + _BLOCK

    def change(self, number: Value, by: int) -> None:
        self.code.store(self.memory + number, self.code.constant(I8, -(by > 0)))
        self._before.value += (number < self._block.value).as_count() * by
        if self.statistic.is_real:
            self._nans_held.value += (number < self.numbering.nans).as_count() * by

    def add_to_index(self, index: Index, number: Value) -> None:
        for level, marks in enumerate(index.levels, start=1):
            self.code.store(marks + (number >> level * _BLOCK_BITS), self.code.constant(I8, -1))

    def _build_index(self, index: Index) -> None:
        """Mark every block, and leave it to the searches to find those that are empty."""
        for level, marks in enumerate(index.levels, start=1):
            with self.code.loop(0, (self.numbering.numbers >> level * _BLOCK_BITS) + 1, _BLOCK) as first:
                self.code.store(marks + first, self.code.constant(I8, -1, _BLOCK))

    def _marks(self) -> Value:
        return _marks_at(self.memory + self._block.value)

    def _next_occupied(self, levels: Sequence[Value], start: Value, direction: int) -> Value:
        """Return the first block of `levels[0]` that has a mark, going from block `start`. There must be one."""
        code, (marks, *above), block = self.code, levels, Variable(start)
        with code.repeat_while(lambda: _marks_at(marks + block.value * _BLOCK).equals(0)):
            if above:
                code.store(above[0] + block.value, code.constant(I8, 0))
                parent, bit = Variable(block.value >> _BLOCK_BITS), code.integer(1) << (block.value & _BLOCK - 1)
                ahead = Variable(_marks_at(above[0] + parent.value * _BLOCK) & (0 - bit if direction > 0 else bit - 1))
                with code.when(ahead.value.equals(0)):
                    parent.value = self._next_occupied(above, parent.value + direction, direction)
                    ahead.value = _marks_at(above[0] + parent.value * _BLOCK)
                zeros = code.emit("cttz" if direction > 0 else "ctlz", ahead.value, BIT(0))
                block.value = parent.value * _BLOCK + (zeros if direction > 0 else _BLOCK - 1 - zeros)
            else:
                block.value += direction
        return block.value

    def _skip_empty_blocks(self, direction: int) -> None:
        if self.index:
            self.index.spend(self.code.integer(_BLOCK_INSTRUCTIONS))
            with self.code.when(self.index.is_built.value, likely=False):
                levels = [self.memory, *self.index.levels]
                self._block.value = self._next_occupied(levels, self._block.value >> _BLOCK_BITS, direction) * _BLOCK

    def result(self, count: Value) -> Value:
        if index := self.index:
            index.build_if_overspent(lambda: self._build_index(index))
        rank = self.statistic.rank_among(count.max(1), self.parameter)
        with self.code.repeat_while(lambda: self._before.value > rank):
            self._block.value -= _BLOCK
            self._skip_empty_blocks(-1)
            self._before.value -= self._marks().ones()
        with self.code.repeat_while(lambda: (self._before.value + self._marks().ones() <= rank) & (count > 0)):
            self._before.value += self._marks().ones()
            self._block.value += _BLOCK
            self._skip_empty_blocks(1)
        number = self._block.value + _place_of_one(self._marks(), rank - self._before.value)
        return ((self._nans_held.value > 0) | count.equals(0)).select(0, number)


@dataclass(frozen=True)
class Quantile(Ranked):
    is_median: bool = True

    tally, is_one_rank = _Marks, True

    @classmethod
    def of(cls, problem: Problem) -> Self:
        return replace(super().of(problem), is_median=cls.parameter_of(problem) == 0.5)

    @staticmethod
    def parameter_of(problem: Problem) -> float:
        assert isinstance(problem.statistic, ranks.Quantile)
        return problem.statistic.q

    @property
    def reads_parameter(self) -> bool:
        return not self.is_median

    def wanted_ranks(self, cells: int, all_count: bool) -> range:
        middle = (cells - 1) // 2
        return range(middle if all_count else 0, middle + 1) if self.is_median else range(cells)

    def rank_among(self, count: Value, q: Value | None) -> Value:
        if q is None:
            return (count - 1) >> 1
        # Counts in lanes are small, and processors convert lanes of 32 bits best.
        whole = I32 if count.lanes else I64
        product = (count - 1).resized(whole).cast("sitofp", F64) * q
        return product.cast("fptosi", whole).resized(count.scalar)

    def pick(self, ranked: Vectors, counted: Value | None, q: Value | None) -> Value:
        lowest = ranked[0]
        if counted is None:
            return lowest if q is None else _one_of(ranked, self.rank_among(q.code.integer(len(ranked)), q))
        wanted = None if q is None else self.rank_among(counted, q)

        def step(state: list[Value], rank: Any) -> list[Value]:
            return [(counted > 2 * rank if wanted is None else wanted >= rank).select(ranked[rank], state[0])]

        (quantile,) = fold_after_first(ranked, [lowest], step)
        return lowest.equals(self.lowest_key).select(lowest, quantile) if self.is_real else quantile


def _one_of(vectors: Vectors, place: Value) -> Value:
    """Return the vector at a place that is known only at run time."""
    code, first = place.code, vectors[0]
    slots = code.allocate(first.raw.type, len(vectors))
    for at in range(len(vectors)):
        code.emit("store", vectors[at], code.builder.gep(slots, [I64(at)]))
    return code.emit("load", code.builder.gep(slots, [place.raw]))
