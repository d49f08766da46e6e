"""This module leaves missing cells out of any statistic that merges.

Its state also counts the cells that are not missing.
"""

import functools
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from opserve_core.arrays.dtypes import FLOAT_DTYPES, Dtype
from opserve_core.operators.missing import Missing
from opserve_core.operators.problem import Problem

from ..jit.code import Code, Value
from ..jit.elements import Element
from ..windows import Windows
from .base import State, Statistic, Watch


def _number(text: str, dtype: Dtype) -> float:
    return float(text) if dtype in FLOAT_DTYPES else int(text)


class _WatchOfTheRest(Watch):
    def __init__(self, statistic: "Gaps", code: Code, lanes: int) -> None:
        self._gaps, self._watch = statistic, statistic.inner.start_watch(code, lanes)

    def see_cells(self, vectors: Sequence[Value]) -> None:
        self._watch.see_cells([self._gaps.without_missing(cells)[0] for cells in vectors])

    def see_result(self, state: State, live: Value) -> None:
        self._watch.see_result(state[1:], live)

    def has_doubts(self) -> Value:
        return self._watch.has_doubts()


@dataclass(frozen=True, kw_only=True)
class Gaps(Statistic):
    """This wraps a statistic. A state is the count, and then the statistic's own."""

    statistic: Statistic
    nodata: str  # This is text, since NaN would equal no other variant's.
    result_nodata: str
    count_bytes: int  # This is 0 if it only notes whether there is any cell.

    has_gaps, watch = True, _WatchOfTheRest

    @classmethod
    def around(cls, statistic: Statistic, problem: Problem) -> Self:
        assert problem.missing
        narrowest = statistic.parts[0].itemsize
        count_bytes = next(
            size for size in (1, 2, 4, 8) if size >= min(4, narrowest) and problem.taps_per_window < 2 ** (8 * size - 1)
        )
        if statistic.may_repeat and problem.missing.min_count == 1:
            count_bytes = 0
        return cls(
            dtype=statistic.dtype,
            with_indices=statistic.with_indices,
            converts_to=statistic.converts_to,
            statistic=statistic,
            nodata=repr(problem.missing.nodata * 1),
            result_nodata=repr(problem.missing.in_result.nodata * 1),
            count_bytes=count_bytes,
        )

    @functools.cached_property
    def inner(self) -> Statistic:
        in_order = self.in_order and not self.with_indices  # A missing cell must lose a tie, by its position.
        return replace(
            self.statistic,
            in_order=in_order,
            long_chains=self.long_chains,
            long_positions=self.long_positions,
            is_careful=self.is_careful,
        )

    @property
    def parts(self) -> tuple[Dtype, ...]:
        return np.dtype(f"i{self.count_bytes or min(4, self.inner.parts[0].itemsize)}"), *self.inner.parts

    @property
    def padding(self) -> float:
        return _number(self.nodata, self.dtype)

    @property
    def may_repeat(self) -> bool:
        return not self.count_bytes

    picks_a_cell = property(lambda self: self.inner.picks_a_cell)
    takes_a_shortcut = property(lambda self: self.inner.takes_a_shortcut)
    has_positions = property(lambda self: self.inner.has_positions)
    can_subtract = property(lambda self: self.inner.can_subtract)
    most_lane_bytes = property(lambda self: self.inner.most_lane_bytes)
    reads_lengths = property(lambda self: self.inner.reads_lengths)

    def _is_nodata(self, cells: Value) -> Value:
        return cells.either_nan(cells) if self.nodata == "nan" else cells.equals(self.padding)

    def without_missing(self, cells: Value) -> tuple[Value, Value]:
        """Return the cells, with padding for those that are missing, and which those are."""
        is_missing = self._is_nodata(cells)
        return is_missing.select(self.inner.padding, cells), is_missing

    def lift(self, cells: Value, positions: Value) -> State:
        cells, is_missing = self.without_missing(cells)
        state = self.inner.lift(cells, positions)
        count = (~is_missing).cast("zext", Element(cells.code, self.parts[0]).stored)
        return [count, *(self.inner.only(~is_missing, state) if self.inner.needs_masks else state)]

    def merge(self, first: State, second: State) -> State:
        count = first[0] + second[0] if self.count_bytes else first[0] | second[0]
        return [count, *self.inner.merge(first[1:], second[1:])]

    def finish(self, state: State, windows: Windows) -> list[Value]:
        count, element = state[0], Element(state[0].code, self.result_dtype)
        hole = _number(self.result_nodata, self.result_dtype)
        result, *indices = self.inner.finish(state[1:], replace(windows, counted=count))
        if not self.picks_a_cell and self.result_nodata != "nan":  # Data must not become a hole.
            neighbour = element.raw(Missing(hole, 1).neighbour(self.result_dtype), count.lanes)
            result = element.widen(result).equals(hole).select(neighbour, result)
        has_enough = count > (windows.parameters.min_count - 1).min(2 ** (count.scalar.width - 1) - 1)
        nodata = element.raw(hole, count.lanes)
        return [has_enough.select(result, nodata), *(has_enough.select(each, -1) for each in indices)]

    def finish_instructions(self, lanes: int) -> float:
        return self.inner.finish_instructions(lanes) + 4 * self.registers(lanes)
