"""What a sweep works on. A cell becomes a state, states merge in any order, and a state of zero bits is empty."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any

import ml_dtypes
import numpy as np
from llvmlite import ir

from opserve_core.dtypes import FLOAT_DTYPES, bits_dtype

from ...jit.code import BIT, F32, F64, Code, Value, Variable
from ...jit.elements import Element
from ...jit.machine import machine
from ..means import mean_by_constant, mean_of
from .variants import Statistic, SweepSizes, SweepVariant


class Fold(ABC):
    element: Element  # as which the source is read
    state: Any  # its scalar type
    state_bytes: int
    lanes: int
    may_repeat: bool  # whether merging a cell twice is harmless

    @property
    def running_state(self) -> Any:
        """The type of a state that many rows are merged into, one after another."""
        return F64 if self.state == F32 else self.state

    @abstractmethod
    def lift(self, cells: Value, positions: Value) -> Value: ...

    @abstractmethod
    def merge(self, first: Value, second: Value) -> Value: ...

    def merge_all(self, states: Sequence[Value]) -> Value:
        """A tree, which waits less than a chain does."""
        half = len(states) // 2
        return self.merge(self.merge_all(states[:half]), self.merge_all(states[half:])) if half else states[0]

    @abstractmethod
    def finish(self, state: Value, outputs: Sequence[Value], live: Value) -> list[Value]:
        """The results as they are in memory, for the outputs at these coordinates, and then their indices."""


class Sums(Fold):
    may_repeat = False

    def __init__(self, code: Code, variant: SweepVariant, sizes: SweepSizes) -> None:
        self.variant, self.sizes, self.element = variant, sizes, Element(code, variant.dtype)
        self.state_bytes, self.lanes = variant.wide_bytes, machine().vector_bytes // min(4, variant.wide_bytes)
        real = F32 if self.state_bytes == 4 else F64
        self.state = real if self.element.is_real else ir.IntType(8 * self.state_bytes)

    def lift(self, cells: Value, positions: Value) -> Value:
        # A few floats are summed as they are, and widened together when they meet a state.
        return cells if cells.is_real else self.element.extended(cells, self.state)

    def merge(self, first: Value, second: Value) -> Value:
        scalar = F64 if F64 in (first.scalar, second.scalar) else first.scalar
        return first.resized(scalar) + second.resized(scalar)

    def finish(self, state: Value, outputs: Sequence[Value], live: Value) -> list[Value]:
        variant, sizes = self.variant, self.sizes
        if variant.constant_divisor:
            return [mean_by_constant(state, variant.constant_divisor).resized(self.element.stored)]
        counted = list(zip(sizes.counted_axes, outputs, strict=True)) if variant.counts_cells else []
        return [mean_of(self.element, state, sizes.attributes, counted, variant.is_uneven, variant.sum_bits)]


class _Ranking:
    """Gives every bit pattern an unsigned rank, such that the higher rank wins, and NaNs have the highest."""

    def __init__(self, variant: SweepVariant) -> None:
        self.bits, self.is_real = 8 * variant.dtype.itemsize, variant.dtype in FLOAT_DTYPES
        self._sign, self._all = 1 << self.bits - 1, (1 << self.bits) - 1
        self._flipped = self._all if variant.statistic is Statistic.MINIMUM else 0
        self._flipped ^= 0 if variant.dtype.kind in "ub" else self._sign
        self.nan_bits = ml_dtypes.finfo(variant.dtype).nmant + 1 if self.is_real else 1  # type: ignore[no-untyped-call]
        self._nans_of_a_sign = (1 << self.nan_bits - 1) - 1
        self.first_nan = self._all + 1 - 2 * self._nans_of_a_sign
        self.first_zero = self._sign - 1 - self._nans_of_a_sign  # the other zero is next

    def _with_negatives_reversed(self, bits: Value) -> Value:
        return bits ^ (bits.sign_bits() & self._sign - 1) if self.is_real else bits

    def rank(self, bits: Value) -> Value:
        # The NaNs of one sign lie below everything, and the subtraction wraps them round to the top.
        return (self._with_negatives_reversed(bits) ^ self._flipped) - self._nans_of_a_sign

    def bits_of(self, rank: Value) -> Value:
        return self._with_negatives_reversed((rank + self._nans_of_a_sign) ^ self._flipped)

    def is_nan(self, rank: Value) -> Value:
        return ~rank.within(self.first_nan)

    def is_zero(self, rank: Value) -> Value:
        return (rank - self.first_zero).within(2)


class Ranks(Fold):
    """Extremes with no indices. Which of two zeros or NaNs came first is lost, so `may_be_wrong` watches for that."""

    may_repeat = True

    def __init__(self, code: Code, variant: SweepVariant) -> None:
        self.code, self.ranking, self.element = code, _Ranking(variant), Element(code, bits_dtype(variant.dtype))
        self.state, self.state_bytes = self.element.stored, self.element.size
        self.lanes = machine().vector_bytes // self.state_bytes
        zeros = code.constant(self.state, 0, self.lanes)
        self._least_bits, self._highest_rank, self._lowest_nan = Variable(zeros), Variable(zeros), Variable(~zeros)
        self._gave_zero = Variable(code.constant(BIT, 0, self.lanes))

    def lift(self, cells: Value, positions: Value) -> Value:
        rank = self.ranking.rank(cells)
        if self.ranking.is_real:
            self._least_bits.value = self._least_bits.value.min(cells)
            self._highest_rank.value = self.merge(self._highest_rank.value, rank)
            self._lowest_nan.value = self._lowest_nan.value.unsigned_min(rank - self.ranking.first_nan)
        return rank

    def merge(self, first: Value, second: Value) -> Value:
        return first.unsigned_max(second)

    def finish(self, state: Value, outputs: Sequence[Value], live: Value) -> list[Value]:
        if self.ranking.is_real:
            self._gave_zero.value |= live & self.ranking.is_zero(state)
        return [self.ranking.bits_of(state)]

    def may_be_wrong(self) -> Value:
        saw_negative_zero = self._least_bits.value.equals(1 << self.ranking.bits - 1).any()
        highest = self._highest_rank.value.reduced("umax")
        nans_differ = ~(highest - self.ranking.first_nan).equals(self._lowest_nan.value.reduced("umin"))
        return (saw_negative_zero & self._gave_zero.value.any()) | (self.ranking.is_nan(highest) & nans_differ)


class Keys(Fold):
    """Extremes with their positions, as one integer whose order is the operator's.

    a number:  rank (one for both zeros) | the position, reversed | which zero it is
    a NaN:     the first NaN's rank, plus:  the position | which NaN it is
    """

    may_repeat = True

    def __init__(self, code: Code, variant: SweepVariant) -> None:
        self.ranking, self.element = _Ranking(variant), Element(code, bits_dtype(variant.dtype))
        self.state_bytes, self.lanes = variant.wide_bytes, max(4, machine().vector_bytes // variant.wide_bytes)
        self.state = ir.IntType(8 * self.state_bytes)
        self._low_bits = 8 * self.state_bytes - self.ranking.bits
        self._last_position = (1 << self._low_bits - 1) - 1

    @staticmethod
    def bytes_for(dtype: np.dtype[Any], positions: int) -> int:
        return next(size for size in (4, 8, 16) if 8 * (size - dtype.itemsize) > (positions - 1).bit_length())

    def lift(self, cells: Value, positions: Value) -> Value:
        ranking, positions = self.ranking, positions.resized(self.state)
        rank = ranking.rank(cells).cast("zext", self.state)
        place: Value = (self._last_position - positions) << 1
        if not ranking.is_real:
            return rank << self._low_bits | place
        second_zero = rank.equals(ranking.first_zero + 1).cast("zext", self.state)
        number = (rank - second_zero) << self._low_bits | place | second_zero
        nan = (positions << ranking.nan_bits | rank - ranking.first_nan) + (ranking.first_nan << self._low_bits)
        return ranking.is_nan(rank).select(nan, number)

    def merge(self, first: Value, second: Value) -> Value:
        return first.unsigned_max(second)

    def finish(self, state: Value, outputs: Sequence[Value], live: Value) -> list[Value]:
        ranking, high = self.ranking, state >> self._low_bits
        rank, position = high + (state & 1), self._last_position - (state >> 1 & self._last_position)
        if ranking.is_real:
            is_nan, nan = ranking.is_nan(high), state - (ranking.first_nan << self._low_bits)
            rank = is_nan.select((nan & (1 << ranking.nan_bits) - 1) + ranking.first_nan, rank)
            position = is_nan.select(nan >> ranking.nan_bits, position)
        return [ranking.bits_of(rank.resized(self.element.stored)), position]
