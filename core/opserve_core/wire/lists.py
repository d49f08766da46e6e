"""This module reads and writes tensor data as lists of numbers, which people can type by hand."""

import itertools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from opserve_core.arrays.dtypes import FLOAT_DTYPES, limits

from .formats import WireError, kind_of

_NAMED = {"nan": math.nan, "infinity": math.inf, "-infinity": -math.inf, "inf": math.inf, "-inf": -math.inf}


def count_values(data: list[Any]) -> int:
    """Count the values in a nested list, assuming that all its rows are like its first, as they must be."""
    count = len(data)
    while data and type(data[0]) is list:
        data = data[0]
        count *= max(1, len(data))
    return count


def _flatten(data: list[Any], shape: Sequence[int] | None) -> list[Any]:
    lengths = [len(data)]
    while data and type(data[0]) is list:
        lengths.append(len(data[0]))
        if any(type(row) is not list or len(row) != lengths[-1] for row in data):
            raise WireError("data has rows of different lengths")
        data = list(itertools.chain.from_iterable(data))
    if shape is not None and data and len(lengths) > 1 and len(data) == math.prod(shape):
        # Rows may span several axes, but rows that cut across an axis mean that the data is transposed.
        spans = {math.prod(shape[axis:]) for axis in range(len(shape) + 1)}
        if any(math.prod(lengths[level:]) not in spans for level in range(len(lengths))):
            raise WireError(f"data is nested as {lengths}, which does not match shape {list(shape)}")
    return data


def _refusal(value: object, at: int, rule: str) -> WireError:
    advice = "; JSON.stringify writes null for NaN and the infinities" if value is None else ""
    return WireError(f"data has {kind_of(value)} at position {at}, where it needs {rule}{advice}")


def _integers(values: list[Any], dtype: np.dtype[Any]) -> NDArray[Any]:
    least, most = limits(dtype)
    types = (int, float, bool) if dtype.kind == "b" else (int, float)
    for at, value in enumerate(values):
        if type(value) not in types or not least <= value <= most or value % 1:
            raise _refusal(value, at, f"a whole number from {least} to {most}")
    return np.array([int(value) for value in values], dtype)


def _floats(values: list[Any], dtype: np.dtype[Any]) -> NDArray[Any]:
    numbers = []
    try:
        for value in values:
            numbers.append(float(value) if type(value) in (int, float) else _NAMED[str.lower(value)])
    except (KeyError, TypeError, OverflowError):
        rule = f'a number that {dtype} can hold, "NaN", "Infinity" or "-Infinity"'
        raise _refusal(values[len(numbers)], len(numbers), rule) from None
    wide = np.array(numbers, np.float64)
    with np.errstate(all="ignore"):
        array = wide.astype(dtype)
        overflowed = np.isinf(array) & np.isfinite(wide)
    if overflowed.any():
        raise WireError(f"data has a value at position {overflowed.argmax()} that is too large for {dtype}")
    return array


def from_list(data: list[Any], dtype: np.dtype[Any], shape: Sequence[int] | None) -> NDArray[Any]:
    """Return a flat array from a flat or nested list, whose nesting must agree with `shape` if there is one."""
    return (_floats if dtype in FLOAT_DTYPES else _integers)(_flatten(data, shape), dtype)


def to_list(flat: NDArray[Any]) -> list[Any]:
    """Return the values, with names for those that JSON has no number for."""
    if flat.dtype not in FLOAT_DTYPES:
        return list(flat.tolist())
    with np.errstate(invalid="ignore"):
        values = flat.astype(np.float64).tolist()
    return [v if math.isfinite(v) else "NaN" if v != v else "Infinity" if v > 0 else "-Infinity" for v in values]
