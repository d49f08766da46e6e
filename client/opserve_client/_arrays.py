"""This module views callers' tensors as NumPy arrays, and back. It uses PyTorch only if the caller has imported it."""

import sys
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from opserve_core.arrays.dtypes import BFLOAT16, COMPLEX_ADVICE, DTYPES
from opserve_core.arrays.plain_values import check_is_plain, reading, to_numpy
from opserve_core.arrays.stored import is_stored
from opserve_core.errors import ArgumentError

from .errors import invalid

Array: TypeAlias = NDArray[Any]

_SENDABLE = {order for dtype in DTYPES.values() for order in (dtype, dtype.newbyteorder())}


def is_torch(value: object) -> bool:
    return isinstance(value, getattr(sys.modules.get("torch"), "Tensor", ()))


def memory_of(tensor: Any) -> Array:
    """Return a view of a tensor that is plain values. It is of an alias, as `numpy()` makes a storage unresizable."""
    torch = sys.modules["torch"]
    alias = torch._C._from_dlpack(torch._C._to_dlpack(tensor))
    # NumPy has no bfloat16 that PyTorch knows of, so it crosses as bits.
    array: Array = alias.view(torch.int16).numpy().view(BFLOAT16) if alias.dtype == torch.bfloat16 else alias.numpy()
    return array


def _view_of_torch(tensor: Any, field: str) -> Array:
    torch = sys.modules["torch"]
    is_dual = torch.autograd.forward_ad.unpack_dual(tensor).tangent is not None
    if is_dual or (tensor.requires_grad and torch.is_grad_enabled()):
        advice = "detach() it, or use the layers of opserve_client.torch"
        raise ArgumentError(f"{field} needs a gradient, which this call would not give it; {advice}", field)
    tensor = tensor.detach()
    check_is_plain(tensor, field)
    tensor = tensor.resolve_neg()
    if not tensor.is_cpu or tensor.is_conj() or tensor._is_zerotensor() or tensor._python_dispatch:
        tensor.numpy()  # It raises, and says why there is no memory to read.
    return memory_of(tensor)


def to_torch(array: Array) -> Any:
    torch = sys.modules["torch"]
    if array.dtype == BFLOAT16:
        return torch.from_numpy(array.view(np.int16)).view(torch.bfloat16)
    return torch.from_numpy(array)


def view_of(value: Any, field: str) -> Any:
    """Return a view of a tensor argument, with no copy. A stored array stays as it is, and so is not read."""
    array: Any = value
    if type(value) is not np.ndarray:
        with reading(field, "is not an array in the CPU's memory"):
            if is_torch(value):
                array = _view_of_torch(value, field)
            elif is_stored(value):
                check_is_plain(value, field)  # Its chunks are checked as they are read.
            else:
                array = to_numpy(value, field)
    if array.dtype not in _SENDABLE:
        found = f"is a {type(value).__name__}" if array.dtype.kind in "OSU" else f"has dtype {array.dtype}"
        advice = COMPLEX_ADVICE if array.dtype.kind == "c" else f"convert it to an array of {', '.join(DTYPES)}"
        raise ArgumentError(f"{field} {found}; {advice}", field)
    return array


def as_source(value: Any, operator: str, field: str) -> Any:
    """Return `view_of` an operator's argument, or raise the SDK's own error."""
    try:
        return view_of(value, field)
    except ArgumentError as error:
        raise invalid(f"{operator}: {error}", error.field) from None


def as_target(value: Any, field: str) -> Any:
    if not (isinstance(value, np.ndarray) or is_torch(value) or is_stored(value)):
        raise ArgumentError(f"{field} must be an array, not {type(value).__name__}", field)
    return view_of(value, field)
