"""Cells that hold no data."""

from typing import Any, NamedTuple

import numpy as np

from opserve_core.arguments import integer
from opserve_core.arrays.dtypes import FLOAT_DTYPES, Dtype, limits
from opserve_core.errors import ArgumentError, shown
from opserve_core.wire.formats import WireError
from opserve_core.wire.lists import from_list


class Missing(NamedTuple):
    nodata: Any  # a Python number that the input's type holds exactly
    min_count: int
    keeps_holes: bool = False  # A cell that is missing in the input is missing in the result too.

    def matches(self, cells: Any) -> Any:
        return cells != cells if self.nodata != self.nodata else cells == np.array(self.nodata, cells.dtype)

    def neighbour(self, dtype: Dtype) -> Any:
        """What a mean that equals `nodata` moves to: the next value up or, from the highest, down."""
        if dtype not in FLOAT_DTYPES:
            return self.nodata + 1 if self.nodata < limits(dtype)[1] else self.nodata - 1
        here = np.array(self.nodata, dtype)
        with np.errstate(all="ignore"):
            up, down = (float(np.nextafter(here, np.array(towards, dtype))) for towards in (np.inf, -np.inf))
        return down if up == np.inf else up


def as_number(nodata: Any) -> Any:
    """Any library's scalar as Python's own. NumPy's masked constant, which would pass for 0, stays as it is."""
    return nodata.item() if getattr(nodata, "shape", None) == () and nodata is not np.ma.masked else nodata


def _value_of(nodata: Any, dtype: Dtype) -> Any:
    """It is spelled, and rounded, as in a tensor's list."""
    number = as_number(nodata)
    try:
        value = from_list([number], dtype, [1]).item() if isinstance(number, int | float | str) else None
    except WireError:
        value = None
    if value is None or (value == 0 and number != 0):
        advice = "" if dtype in FLOAT_DTYPES else ", whose whole numbers go from {} to {}".format(*limits(dtype))
        raise ArgumentError(f"nodata {shown(nodata)} is not a value of {dtype}{advice}", "nodata")
    return value


def checked_missing(nodata: object, min_count: object, dtype: Dtype) -> Missing | None:
    least = integer(1 if min_count is None else min_count, "min_count", 1, 2**62)
    if nodata is None and least > 1:
        raise ArgumentError("min_count needs nodata, which a window with too few cells gives", "min_count")
    return None if nodata is None else Missing(_value_of(nodata, dtype), least)
