"""This module describes holes, which are the cells that hold no data, and checks the arguments about them."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from opserve_core.arguments import integer
from opserve_core.arrays.dtypes import FLOAT_DTYPES, Dtype, limits
from opserve_core.errors import ArgumentError, shown
from opserve_core.geometry.windows import Axis, is_on_input_grid
from opserve_core.wire.formats import WireError
from opserve_core.wire.lists import from_list


class Missing(NamedTuple):
    """`Missing` says which cells of an input are holes, and which results are."""

    nodata: Any  # This is a Python number that the input's type holds exactly.
    min_count: int
    keeps_holes: bool = False  # A cell that is missing in the input is missing in the result too.
    result_nodata: Any = None  # This marks the result's holes, where `nodata` does not.

    @property
    def in_result(self) -> "Missing":
        """Return the description of the result's holes, whose `nodata` the result's type holds exactly."""
        return self if self.result_nodata is None else self._replace(nodata=self.result_nodata, result_nodata=None)

    def matches(self, cells: Any) -> Any:
        """Return which of an array's cells are holes."""
        return cells != cells if self.nodata != self.nodata else cells == np.array(self.nodata, cells.dtype)

    def neighbour(self, dtype: Dtype) -> Any:
        """Return what a real result that equals `nodata` moves to: the next value up or, from the highest, down."""
        if dtype not in FLOAT_DTYPES:
            return self.nodata + 1 if self.nodata < limits(dtype)[1] else self.nodata - 1
        here = np.array(self.nodata, dtype)
        with np.errstate(all="ignore"):
            up, down = (float(np.nextafter(here, np.array(towards, dtype))) for towards in (np.inf, -np.inf))
        return down if up == np.inf else up

    def for_result(self, nodata: Any, dtype: Dtype) -> "Missing":
        """Return this description for a result of `dtype` whose holes are `nodata`, if that type holds the value."""
        value = _rounded_to(int(nodata) if isinstance(nodata, bool) else nodata, dtype)
        if value is None or (value != nodata and nodata == nodata):
            raise ArgumentError(
                f"nodata {shown(nodata)} must mark the result's holes too, but the result's type {dtype} cannot hold "
                "it exactly; give another output_dtype, or mark the holes with another value",
                "nodata",
            )
        return self._replace(result_nodata=value)


def as_number(nodata: Any) -> Any:
    """Return any library's scalar as Python's own. NumPy's masked constant, which would pass for 0, stays as it is."""
    return nodata.item() if getattr(nodata, "shape", None) == () and nodata is not np.ma.masked else nodata


def _rounded_to(number: Any, dtype: Dtype) -> Any:
    """Return a number as a tensor's list of values would read it, or None if the type has no such value."""
    try:
        return from_list([number], dtype, [1]).item() if isinstance(number, int | float | str) else None
    except WireError:
        return None


def _checked_nodata(nodata: Any, dtype: Dtype) -> Any:
    number = as_number(nodata)
    value = _rounded_to(number, dtype)
    if value is None or (value == 0 and number != 0):
        advice = "" if dtype in FLOAT_DTYPES else ", whose whole numbers go from {} to {}".format(*limits(dtype))
        raise ArgumentError(f"nodata {shown(nodata)} is not a value of {dtype}{advice}", "nodata")
    return value


def _keeps_holes(holes: object, axes: Sequence[Axis]) -> bool:
    name = holes.lower() if isinstance(holes, str) else "fill" if holes is None else None
    if name not in ("fill", "keep"):
        raise ArgumentError(f'holes {shown(holes)} is unknown; use "fill" or "keep"', "holes")
    if name == "keep" and not is_on_input_grid(axes):
        sizes, outs = [axis.size for axis in axes], [axis.out for axis in axes]
        found = "a stride is not 1" if sizes == outs else f"the sizes go from {sizes} to {outs}"
        rule = "needs a result on the input's grid, with a stride of 1 and the same sizes"
        raise ArgumentError(f'holes "keep" {rule}, but {found}; use stride 1 and padding "same", or "fill"', "holes")
    return name == "keep"


def checked_missing(
    nodata: object, min_count: object, dtype: Dtype, holes: object = None, axes: Sequence[Axis] = ()
) -> Missing | None:
    """Check the arguments about the holes of an input of `dtype`. Return None if it has none."""
    least = integer(1 if min_count is None else min_count, "min_count", 1, 2**62)
    keeps_holes = _keeps_holes(holes, axes)
    if nodata is not None:
        return Missing(_checked_nodata(nodata, dtype), least, keeps_holes)
    if least > 1:
        raise ArgumentError("min_count needs nodata, which a window with too few cells gives", "min_count")
    if keeps_holes:
        raise ArgumentError('holes "keep" needs nodata, which says which cells are holes', "holes")
    return None
