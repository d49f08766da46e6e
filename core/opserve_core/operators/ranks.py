"""This module defines the poolings that need a whole window in order: medians, quantiles and modes."""

from dataclasses import dataclass
from typing import Annotated, Any, ClassVar, SupportsFloat

from opserve_core.arguments import real
from opserve_core.statistics.base import Statistic
from opserve_core.statistics.ranks import Mode, Quantile

from . import fields
from .examples import counting
from .fields import About
from .pooling import StridedPooling, Window

_Q = About(
    "Which quantile: 0 is the minimum, 0.5 the median and 1 the maximum.",
    [{"type": "number", "minimum": 0, "maximum": 1}],
)


@dataclass
class MedianPool(StridedPooling):
    """Return the middle cell of each window, or the lower of two middles. A NaN gives NaN."""

    route, function_name = "medianpool{}d", "median_pool{}d"
    summary = "{}d median pooling"
    statistic_type: ClassVar[type[Statistic]] = Quantile

    dilation: fields.Dilation = 1
    ceil_mode: fields.CeilMode = False


@dataclass(kw_only=True)
class QuantilePool(MedianPool):
    """Return the cell of each window at rank `floor(q * (n - 1))`, as NumPy's method "lower" does. A NaN gives NaN."""

    route, function_name = "quantilepool{}d", "quantile_pool{}d"
    summary = "{}d quantile pooling"

    q: Annotated[SupportsFloat, _Q]

    def statistic(self, window: Window) -> Quantile:
        return Quantile(real(self.q, "q", 0, 1))

    @staticmethod
    def example(rank: int) -> dict[str, Any]:
        return MedianPool.example(rank) | {"q": 0.75}


class ModePool(MedianPool):
    """Return the commonest value of each window. Of equally common values, the smallest wins."""

    route, function_name = "modepool{}d", "mode_pool{}d"
    summary, statistic_type = "{}d mode pooling", Mode

    @staticmethod
    def example(rank: int) -> dict[str, Any]:
        return {"input": counting(rank, 4) | {"dtype": "int32"}, "kernel_size": 2}
