"""The mode is the commonest of a window's counted cells, and of equally common ones the smallest."""

import itertools
from typing import Any

from ..jit.code import I32, I64, Value, Variable
from .ranked import Count, Index, Ranked, Tally
from .stored import Vectors, fold_after_first

_LANES = 8
_LAST_NUMBER = 2**32 - 1
_GROUP_BITS = 4
_GROUP = 1 << _GROUP_BITS  # A node of the tree has so many children.
_MOST_ROOTS = 64
_FEW_NUMBERS = 512  # Searching so many takes about twice as long as the least other work for a result.


def _score(count: Value, number: Value) -> Value:
    """Return an integer that is higher for a commoner value, and among equally common ones for a smaller value."""
    return count.as_count() << 32 | number ^ _LAST_NUMBER


def _number_of(score: Value) -> Value:
    return ~score & _LAST_NUMBER


class _Histogram(Tally):
    """The memory holds how often the window has each number.

    It is searched only when the last mode has lost cells, and no value that gained some is sure to win. In some orders
    of cells, such as a ramp, that is at every step.

    The index is a tree over the counts, in which each node holds an upper bound of the scores below it. A cell that
    enters raises the bounds above it, and one that leaves lowers none. While the highest bound is out of date, a search
    computes the nodes on its path again. So each cell that leaves costs at most one path.
    """

    numbers_equals_alike, number_bytes = True, 4

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self._last, self._best_gainer = (Variable(self.code.integer(_LAST_NUMBER)) for _ in range(2))

    @staticmethod
    def index_levels(numbers: int, other_instructions: float) -> int:
        if numbers <= _FEW_NUMBERS:
            return 0
        return next(levels for levels in itertools.count(1) if numbers <= _MOST_ROOTS * _GROUP**levels)

    @staticmethod
    def level_bytes(numbers: Count, level: int) -> Count:
        return 8 * ((numbers >> (level + 1) * _GROUP_BITS) + _GROUP)

    def _score_of(self, number: Value) -> Value:
        return _score(self.code.load(self.memory + 4 * number, I32), number)

    def _scores_from(self, first: Value, lanes: int) -> Value:
        counts = self.code.load(self.memory + 4 * first, I32, lanes)
        return _score(counts, self.code.vector(I64, range(lanes)) + first)

    def change(self, number: Value, by: int) -> None:
        count = self.code.load(self.memory + 4 * number, I32) + by
        self.code.store(self.memory + 4 * number, count)
        if by > 0:
            self._best_gainer.value = self._best_gainer.value.max(
                (number < self.numbering.numbers).select(_score(count, number), 0)
            )

    def add_to_index(self, index: Index, number: Value) -> None:
        code, score = self.code, self._score_of(number)
        with code.when((number < self.numbering.numbers) & (score > code.load(_node(index, 0, number)))):
            for level in range(len(index.levels)):
                code.store(node := _node(index, level, number), code.load(node).max(score))

    def _build_index(self, index: Index) -> None:
        for level, nodes in enumerate(index.levels):
            self.code.clear(nodes, self.level_bytes(self.numbering.numbers, level))
        with self.code.stoppable_loop(0, self.numbering.numbers) as number:
            self.add_to_index(index, number)

    def _best_in_index(self, index: Index) -> Value:
        code, top = self.code, len(index.levels) - 1
        highest = Variable(code.integer(0))

        def is_highest_outdated() -> Value:
            roots = Variable(code.constant(I64, _LAST_NUMBER, _LANES))
            with code.loop(index.levels[top], _node(index, top, self.numbering.numbers) + 1, 8 * _LANES) as address:
                roots.value = roots.value.max(code.load(address, I64, _LANES))
            highest.value = roots.value.reduced("smax")
            return self._score_of(_number_of(highest.value)) < highest.value

        with code.repeat_while(is_highest_outdated):
            code.return_if_stopped()
            number = _number_of(highest.value)
            children = self._scores_from(number & -_GROUP, _GROUP)
            for level in range(top + 1):
                if level:
                    children = code.load(_node(index, level - 1, number & -(_GROUP ** (level + 1))), I64, _GROUP)
                code.store(_node(index, level, number), children.reduced("smax"))
        return highest.value

    def _best_of_all(self) -> Value:
        scores = Variable(self.code.constant(I64, 0, _LANES))
        with self.code.loop(0, self.numbering.numbers, _LANES) as first:
            scores.value = scores.value.max(self._scores_from(first, _LANES))
        return scores.value.reduced("smax")

    def result(self, count: Value) -> Value:
        if index := self.index:
            index.build_if_overspent(lambda: self._build_index(index))
        code, last = self.code, _number_of(self._last.value)
        best = Variable(self._best_gainer.value.max(self._score_of(last)))
        with code.when((best.value < self._last.value) & (2 * (best.value >> 32) <= count)):
            if index:
                with code.either(index.is_built.value) as (indexed, plain):
                    with indexed:
                        best.value = self._best_in_index(index)
                    with plain:
                        index.spend(self.numbering.numbers)  # Each takes about one instruction.
                        best.value = self._best_of_all()
            else:
                best.value = self._best_of_all()
        self._last.value, self._best_gainer.value = best.value, code.integer(0)
        return _number_of(best.value)


def _node(index: Index, level: int, number: Value) -> Value:
    """Return the address of the node above a number, at one level of the tree."""
    return index.levels[level] + 8 * (number >> (level + 1) * _GROUP_BITS)


class Mode(Ranked):
    tally = _Histogram

    def pick(self, ranked: Vectors, counted: Value | None, parameter: Value | None) -> Value:
        def step(state: list[Value], rank: Any) -> list[Value]:
            (mode, run, longest), key = state, ranked[rank]
            repeats = key.equals(ranked[rank - 1])
            run = (repeats if counted is None else repeats & (counted > rank)).select(run + 1, 0)
            return [(run > longest).select(key, mode), run, run.max(longest)]

        lowest = ranked[0]
        zero = lowest.code.constant(lowest.scalar, 0, lowest.lanes)
        return fold_after_first(ranked, [lowest, zero, zero], step)[0]
