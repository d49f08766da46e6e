"""This module says how far a floating-point result may be from the exact one."""

import math
from typing import Any, NamedTuple

import numpy as np

from opserve_core.arrays.dtypes import Dtype, sum_dtype

SUM_EPSILONS = 16  # Any sum may be off by this many epsilons of its terms' total magnitude.


class ErrorBound(NamedTuple):
    """An error bound is a share of the terms' total magnitude, plus a share of the result. The default is exact.

    It leaves out the last rounding, of the result to its own type.
    """

    of_magnitudes: float = 0.0
    of_result: float = 0.0

    def allowed(self, results: Any, magnitudes: Any) -> Any:
        """Return the error that each of the exact `results` allows."""
        return self.of_magnitudes * magnitudes + self.of_result * np.abs(results)


def bound_of_a_sum(dtype: Dtype, terms: int) -> ErrorBound:
    """Return the bound for a sum of so many terms.

    Each addition rounds a running total of about the result's size, and those errors add up as a random walk.
    """
    epsilon = float(np.finfo(sum_dtype(dtype)).eps)
    return ErrorBound(epsilon * SUM_EPSILONS, epsilon * math.sqrt(terms) / 2)
