"""Pooling that needs a whole window in order: medians and modes."""

from dataclasses import dataclass
from typing import Any

from opserve_core.arrays.dtypes import BOOL, INTEGER_DTYPES

from . import fields
from .examples import counting
from .pooling import StridedPooling


@dataclass
class MedianPool(StridedPooling):
    """The middle cell of each window, and of two middles the lower. A NaN gives NaN."""

    route, function_name = "medianpool{}d", "median_pool{}d"
    summary, statistic = "{}d median pooling", "median"

    dilation: fields.Dilation = 1
    ceil_mode: fields.CeilMode = False


class ModePool(MedianPool):
    """The commonest value of each window, and of equals the smallest."""

    route, function_name = "modepool{}d", "mode_pool{}d"
    summary, statistic = "{}d mode pooling", "mode"
    dtypes = (*sorted(INTEGER_DTYPES, key=lambda dtype: dtype != "int32"), BOOL)  # a refusal advises the first

    @staticmethod
    def example(rank: int) -> dict[str, Any]:
        return {"input": counting(rank, 4) | {"dtype": "int32"}, "kernel_size": 2}
