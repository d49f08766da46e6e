"""This module defines the mean of a window, of which a sum is the case with a divisor of 1."""

from dataclasses import dataclass, field
from typing import NamedTuple

from opserve_core.arrays.dtypes import FLOAT_DTYPES, INTEGER_DTYPES, Dtype

from .base import Statistic
from .error_bounds import ErrorBound, bound_of_a_sum


class Divisor(NamedTuple):
    """A mean divides a window's sum by `fixed` or, if that is 0, by the number of its cells."""

    fixed: int = 0
    counts_padding: bool = False  # What ceil_mode adds past the padding never counts.


@dataclass(frozen=True)
class Mean(Statistic):
    """The mean is a window's sum over its divisor. Integers are summed exactly, and rounded to the nearest."""

    name, is_separable, is_exact = "mean", True, False
    dtypes = (*FLOAT_DTYPES, *(dtype for dtype in INTEGER_DTYPES if dtype.itemsize <= 4))

    divisor: Divisor = field(default_factory=Divisor)

    def error_bound(self, dtype: Dtype, cells: int) -> ErrorBound:
        return bound_of_a_sum(dtype, cells)
