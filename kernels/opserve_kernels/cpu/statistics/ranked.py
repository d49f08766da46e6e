"""This module says what an algorithm asks of a statistic that needs its whole window in order.

Cells are sorted as keys: signed integers of their own size, in which -0.0 is below +0.0 and every NaN is the lowest.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import ClassVar, NamedTuple, Self, TypeVar

import numpy as np

from opserve_core.arrays.dtypes import FLOAT_DTYPES, Dtype
from opserve_core.operators.problem import Problem

from ..jit.code import BIT, Value, Variable
from .stored import Vectors

Count = TypeVar("Count", int, Value)  # It is an integer when a call is planned, and a value in its kernel.
SPARE_NUMBERS = 128  # A tally has room for so many past the counted cells' numbers, since it reads whole vectors.


class Numbering(NamedTuple):
    """A numbering says how a unit's sorted cells were numbered. A cell that does not count has a far higher number."""

    numbers: Value  # The counted cells have so many, from 0 up.
    nans: Value  # So many of the first numbers are NaNs.


class Index:
    """An index makes a tally's searches short in every order of cells, but slows each cell that enters the window.

    So a unit starts without it. Each result earns an allowance of instructions for searching, and the index is built
    once the searches have spent more than was earned.
    """

    def __init__(self, levels: Sequence[Value], allowance: Value, first_credit: Value) -> None:
        self.levels, self._allowance = levels, allowance  # These are addresses, from the level next to the tally.
        self.is_built, self._credit = Variable(allowance.code.constant(BIT, 0)), Variable(first_credit)

    def spend(self, instructions: Value) -> None:
        self._credit.value -= instructions

    def build_if_overspent(self, build: Callable[[], None]) -> None:
        """Emit this once for each result."""
        self._credit.value += self._allowance
        with self._allowance.code.when((self._credit.value < 0) & ~self.is_built.value, likely=False):
            build()
            self.is_built.value = self._allowance.code.constant(BIT, 1)


class Tally(ABC):
    """A tally follows one window as cells enter and leave it, and knows each cell only by its number."""

    numbers_equals_alike: ClassVar[bool]  # Otherwise each cell has a number of its own.
    number_bytes: ClassVar[int]  # Its memory has so many for each number, and starts out as zeros.

    def __init__(
        self, statistic: "Ranked", parameter: Value | None, numbering: Numbering, memory: Value, index: Index | None
    ) -> None:
        self.code, self.statistic, self.parameter = memory.code, statistic, parameter
        self.numbering, self.memory, self.index = numbering, memory, index

    @staticmethod
    @abstractmethod
    def index_levels(numbers: int, other_instructions: float) -> int:
        """Return how many levels an index needs, where the rest of a result's work takes `other_instructions`.

        It is 0 if even the longest search without one takes only a few times as long as that.
        """

    @staticmethod
    @abstractmethod
    def level_bytes(numbers: Count, level: int) -> Count:
        """Return the size of one level of the index."""

    @abstractmethod
    def change(self, number: Value, by: int) -> None:
        """Let a cell enter or leave. Between two results, all that leave do so first."""

    @abstractmethod
    def add_to_index(self, index: Index, number: Value) -> None:
        """Tell an index that has been built of a cell that has entered."""

    @abstractmethod
    def result(self, count: Value) -> Value:
        """Return the number of the result, for a window that counts `count` cells. With none, it is any cell's."""


@dataclass(frozen=True)
class Ranked(ABC):
    """A ranked statistic is compiled into a kernel, so its fields hold only what the kernel's code depends on."""

    dtype: Dtype
    nodata: int | None  # These are its bits.

    tally: ClassVar[type[Tally]]
    is_one_rank: ClassVar[bool] = False  # Then `rank_among` says which rank it is.

    @classmethod
    def of(cls, problem: Problem) -> Self:
        dtype = problem.inputs["input"].dtype
        return cls(dtype, _bits_of(problem.missing.nodata, dtype) if problem.missing else None)

    @staticmethod
    def parameter_of(problem: Problem) -> float:
        """Return the number that its kernels can read at run time, so that one kernel serves every value of it."""
        return 0

    @property
    def reads_parameter(self) -> bool:
        """Return whether its kernels read that number. If not, the methods below are given None for it."""
        return False

    def wanted_ranks(self, cells: int, all_count: bool) -> range:
        """Return the ranks that `pick` needs, of a window with so many cells."""
        return range(cells)

    def rank_among(self, count: Value, parameter: Value | None, /) -> Value:
        raise NotImplementedError

    @abstractmethod
    def pick(self, ranked: Vectors, counted: Value | None, parameter: Value | None, /) -> Value:
        """Return the result from the wanted ranks.

        They are keys, of which the first `counted` count. If `counted` is None, they are cells, and all count.
        """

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
        """Turn a cell's bits into an integer of the same order, or that integer back into bits."""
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
        """Return whether a cell is missing, or is one that an ordinary comparison would misplace."""
        is_special = self._is_nan(bits) | bits.equals(self.lowest_key) if self.is_real else 0
        return self.is_missing(bits) | is_special

    def finish(self, key: Value, has_enough: Value) -> Value:
        """Return the result as it is stored in memory."""
        bits = self._flipped(key)
        if self.is_real:
            bits = key.equals(self.lowest_key).select(_bits_of(np.nan, self.dtype), bits)
        return bits if self.nodata is None else has_enough.select(bits, self.nodata)


def _bits_of(number: float, dtype: Dtype) -> int:
    return int(np.array(number, dtype).view(f"i{dtype.itemsize}"))
