"""The steps of arithmetic, one cell at a time: in Python's exact numbers for integers and `astype`, else in NumPy."""

import math
import operator
from fractions import Fraction

import ml_dtypes
import numpy as np

BFLOAT16 = np.dtype(ml_dtypes.bfloat16)
COMPARISONS = {
    "equal": operator.eq,
    "not_equal": operator.ne,
    "less": operator.lt,
    "less_equal": operator.le,
    "greater": operator.gt,
    "greater_equal": operator.ge,
}
PYTHON_OPERATORS = COMPARISONS | {
    "add": operator.add,
    "subtract": operator.sub,
    "multiply": operator.mul,
    "divide": operator.truediv,
    "logical_and": operator.and_,
    "logical_or": operator.or_,
}


def _is_float(operand):
    return operand.dtype.kind not in "biu" if hasattr(operand, "dtype") else isinstance(operand, float)


def _common_dtype(left, right):
    """Return NumPy's answer. It has no rules of its own for bfloat16, so those are written out."""
    for half, other in ((left, right), (right, left)):
        if getattr(half, "dtype", None) == BFLOAT16:
            other = getattr(other, "dtype", BFLOAT16)
            if other.name in ("bfloat16", "bool", "int8", "uint8"):
                return BFLOAT16
            return np.dtype("float32" if other.name in ("float16", "float32", "int16", "uint16") else "float64")
    return np.result_type(*(getattr(side, "dtype", None) or type(side)(0) for side in (left, right)))


def _python_integers(operand):
    values = np.asarray(operand)
    return np.asarray(np.minimum(values.view(np.uint8), 1) if values.dtype == bool else values).astype(object)


def _as_floats(operand, dtype):
    values = np.asarray(operand if _is_float(operand) else _python_integers(operand))
    return values.astype(np.float64).astype(dtype)


def _saturated(integers, dtype):
    low, high = (0, 1) if dtype.kind == "b" else (np.iinfo(dtype).min, np.iinfo(dtype).max)
    return np.asarray(np.frompyfunc(lambda value: min(max(value, low), high), 1, 1)(integers), dtype)


def _nearest_float(number, dtype):
    if number == 0 or not math.isfinite(number):
        return float(number)
    info, exact = ml_dtypes.finfo(dtype), Fraction(number)
    exponent = abs(exact.numerator).bit_length() - exact.denominator.bit_length()
    step = Fraction(2) ** (max(exponent, info.minexp) - info.nmant)
    nearest = abs(round(exact / step) * step)
    return math.copysign(math.inf if nearest > float(info.max) else float(nearest), number)


def astype(input, dtype):
    """Return the converted cells, or None if one is a NaN that must be refused."""
    with np.errstate(all="ignore"):
        dtype, values = np.dtype(dtype), input.astype(np.float64) if _is_float(input) else _python_integers(input)
        if dtype.kind == "b":
            return np.asarray(values != 0, bool)
        if dtype.kind not in "iu":
            floats = np.frompyfunc(lambda value: _nearest_float(value, dtype), 1, 1)(values)
            return np.asarray(floats, np.float64).astype(dtype)
        if np.any(values != values):
            return None
        return _saturated(
            np.frompyfunc(lambda value: value if math.isinf(value) else round(value), 1, 1)(values), dtype
        )


def answer(op, input, other=None, condition=None, dtype=None):
    """Return the result of the step `op`, whose operands are arrays or numbers."""
    if op == "astype":
        return astype(input, dtype)
    common = _common_dtype(input, other)
    if op == "divide" and common.kind in "biu":
        common = np.dtype("float64")
    is_exact = common.kind in "biu" or (op in COMPARISONS and not _is_float(input) and not _is_float(other))
    with np.errstate(all="ignore"):
        left, right = (_python_integers(side) if is_exact else _as_floats(side, common) for side in (input, other))
        if op == "where":
            results = np.where(_python_integers(condition) != 0, left, right)
        else:
            results = PYTHON_OPERATORS[op](left, right)
    if op in COMPARISONS:
        return np.asarray(results, bool)
    return _saturated(results, common) if is_exact else np.asarray(results, common)
