"""Callers' tensors as NumPy arrays, and back. PyTorch is used only if the caller has already imported it."""

import sys
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from opserve_core import wire
from opserve_core.dtypes import BFLOAT16, COMPLEX_ADVICE, DTYPES

from .errors import invalid

Array: TypeAlias = NDArray[Any]

_SENDABLE = {order for dtype in DTYPES.values() for order in (dtype, dtype.newbyteorder())}


def is_torch(value: object) -> bool:
    return isinstance(value, getattr(sys.modules.get("torch"), "Tensor", ()))


def _view_of_torch(tensor: Any) -> Array:
    torch = sys.modules["torch"]
    # NumPy has no bfloat16 that PyTorch knows of, so it crosses as bits.
    bits = tensor.dtype == torch.bfloat16
    tensor = tensor.detach().resolve_neg()
    array: Array = tensor.view(torch.int16).numpy().view(BFLOAT16) if bits else tensor.numpy()
    return array


def to_torch(array: Array) -> Any:
    torch = sys.modules["torch"]
    if array.dtype == BFLOAT16:
        return torch.from_numpy(array.view(np.int16)).view(torch.bfloat16)
    return torch.from_numpy(array)


def is_stored(value: object) -> bool:
    """Whether it is read only when sliced, as Zarr's and HDF5's arrays are."""
    return hasattr(value, "chunks") and isinstance(getattr(value, "dtype", None), np.dtype)


def as_source(value: Any, operator: str, field: str) -> Any:
    """A view of a tensor argument, with no copy. A stored array stays unread."""
    try:
        array = _view_of_torch(value) if is_torch(value) else value if is_stored(value) else np.asarray(value)
    except (TypeError, ValueError, RuntimeError) as error:
        raise invalid(f"{operator}: {field} is not an array in the CPU's memory: {error}", field) from None
    if array.dtype not in _SENDABLE:
        found = f"is a {type(value).__name__}" if array.dtype.kind in "OSU" else f"has dtype {array.dtype}"
        advice = COMPLEX_ADVICE if array.dtype.kind == "c" else f"convert it to an array of {', '.join(DTYPES)}"
        raise invalid(f"{operator}: {field} {found}; {advice}", field)
    return array


def as_target(value: Any, operator: str, field: str) -> Any:
    if not (isinstance(value, np.ndarray) or is_torch(value) or is_stored(value)):
        raise invalid(f"{operator}: {field} must be an array, not {type(value).__name__}", field)
    return as_source(value, operator, field)


def result(tensor: dict[str, Any]) -> Array:
    """A reply's tensor, writable and aligned. Only a small one, or another server's, is copied to make it so."""
    array = wire.to_array(tensor)
    return array if array.flags.behaved else array.copy(order="K")
