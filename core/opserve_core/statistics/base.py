"""This module says what every statistic has in common."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

from opserve_core.arrays.dtypes import ALL_DTYPES, Dtype

from .error_bounds import ErrorBound


@dataclass(frozen=True)
class Statistic:
    """A statistic reduces the cells of a window to one value. A subclass's fields are its parameters."""

    name: ClassVar[str]
    dtypes: ClassVar[Sequence[Dtype]] = ALL_DTYPES  # The inputs that it takes. A refusal advises the first.
    # A separable statistic can merge the results of a window's parts, so its cost need not grow with the window.
    is_separable: ClassVar[bool] = False
    has_indices: ClassVar[bool] = False  # Its result is one cell of the window, whose position it can report.
    is_exact: ClassVar[bool] = True  # Otherwise its floating-point results are right within `error_bound`.

    def result_dtype(self, dtype: Dtype, cells: int) -> Dtype:
        """Return the default type of the result, for windows of up to `cells` values of `dtype`."""
        return dtype

    def result_nodata(self, nodata: Any, dtype: Dtype) -> Any:
        """Return the value that marks the holes of a result of `dtype`, where `nodata` marks those of the input."""
        return nodata

    def error_bound(self, dtype: Dtype, cells: int) -> ErrorBound:
        """Return how far a result of `dtype` may be from the exact one, for windows of up to `cells` values."""
        return ErrorBound()
