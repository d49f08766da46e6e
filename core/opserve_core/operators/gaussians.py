"""This module defines the Gaussian filter."""

import math
from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass, replace
from typing import Annotated, Any, SupportsFloat

import numpy as np

from opserve_core.arguments import entries_per_axis, real
from opserve_core.arrays.dtypes import ALL_DTYPES, BOOL
from opserve_core.errors import ArgumentError, shown
from opserve_core.geometry.padding_modes import MODE_NAMES, PaddingMode, padding_mode_named
from opserve_core.geometry.windows import Axis

from . import fields
from .call import CallWithAxes, Work
from .checks import checked_output_dtype
from .examples import counting
from .fields import NUMBER_OR_NAME, About, Schema, list_of, one_of
from .missing import checked_missing
from .problem import Family

DEFAULT_TRUNCATE = 4.0
MOST_RADIUS = 100_000  # Every weight is worked out, however short the input is.
_LARGEST = 1e9  # This bounds sigma and truncate, so that their product is finite.

_NOT_NEGATIVE: Schema = {"type": "number", "minimum": 0}
_SIGMA = About(
    "The standard deviation, in cells: a number, or a list with one entry per axis. 0 leaves an axis alone.",
    [_NOT_NEGATIVE, list_of(_NOT_NEGATIVE)],
)
_TRUNCATE = About("The filter reaches int(truncate * sigma + 0.5) cells to each side.", [_NOT_NEGATIVE])
_PADDING_MODE = About('What the padding holds. SciPy calls the default "reflect".', [one_of(*MODE_NAMES)])
_NODATA = About(
    "Cells with this value are left out, and the others' weights are scaled to a sum of 1. "
    "A window with no others gives it.",
    NUMBER_OR_NAME,
)


def _checked_radius(sigma: float, truncate: float) -> int:
    if (radius := math.floor(truncate * sigma + 0.5)) > MOST_RADIUS:
        raise ArgumentError(
            f"sigma {shown(sigma)} with truncate {shown(truncate)} gives a radius of {radius} cells, and the most is "
            f"{MOST_RADIUS}. Sigma counts cells; for a wider filter, first shrink the input by a mean",
            "sigma",
        )
    return radius


@dataclass
class Gaussian(CallWithAxes):
    """Smooth each plane with a Gaussian filter, as `scipy.ndimage.gaussian_filter` does.

    The result has the input's shape and, by default, its type; `bool` gives float32. Integers are rounded once.
    """

    route = function_name = "gaussian{}d"
    summary, family = "{}d Gaussian filter", Family.GAUSSIAN

    input: fields.Input
    sigma: Annotated[SupportsFloat | Sequence[SupportsFloat], _SIGMA]
    _: KW_ONLY
    truncate: Annotated[SupportsFloat, _TRUNCATE] = DEFAULT_TRUNCATE
    padding_mode: Annotated[str, _PADDING_MODE] = "symmetric"
    nodata: Annotated[SupportsFloat | str | None, _NODATA] = None
    holes: fields.Holes = None
    output_dtype: fields.OutputDtype = None

    def rule(self, rank: int) -> Work:
        input = self.input
        data_format = self.check_tensor(input, "input", rank, ALL_DTYPES)
        sigmas = tuple(real(entry, "sigma", 0, _LARGEST) for entry in entries_per_axis(self.sigma, "sigma", rank))
        truncate = real(DEFAULT_TRUNCATE if self.truncate is None else self.truncate, "truncate", 0, _LARGEST)
        radii = [_checked_radius(sigma, truncate) for sigma in sigmas]
        axes = tuple(
            Axis(size, 2 * radius + 1, before=radius, after=radius, out=size)
            for size, radius in zip(data_format.spatial_part(input.shape), radii, strict=True)
        )
        mode = PaddingMode.SYMMETRIC if self.padding_mode is None else padding_mode_named(self.padding_mode)
        if (dtype := checked_output_dtype(self.output_dtype)) is None:
            dtype = np.dtype("float32") if input.dtype == BOOL else input.dtype
        output = replace(self.result_like(input, input.shape, data_format), dtype=dtype)
        if missing := checked_missing(self.nodata, None, input.dtype, self.holes, axes):
            missing = missing.for_result(missing.nodata, dtype)
        # The axes are filtered one by one, and with holes the weights are too. A filter is folded to fit its axis.
        taps = output.size * sum(min(axis.kernel, 2 * axis.size + 1) for axis in axes) * (2 if missing else 1)
        return Work(data_format, {"output": output}, taps, axes, mode.if_padded(axes), missing=missing, sigmas=sigmas)

    @staticmethod
    def example(rank: int) -> dict[str, Any]:
        return {"input": counting(rank, 4), "sigma": 0.5}
