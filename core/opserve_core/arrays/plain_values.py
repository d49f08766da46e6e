"""This module reads callers' arrays as plain values.

An array that means more than its values, such as a masked one, is refused, because NumPy would drop the rest.
"""

import contextlib
from collections.abc import Iterator
from numbers import Number
from typing import Any

import numpy as np
from numpy.typing import NDArray

from opserve_core.errors import ArgumentError

_MASKED = "is masked, and its hidden cells would count; give .filled(value), and that value as nodata"
_HAS_UNIT = "has a unit, which the result would lose; give its bare numbers (.value or .magnitude)"
_SPARSE = "is sparse; make it dense first"

# Libraries agree on these names, so none of them has to be imported, or even known.
_REFUSALS = {
    "mask": _MASKED,
    "get_mask": _MASKED,
    "unit": _HAS_UNIT,
    "units": _HAS_UNIT,
    "nnz": _SPARSE,
    "is_sparse": _SPARSE,
    "is_sparse_csr": _SPARSE,
    "is_quantized": "is quantised; dequantize() it first",
    "is_nested": "is nested; give its tensors one at a time",
}


@contextlib.contextmanager
def reading(field: str, failure: str) -> Iterator[None]:
    """Turn whatever another library raises, when it is asked for an array, into a refusal that names the field."""
    try:
        yield
    except ArgumentError:
        raise
    except (BufferError, TypeError, ValueError, RuntimeError) as error:
        raise ArgumentError(f"{field} {failure}: {error}", field) from None


def _adds_meaning(name: str, attribute: Any) -> bool:
    if name == "mask":  # In pandas, this is the name of a method.
        return hasattr(attribute, "shape") and bool(attribute.any())
    return attribute is not None and attribute is not False and str(attribute) not in ("", "dimensionless")


def check_is_plain(value: object, field: str) -> None:
    """Refuse an array that means more than its values. What a list, or a lazy array, holds is not read or checked."""
    kind, own = type(value), getattr(value, "__dict__", ())
    for name, refusal in _REFUSALS.items():
        # pandas and xarray would answer hasattr(value, name) with their columns and labels.
        if (name in own or hasattr(kind, name)) and _adds_meaning(name, getattr(value, name)):
            raise ArgumentError(f"{field} {refusal}", field)


def to_numpy(value: Any, field: str) -> NDArray[Any]:
    """Do as `np.asarray` does, but check each wrapper before it comes off."""
    if type(value) is np.ndarray:
        return value
    if isinstance(value, list | tuple) and not all(issubclass(kind, Number) for kind in set(map(type, value))):
        return np.asarray([to_numpy(entry, field) for entry in value])
    check_is_plain(value, field)
    if hasattr(type(value), "dims") and hasattr(type(value), "data"):  # It is xarray's.
        return to_numpy(value.data, field)
    if hasattr(type(value), "__dask_graph__"):
        return to_numpy(value.compute(), field)
    array = np.asanyarray(value)
    check_is_plain(array, field)
    return np.asarray(array)
