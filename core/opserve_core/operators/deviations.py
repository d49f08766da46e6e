"""This module defines the pooling that gives a standard deviation."""

from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Annotated, SupportsIndex

from opserve_core.arguments import WINDOW_MAX, integer
from opserve_core.statistics.deviation import Deviation

from . import fields
from .fields import CELLS, About
from .pooling import StridedPooling, Window

_DDOF = About("The divisor is the number of counted cells minus this. 1 gives a sample's standard deviation.", [CELLS])


@dataclass
class StdPool(StridedPooling):
    """Return the standard deviation of each window's `n` counted cells, dividing by `n - ddof`.

    The result is float64 for float64 and for integers of 32 bits or more, and otherwise float32. Its holes are NaN.
    """

    route, function_name = "stdpool{}d", "std_pool{}d"
    summary, statistic_type = "{}d standard deviation pooling", Deviation

    dilation: fields.Dilation = 1
    ceil_mode: fields.CeilMode = False
    _: KW_ONLY
    ddof: Annotated[SupportsIndex, _DDOF] = 0
    output_dtype: fields.OutputDtype = None

    def statistic(self, window: Window) -> Deviation:
        return Deviation(integer(0 if self.ddof is None else self.ddof, "ddof", 0, WINDOW_MAX))

    def window(self, sizes: Sequence[int]) -> Window:
        window = super().window(sizes)
        if not (missing := window.missing):
            return window
        # A window whose divisor is not positive has too few cells, so it gives a hole.
        least_cells = max(missing.min_count, self.statistic(window).ddof + 1)
        return window._replace(missing=missing._replace(min_count=least_cells))
