"""This module rounds exact results to a result's type, once: to the nearest, with ties to even."""

import math
from fractions import Fraction

import numpy as np

from opserve_core.arrays.dtypes import BFLOAT16, FLOAT_DTYPES, Dtype, limits

from .patches import Tensor

# Below these, a float64 quotient lies on the same side of every narrower type's ties as the exact one does.
_SMALL_SUM, _SMALL_DIVISOR = 2**52, 2**28


def _as_odd_float32(values: Tensor) -> Tensor:
    """Round to the neighbour whose last bit is 1, which is no tie of a narrower type, so rounding again is right."""
    nearest = values.astype(np.float32)
    moves = (nearest != values) & (nearest.view(np.uint32) % 2 == 0)
    return np.where(
        moves, np.nextafter(nearest, np.where(nearest < values, np.inf, -np.inf).astype(np.float32)), nearest
    )


def rounded(values: Tensor, dtype: Dtype) -> Tensor:
    """Round floats to any type. An integer saturates, and NaN gives it 0."""
    if dtype in FLOAT_DTYPES:
        return (_as_odd_float32(values) if dtype == BFLOAT16 else values).astype(dtype)
    lowest, highest = limits(dtype)
    whole = np.rint(np.where(np.isnan(values), 0, values).astype(np.float64))
    is_too_high = whole >= float(highest)  # float64 lacks the highest 64-bit integers, so it cannot clip to them.
    return np.where(is_too_high, np.array(highest, dtype), np.where(is_too_high, 0, whole).clip(lowest).astype(dtype))


def _odd_quotient(total: int, divisor: int) -> float:
    """Divide, and round to the float64 neighbour whose last bit is 1, for the reason of `_as_odd_float32`."""
    nearest, exact = total / divisor, Fraction(total, divisor)
    if nearest == exact or nearest / math.ulp(nearest) % 2:
        return nearest
    return math.nextafter(nearest, math.inf if nearest < exact else -math.inf)


def rounded_quotients(sums: Tensor, divisors: Tensor, dtype: Dtype) -> Tensor:
    """Divide integers, and round the exact quotients to any type. Sums past 64 bits are Python's integers."""
    sums, divisors = np.broadcast_arrays(sums, divisors)
    if (np.abs(sums) < _SMALL_SUM).all() and (np.abs(divisors) < _SMALL_DIVISOR).all():
        return rounded(sums.astype(np.float64) / divisors, dtype)
    sums, divisors = sums.astype(object), divisors.astype(object)
    if dtype in FLOAT_DTYPES:
        quotients = sums / divisors if dtype == np.float64 else np.frompyfunc(_odd_quotient, 2, 1)(sums, divisors)
        return rounded(np.asarray(quotients, np.float64), dtype)
    sums, divisors = np.where(divisors < 0, -sums, sums), np.abs(divisors)
    quotients, rests = sums // divisors, sums % divisors
    rounds_up = (2 * rests > divisors) | ((2 * rests == divisors) & (quotients % 2 == 1))
    return np.asarray(np.where(rounds_up, quotients + 1, quotients).clip(*limits(dtype)), dtype)
