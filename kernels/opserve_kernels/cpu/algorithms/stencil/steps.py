"""This module emits a stencil's step, which turns a vector of a few new source rows into as many vectors of results."""

import functools
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from typing import TypeAlias

from llvmlite import ir

from ...jit.code import BIT, Code, Flags, Value
from ...jit.elements import Element
from ...statistics.base import Statistic
from ...statistics.ranked import Ranked
from ..staged.sorting import Sorter, Tap
from .variants import StencilVariant

# This reads a vector as it is in memory, at a row and a column. Row 0 is the first new one, so older ones are negative.
Reader: TypeAlias = Callable[[int, int], Value]
_Columns: TypeAlias = tuple[int, ...]


class Step(ABC):
    """A step that is not careful assumes that floats are ordinary. It is shown every cell, and may then have doubts."""

    def __init__(self, variant: StencilVariant, code: Code, is_careful: bool) -> None:
        self.variant, self.code, self.is_careful = variant, code, is_careful
        self.element = Element(code, variant.statistic.dtype)
        self.doubts = Flags(code, variant.lanes, max(4, self.element.size))
        self.takes_a_shortcut = self.element.is_real and not is_careful

    def see_cells(self, vectors: Sequence[Value]) -> None:
        """Look for what the shortcut would get wrong, in vectors as they are in memory."""
        cells = list(map(self.element.widen, vectors))
        for at in range(0, len(cells), 2):
            self.doubts.add(cells[at].either_nan(cells[at : at + 2][-1]))

    @abstractmethod
    def results(self, read: Reader, handed_on: Value, is_cell: Reader) -> Iterator[Value]:
        """Yield the result of the window that ends in each new row, as it is in memory.

        `handed_on` is the address of memory that only the steps down this column of vectors use. `is_cell` reads
        whether each lane has a cell, and not bare padding.
        """


class Extremes(Step):
    """This step merges each new row into every window that holds it, and hands on the windows that are unfinished.

    So a row is read only once. Cells are merged in the window's own order, which leaves only NaN to be careful of.
    """

    def results(self, read: Reader, handed_on: Value, is_cell: Reader) -> Iterator[Value]:
        variant, statistic, element = self.variant, self.variant.statistic, self.element
        assert isinstance(statistic, Statistic)
        merge_all = (statistic.careful if self.is_careful else statistic).merge_all

        def merge(*values: Value) -> Value:
            return merge_all([[value] for value in values])[0]

        @functools.cache
        def along(row: int, columns: _Columns) -> Value:
            if len(columns) == 1:
                return element.widen(read(row, columns[0]))
            return merge(*(along(row, part) for part in variant.parts_of(columns)))

        @functools.cache
        def down(rows: tuple[tuple[int, _Columns], ...]) -> Value:
            """Merge rows so that windows share the work: some start with the same rows, and others end with them."""
            if len(rows) == 1:
                return along(*rows[0])
            cut = 1 if rows[0][0] else len(rows) - 1
            return merge(down(rows[:cut]), down(rows[cut:]))

        unfinished, vector_bytes = len(variant.window) - 1, variant.lanes * statistic.state_bytes
        for last in range(variant.rows + unfinished):
            rows = enumerate(variant.window, last - unfinished)
            new = tuple((row, columns) for row, columns in rows if columns and 0 <= row < variant.rows)
            parts = [down(new)] if new else []
            if last < unfinished:
                parts.insert(0, self.code.load(handed_on + last * vector_bytes, element.working, variant.lanes))
            state = merge(*parts) if parts else statistic.empty(self.code, variant.lanes)[0]
            if last < variant.rows:
                yield element.narrow(state, exact=True)
            else:
                self.code.store(handed_on + (last - variant.rows) * vector_bytes, state)


class OneRank(Step):
    """This step sorts the windows together. When it is careful, it sorts keys in place of cells.

    Only a careful step can take bare padding, which holds the highest value and so is sorted last.
    """

    def _bits(self, stored: Value) -> Value:
        return stored.cast("bitcast", ir.IntType(8 * self.element.size))

    def see_cells(self, vectors: Sequence[Value]) -> None:
        super().see_cells(vectors)
        for stored in vectors:  # A comparison cannot tell -0.0, whose bits are the least integer, from 0.0.
            self.doubts.add(self._bits(stored).equals(-1 << 8 * self.element.size - 1))

    def _sorter(self, read: Reader) -> Sorter:
        statistic, element = self.variant.statistic, self.element
        assert isinstance(statistic, Ranked)

        def key_at(tap: Tap) -> Value:
            stored = read(*tap[1:])
            return statistic.key_of(self._bits(stored) if element.is_real else element.widen(stored))

        if self.is_careful:
            return Sorter(key_at, Value.__gt__)
        return Sorter(lambda tap: element.widen(read(*tap[1:])), element.greater)

    def _handed_rows(self, handed_on: Value, end: int) -> Iterator[tuple[tuple[Tap, ...], list[Value]]]:
        """Yield the taps of each row that is handed on, which are those before row `end`, and its cells' addresses."""
        window, handed_bytes = self.variant.window, self.variant.handed_on_bytes * self.variant.lanes
        if handed_bytes and not self.is_careful:
            offsets = iter(range(0, handed_bytes, handed_bytes // ((len(window) - 1) * len(window[0]))))
            for row in range(end + 1 - len(window), end):
                yield tuple((0, row, column) for column in window[0]), [handed_on + next(offsets) for _ in window[0]]

    def hand_on(self, read: Reader, handed_on: Value, sorter: Sorter | None = None) -> None:
        """Hand on the last rows, sorted. A careful step neither does this nor needs it."""
        sorter = sorter or self._sorter(read)
        for taps, addresses in self._handed_rows(handed_on, self.variant.rows):
            for address, cells in zip(addresses, sorter.sorted(taps), strict=True):
                self.code.store(address, cells)

    def results(self, read: Reader, handed_on: Value, is_cell: Reader) -> Iterator[Value]:
        code, variant, statistic, sorter = self.code, self.variant, self.variant.statistic, self._sorter(read)
        assert isinstance(statistic, Ranked)
        for taps, addresses in self._handed_rows(handed_on, 0):
            sorter.in_order[taps] = [code.load(address, self.element.working, variant.lanes) for address in addresses]
        tops = range(1 - len(variant.window), 1 - len(variant.window) + variant.rows)
        windows = [frozenset((0, y, x) for y, xs in enumerate(variant.window, top) for x in xs) for top in tops]
        wanted = statistic.wanted_ranks(len(windows[0]), all_count=not self.is_careful)
        for window, ranked in zip(windows, sorter.ranks(windows, wanted), strict=True):
            if self.is_careful:
                counted = code.constant(ranked[0].scalar, 0, variant.lanes)
                for _, row, column in sorted(window):
                    counted += is_cell(row, column).cast("zext", counted.scalar)
                yield statistic.finish(statistic.pick(ranked, counted, None), code.constant(BIT, 1))
            else:
                yield self.element.narrow(statistic.pick(ranked, None, None), exact=True)
        self.hand_on(read, handed_on, sorter)
