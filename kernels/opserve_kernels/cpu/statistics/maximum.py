"""This module computes the maximum of a window, and where it is.

The first of equals wins, but NaN beats all, and the last NaN wins.

Its shortcut is to assume that there is no NaN, and that equals look alike, which makes a merge one instruction.
"""

from collections.abc import Sequence

from llvmlite import ir

from opserve_core.arrays.dtypes import FLOAT_DTYPES, Dtype, limits, sum_dtype

from ..jit.code import Code, Flags, Value, Variable
from ..jit.elements import Element
from ..windows import Windows
from .base import State, Statistic, Watch


class _NansAndZeros(Watch):
    def __init__(self, statistic: Statistic, code: Code, lanes: int) -> None:
        super().__init__(statistic, code, lanes)
        self._bits = ir.IntType(8 * statistic.parts[0].itemsize)
        self._least_bits = Variable(code.constant(self._bits, 0, lanes))  # The bits of -0.0 are the least integer.
        self._gave_zero = Flags(code, lanes, statistic.lane_bytes)

    def see_cells(self, vectors: Sequence[Value]) -> None:
        for at in range(0, len(vectors), 2):
            pair = vectors[at : at + 2]
            self.doubtful.add(pair[0].either_nan(pair[-1]))
        for cells in vectors:
            self._least_bits.value = self._least_bits.value.min(cells.cast("bitcast", self._bits))

    def see_result(self, state: State, live: Value) -> None:
        self._gave_zero.add(state[0].equals(0))  # Spare lanes count too, since being careful changes no result.

    def has_doubts(self) -> Value:
        if self.statistic.in_order or self.statistic.has_positions:
            return super().has_doubts()
        saw_negative_zero = self._least_bits.value.equals(1 << self._bits.width - 1).any()
        return super().has_doubts() | (saw_negative_zero & self._gave_zero.any())


class Maximum(Statistic):
    watch = _NansAndZeros

    @property
    def picks_a_cell(self) -> bool:
        return True

    @property
    def _is_real(self) -> bool:
        return self.dtype in FLOAT_DTYPES

    @property
    def takes_a_shortcut(self) -> bool:
        return self._is_real and not self.is_careful

    @property
    def has_positions(self) -> bool:
        return self.with_indices or (self._is_real and self.is_careful and not self.in_order)

    @property
    def parts(self) -> tuple[Dtype, ...]:
        return sum_dtype(self.dtype) if self._is_real else self.dtype, *[self.position_dtype] * self.has_positions

    @property
    def padding(self) -> float:
        return limits(self.dtype)[0]

    def beats(self, value: Value, best: Value) -> Value:
        return Element(value.code, self.dtype).greater(value, best)

    def lift(self, cells: Value, positions: Value) -> State:
        return [cells, positions] if self.has_positions else [cells]

    def merge(self, first: State, second: State) -> State:
        best, value = first[0], second[0]
        wins, by_position = self.beats(value, best), self.has_positions and not self.in_order
        if by_position:
            wins |= value.equals(best) & (second[-1] < first[-1])
        if self._is_real and self.is_careful:
            is_nan = value.either_nan(value)
            wins |= is_nan & (~best.either_nan(best) | (second[-1] > first[-1])) if by_position else is_nan
        return [wins.select(new, old) for new, old in zip(second, first, strict=True)]

    def finish(self, state: State, windows: Windows) -> list[Value]:
        return [Element(state[0].code, self.dtype).narrow(state[0], exact=True), *state[1:]]
