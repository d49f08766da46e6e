"""What an algorithm asks of a statistic that needs its whole window in order.

Cells are sorted as keys: signed integers of their own size, in which -0.0 is below +0.0 and every NaN is the lowest.
"""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import ClassVar, Self

import numpy as np

from opserve_core.arrays.dtypes import FLOAT_DTYPES, Dtype
from opserve_core.operators.problem import Problem

from ..jit.code import BIT, Value


class Tally(ABC):
    """Follows one window as cells enter and leave it, by their numbers among the sorted cells of a unit."""

    numbers_equals_alike: ClassVar[bool]  # else each cell has its own
    number_bytes: ClassVar[int]  # of its memory, which starts out as zeros

    def __init__(self, statistic: "Ranked", memory: Value, numbers: Value, nans: Value) -> None:
        """Counted cells have the first `numbers`, and NaNs the first `nans`. Others have one far past those."""
        self.code, self.statistic, self.memory, self.numbers, self.nans = memory.code, statistic, memory, numbers, nans

    @abstractmethod
    def change(self, number: Value, by: int) -> None:
        """A cell enters or leaves. Between two results, all that leave do so first."""

    @abstractmethod
    def result(self, count: Value) -> Value:
        """The number of the result, for a window that counts so many cells. With none, it is 0."""


@dataclass(frozen=True)
class Ranked(ABC):
    dtype: Dtype
    nodata: int | None  # its bits

    tally: ClassVar[type[Tally]]
    is_one_rank: ClassVar[bool] = False  # then `rank_among` says which

    @classmethod
    def of(cls, problem: Problem) -> Self:
        dtype = problem.inputs["input"].dtype
        return cls(dtype, _bits_of(problem.missing.nodata, dtype) if problem.missing else None)

    def wanted_ranks(self, cells: int, all_count: bool) -> range:
        return range(cells)

    def rank_among(self, count: Value) -> Value:
        raise NotImplementedError

    @abstractmethod
    def pick(self, ranked: Sequence[Value], counted: Value | None) -> Value:
        """One of the wanted ranks. They are keys, of which the first `counted` count; or else cells, which all do."""

    @property
    def is_real(self) -> bool:
        return self.dtype in FLOAT_DTYPES

    @property
    def highest_key(self) -> int:
        return int(np.iinfo(f"i{self.dtype.itemsize}").max)

    @property
    def lowest_key(self) -> int:
        return -self.highest_key - 1

    def _is_nan(self, bits: Value) -> Value:
        return (bits & self.highest_key) > _bits_of(np.inf, self.dtype)

    def _flipped(self, bits: Value) -> Value:
        """From bits to their order, and back."""
        if self.is_real:
            return bits ^ (bits.sign_bits() & self.highest_key)
        return bits if self.dtype.kind == "i" else bits ^ self.lowest_key

    def key_of(self, bits: Value) -> Value:
        return self._is_nan(bits).select(self.lowest_key, self._flipped(bits)) if self.is_real else self._flipped(bits)

    def is_missing(self, bits: Value) -> Value:
        if self.nodata is None:
            return bits.code.constant(BIT, 0, bits.lanes)
        magnitude = self.nodata & self.highest_key
        if self.is_real and magnitude > _bits_of(np.inf, self.dtype):
            return self._is_nan(bits)
        return (bits & self.highest_key).equals(0) if self.is_real and not magnitude else bits.equals(self.nodata)

    def needs_its_key(self, bits: Value) -> Value:
        """Whether a cell is missing, or one that an ordinary comparison would misplace."""
        is_odd = self._is_nan(bits) | bits.equals(self.lowest_key) if self.is_real else 0
        return self.is_missing(bits) | is_odd

    def finish(self, key: Value, has_enough: Value) -> Value:
        """The result as it is in memory."""
        bits = self._flipped(key)
        if self.is_real:
            bits = key.equals(self.lowest_key).select(_bits_of(np.nan, self.dtype), bits)
        return bits if self.nodata is None else has_enough.select(bits, self.nodata)


def _bits_of(number: float, dtype: Dtype) -> int:
    return int(np.array(number, dtype).view(f"i{dtype.itemsize}"))
