"""This module defines the statistics that need all of a window's cells in order."""

from dataclasses import dataclass

from opserve_core.arrays.dtypes import BOOL, INTEGER_DTYPES

from .base import Statistic


@dataclass(frozen=True)
class Quantile(Statistic):
    """The quantile of `n` cells is the one at rank `floor(q * (n - 1))`. A NaN in the window gives NaN."""

    name = "quantile"

    q: float = 0.5  # The default is the median.


class Mode(Statistic):
    """The mode is the commonest value of a window, and of equally common ones the smallest."""

    name = "mode"
    dtypes = (*sorted(INTEGER_DTYPES, key=lambda dtype: dtype != "int32"), BOOL)
