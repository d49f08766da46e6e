"""This module defines rules for tensors that several operators have."""

from collections.abc import Sequence

import numpy as np

from opserve_core.arguments import as_list, lengths
from opserve_core.arrays.dtypes import COMPLEX_ADVICE, Dtype
from opserve_core.arrays.specs import TensorSpec
from opserve_core.errors import ArgumentError, shown
from opserve_core.geometry.data_formats import DataFormat

from .fields import RESULT_DTYPES

_SCALAR_TYPES = {bool, np.bool_, int, float, np.longlong, np.ulonglong, *(dtype.type for dtype in RESULT_DTYPES)}


def _best_replacement(dtype: Dtype, allowed: Sequence[Dtype]) -> Dtype:
    """Return the narrower of the usual floats if it holds every value, else the wider."""
    usual = np.dtype("float32" if dtype.itemsize <= 2 else "float64")
    return usual if usual in allowed else allowed[0]


def check_dtype(spec: TensorSpec, field: str, allowed: Sequence[Dtype]) -> None:
    if not isinstance(spec, TensorSpec):
        raise ArgumentError(f"{field} must be a tensor, not {type(spec).__name__}", field)
    if spec.dtype not in allowed:
        best = _best_replacement(spec.dtype, allowed)
        others = ", ".join(dtype.name for dtype in allowed if dtype != best)
        advice = f"convert it to {best}{others and f' (or {others})'}"
        advice = COMPLEX_ADVICE if spec.dtype.kind == "c" else advice
        raise ArgumentError(f"{field} has dtype {spec.dtype}; {advice}", field)


def dtype_name(dtype: object) -> str:
    """Return the name of a type, which is given by its name or as one of Python's, NumPy's or PyTorch's."""
    name = np.dtype(dtype).name if isinstance(dtype, type) and dtype in _SCALAR_TYPES else str(dtype)
    return name.lower().removeprefix("torch.")


def checked_output_dtype(output_dtype: object) -> Dtype | None:
    """Return the type that `output_dtype` names, if it is given. It is a name, or a type of NumPy's or PyTorch's."""
    if output_dtype is None:
        return None
    for dtype in RESULT_DTYPES:
        if dtype.name == dtype_name(output_dtype):
            return dtype
    names = ", ".join(dtype.name for dtype in RESULT_DTYPES)
    raise ArgumentError(f"output_dtype {shown(output_dtype)} is no float or integer type; use {names}", "output_dtype")


def check_shape(spec: TensorSpec, field: str, shape: tuple[int, ...], reason: str) -> None:
    if spec.shape != shape:
        raise ArgumentError(f"{field} has shape {shown(list(spec.shape))}; it must be {list(shape)}, {reason}", field)


def checked_input_shape(input_shape: object, data_format: DataFormat) -> tuple[int, ...]:
    """Check a gradient's `input_shape`, which has the axes of its `grad_output`, and return it."""
    lone = as_list(input_shape) is None and len(data_format.letters) == 1
    shape = lengths([input_shape] if lone else input_shape, "input_shape", [len(data_format.letters)])
    data_format.check_not_empty(shape, "input_shape")
    return shape
