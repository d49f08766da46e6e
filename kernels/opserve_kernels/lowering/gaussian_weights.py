"""This module makes a Gaussian's weights along each axis, and chooses the type in which they are summed.

A filter that reaches farther than its axis is long meets the same cells again in the padding. It is folded: each such
tap's weight is added to the nearest tap that reads the same cell. So the input's size bounds the work.
"""

import math
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from opserve_core.arrays.dtypes import FLOAT_DTYPES, Dtype
from opserve_core.geometry.padding_modes import PaddingMode
from opserve_core.operators.problem import Problem

# In float32, smaller weights would give products that are subnormal, and then 0.
LEAST_FLOAT32_WEIGHT = 2.0**-80
WEIGHT_NANOSECONDS = 20  # It takes this long to work out one weight.


class AxisFilter(NamedTuple):
    """This is a Gaussian along one axis of so many cells."""

    sigma: float
    whole_radius: int  # It reaches this far before it is folded.
    size: int
    padding_mode: PaddingMode

    @property
    def _period(self) -> int | None:
        """Return the number of cells after which the padding repeats itself, if it does."""
        return {
            PaddingMode.SYMMETRIC: 2 * self.size,
            PaddingMode.REFLECT: max(1, 2 * self.size - 2),
            PaddingMode.CIRCULAR: self.size,
        }.get(self.padding_mode)

    @property
    def radius(self) -> int:
        """Return how far it reaches once it is folded. That is never more than one turn of the padding."""
        return min(self.whole_radius, self._period // 2 if self._period else self.size)

    def half_weights(self) -> NDArray[np.float64]:
        """Return the weight at each distance from the middle, from 0 to the radius."""
        distances = np.arange(self.whole_radius + 1)
        weights = np.exp(-0.5 * (distances / self.sigma) ** 2) if self.whole_radius else np.ones(1)
        weights[1:] *= 2  # For now, each stands for the taps on both sides.
        if period := self._period:
            distances = np.minimum(distances % period, -distances % period)
        halves = np.bincount(np.minimum(distances, self.radius), weights / weights.sum())
        return np.concatenate([halves[:1], halves[1:] / 2])

    def weights(self) -> NDArray[Any]:
        """Return all of its weights, in order."""
        halves = self.half_weights()
        return np.concatenate([halves[:0:-1], halves])


def filters_of(problem: Problem) -> list[AxisFilter]:
    """Return a Gaussian's filter along the depth, the height and the width."""
    return [
        AxisFilter(sigma, axis.before, axis.size, problem.padding_mode)
        for sigma, axis in zip(problem.sigmas, problem.axes, strict=True)
    ]


def weights_cost(problem: Problem) -> int:
    """Return about the nanoseconds that it takes to make a Gaussian's weights."""
    return WEIGHT_NANOSECONDS * sum(axis.before for axis in problem.axes)


def gaussian_sum_dtype(problem: Problem) -> Dtype:
    """Return float32, or float64 if the input or the result has more digits than that, or a weight is too small."""
    dtypes = problem.inputs["input"].dtype, problem.outputs["output"].dtype
    is_wide = any(dtype.itemsize == 8 or (dtype.itemsize == 4 and dtype not in FLOAT_DTYPES) for dtype in dtypes)
    exponent = sum((each.whole_radius / each.sigma) ** 2 / 2 for each in filters_of(problem) if each.whole_radius)
    return np.dtype("float64" if is_wide or math.exp(-exponent) < LEAST_FLOAT32_WEIGHT else "float32")
