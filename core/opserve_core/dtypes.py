"""The types that a tensor can have."""

from typing import Any, TypeAlias

import ml_dtypes
import numpy as np

Dtype: TypeAlias = np.dtype[Any]

BFLOAT16 = np.dtype(ml_dtypes.bfloat16)
FLOAT_DTYPES = (np.dtype("float16"), BFLOAT16, np.dtype("float32"), np.dtype("float64"))
INTEGER_DTYPES = tuple(map(np.dtype, ("uint8", "int8", "int16", "int32", "int64")))
ALL_DTYPES: tuple[Dtype, ...] = FLOAT_DTYPES + INTEGER_DTYPES
INDEX_DTYPES = (np.dtype("int64"), np.dtype("int32"))

DTYPES = {dtype.name: dtype for dtype in ALL_DTYPES}


def sum_dtype(dtype: Dtype) -> Dtype:
    """The type in which floating-point sums of `dtype` are kept."""
    return np.dtype("float64" if dtype.itemsize == 8 else "float32")
