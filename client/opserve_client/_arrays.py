"""Callers' tensors as NumPy arrays, and back. PyTorch is used only if the caller has already imported it."""

import contextlib
import sys
from collections.abc import Iterator
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from opserve_core import wire
from opserve_core.arrays.dtypes import BFLOAT16, COMPLEX_ADVICE, DTYPES
from opserve_core.arrays.plain_values import check_is_plain, reading, to_numpy
from opserve_core.errors import ArgumentError

from .errors import invalid

Array: TypeAlias = NDArray[Any]

_SENDABLE = {order for dtype in DTYPES.values() for order in (dtype, dtype.newbyteorder())}


@contextlib.contextmanager
def refusing_for(operator: str) -> Iterator[None]:
    """Turns the core's refusals into the SDK's."""
    try:
        yield
    except ArgumentError as error:
        raise invalid(f"{operator}: {error}", error.field) from None


def is_torch(value: object) -> bool:
    return isinstance(value, getattr(sys.modules.get("torch"), "Tensor", ()))


def memory_of(tensor: Any) -> Array:
    """Of a tensor that is plain values. Through an alias, as `numpy()` makes a storage unresizable for good."""
    torch = sys.modules["torch"]
    alias = torch._C._from_dlpack(torch._C._to_dlpack(tensor))
    # NumPy has no bfloat16 that PyTorch knows of, so it crosses as bits.
    array: Array = alias.view(torch.int16).numpy().view(BFLOAT16) if alias.dtype == torch.bfloat16 else alias.numpy()
    return array


def _view_of_torch(tensor: Any, field: str) -> Array:
    tensor = tensor.detach()
    check_is_plain(tensor, field)
    tensor = tensor.resolve_neg()
    if not tensor.is_cpu or tensor.is_conj() or tensor._is_zerotensor() or tensor._python_dispatch:
        tensor.numpy()  # raises, and says why there is no memory to read
    return memory_of(tensor)


def to_torch(array: Array) -> Any:
    torch = sys.modules["torch"]
    if array.dtype == BFLOAT16:
        return torch.from_numpy(array.view(np.int16)).view(torch.bfloat16)
    return torch.from_numpy(array)


def is_stored(value: object) -> bool:
    """Whether it is read only when sliced, as Zarr's and HDF5's arrays are."""
    return hasattr(value, "chunks") and isinstance(getattr(value, "dtype", None), np.dtype)


def _view_of(value: Any, field: str) -> Any:
    if is_torch(value):
        return _view_of_torch(value, field)
    if is_stored(value):
        check_is_plain(value, field)  # its chunks are checked as they are read
        return value
    return to_numpy(value, field)


def as_source(value: Any, operator: str, field: str) -> Any:
    """A view of a tensor argument, with no copy. A stored array stays unread."""
    array: Any = value
    if type(value) is not np.ndarray:
        with refusing_for(operator), reading(field, "is not an array in the CPU's memory"):
            array = _view_of(value, field)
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
