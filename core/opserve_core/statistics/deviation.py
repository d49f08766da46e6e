"""This module defines the standard deviation of a window."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from opserve_core.arrays.dtypes import FLOAT_DTYPES, Dtype, sum_dtype

from .base import Statistic
from .error_bounds import SUM_EPSILONS, ErrorBound


@dataclass(frozen=True)
class Deviation(Statistic):
    """The standard deviation of `n` cells divides by `n - ddof`. It is NaN if that is not positive.

    Its error does not depend on how far the cells lie from zero. Small integers are summed exactly. Other cells are
    measured from one cell of their own window before they are squared, so equal cells give exactly 0.
    """

    name, is_separable, is_exact = "deviation", True, False

    ddof: int = 0

    def result_dtype(self, dtype: Dtype, cells: int) -> Dtype:
        is_wide = dtype.itemsize == 8 or (dtype.itemsize == 4 and dtype not in FLOAT_DTYPES)
        return np.dtype("float64" if is_wide else "float32")

    def result_nodata(self, nodata: Any, dtype: Dtype) -> Any:
        """Return NaN for a float result, since the input's mark, which is often 0, may well be a deviation."""
        return math.nan if dtype in FLOAT_DTYPES else nodata

    def error_bound(self, dtype: Dtype, cells: int) -> ErrorBound:
        """Return a share of the result alone.

        Measuring from an outlier makes the float64 sums up to `cells` times larger than the squared deviations.
        """
        of_sums = float(np.finfo(np.float64).eps) * cells**1.5
        return ErrorBound(of_result=SUM_EPSILONS * float(np.finfo(sum_dtype(dtype)).eps) + of_sums)
