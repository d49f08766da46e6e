"""This module computes the minimum of a window, with the maximum's rules for ties and NaN."""

from opserve_core.arrays.dtypes import limits

from ..jit.code import Value
from .maximum import Maximum


class Minimum(Maximum):
    @property
    def padding(self) -> float:
        return limits(self.dtype)[1]

    def beats(self, value: Value, best: Value) -> Value:
        return super().beats(best, value)
