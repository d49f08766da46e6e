"""This module defines the mean of a window, of which a sum is the case with a divisor of 1."""

from dataclasses import dataclass, field
from fractions import Fraction
from typing import NamedTuple

import numpy as np

from opserve_core.arrays.dtypes import BOOL, INTEGER_DTYPES, Dtype, limits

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

    divisor: Divisor = field(default_factory=Divisor)

    def result_dtype(self, dtype: Dtype, cells: int) -> Dtype:
        if dtype == BOOL:
            return np.dtype("float32")
        return np.dtype("float64") if dtype.itemsize == 8 else dtype

    def dtype_of_sums(self, dtype: Dtype, cells: int, nodata: int) -> Dtype:
        """Return the narrowest integer type, no narrower than `dtype`, that holds `nodata` and every quotient.

        The divisor is fixed. Of two types of one width it prefers the sign of `dtype`, and if none will do, float64.
        """
        results = [nodata, *(round(Fraction(cells * int(end), self.divisor.fixed)) for end in limits(dtype))]
        for candidate in sorted(INTEGER_DTYPES, key=lambda each: (each.itemsize, each.kind != dtype.kind)):
            lowest, highest = limits(candidate)
            if candidate.itemsize >= dtype.itemsize and lowest <= min(results) and max(results) <= highest:
                return candidate
        return np.dtype("float64")

    def error_bound(self, dtype: Dtype, cells: int) -> ErrorBound:
        return bound_of_a_sum(dtype, cells)
