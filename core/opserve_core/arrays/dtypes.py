"""This module lists the types that a tensor can have."""

import math
from typing import Any, TypeAlias

import ml_dtypes
import numpy as np

Dtype: TypeAlias = np.dtype[Any]

BFLOAT16 = np.dtype(ml_dtypes.bfloat16)
FLOAT_DTYPES = (np.dtype("float16"), BFLOAT16, np.dtype("float32"), np.dtype("float64"))
INTEGER_DTYPES = tuple(map(np.dtype, ("uint8", "int8", "uint16", "int16", "uint32", "int32", "uint64", "int64")))
BOOL = np.dtype("bool")
ALL_DTYPES: tuple[Dtype, ...] = (*FLOAT_DTYPES, *INTEGER_DTYPES, BOOL)
INDEX_DTYPES = (np.dtype("int64"), np.dtype("int32"))

DTYPES = {dtype.name: dtype for dtype in ALL_DTYPES}

# Where a sum of float64 overflows, the sum of its terms times this does not.
OVERFLOW_SCALE = 2.0**-64

COMPLEX_ADVICE = (
    "send its real and imaginary parts as separate float tensors. With a complex weight too, the result is "
    "(re * re - im * im) + i (re * im + im * re), of four real convolutions"
)


def sum_dtype(dtype: Dtype) -> Dtype:
    """Return the type in which floating-point sums of `dtype` are kept."""
    return np.dtype("float64" if dtype.itemsize == 8 else "float32")


def limits(dtype: Dtype) -> tuple[float, float]:
    """Return the lowest and the highest value of a type."""
    if dtype in FLOAT_DTYPES:
        return -math.inf, math.inf
    return (0, 1) if dtype == BOOL else (int(np.iinfo(dtype).min), int(np.iinfo(dtype).max))


def bits_dtype(dtype: Dtype) -> Dtype:
    """Return a type in which values of `dtype` can be moved. `bool` stays, since any byte but 0 must become 1."""
    return dtype if dtype == BOOL else np.dtype(f"u{dtype.itemsize}")
