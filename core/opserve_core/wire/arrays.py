"""This module converts between a tensor's map and an array."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from opserve_core.arrays.dtypes import DTYPES

from .base64_text import Base64Text, from_string
from .formats import WireError, kind_of
from .lists import from_list

# `dtype.name` is computed anew, in Python, at each use.
NAMES = {dtype: name for name, dtype in DTYPES.items()}
_FILE_KINDS = {b"\x93NUMPY": ".npy", b"\x89PNG": "PNG", b"\xff\xd8\xff": "JPEG", b"PK\x03\x04": ".npz or .pt"}


def _advice_on_files(data: Any) -> str:
    if isinstance(data, np.ndarray):  # The data came as a list.
        return ""
    kinds = (kind for start, kind in _FILE_KINDS.items() if bytes(data[:8]).startswith(start))
    return "".join(f"; it is a {kind} file, so send only the elements' bytes" for kind in kinds)


def to_array(tensor: Mapping[str, Any]) -> NDArray[Any]:
    """Return the array for a tensor from `decode`, whose dtype, shape and strides are known to be well formed.

    Binary data is viewed, not copied. The array is writable if the body was and the data was msgpack or long base64,
    and aligned if the body was and `encode` wrote it.
    """
    dtype, shape, strides, data = DTYPES[tensor["dtype"]], tensor["shape"], tensor.get("strides"), tensor["data"]
    if isinstance(data, list):
        data = from_list(data, dtype, None if strides else shape)
        have, unit, scale = len(data), "values", 1
    else:
        if isinstance(data, str):
            data = from_string(data)
        elif isinstance(data, Base64Text):
            data = data.decode()
        elif not isinstance(data, memoryview | bytes):
            hint = "; JSON.stringify makes a map of a typed array or a Buffer" if isinstance(data, dict) else ""
            found = "missing" if data is None else kind_of(data)
            raise WireError(f"data is {found}; it must be base64 in JSON, a bin in msgpack, or a list of numbers{hint}")
        have, unit, scale = len(data), "bytes", dtype.itemsize
    size = math.prod(shape)
    if not strides:
        if have != size * scale:
            need = f"{dtype} of shape {list(shape)} needs {size * scale}"
            raise WireError(f"data has {have} {unit}, but {need}{_advice_on_files(data)}")
        return np.ndarray(shape, dtype, data)
    steps = [stride if size and length > 1 else 0 for length, stride in zip(shape, strides, strict=True)]
    needed = scale * (1 + sum((length - 1) * step for length, step in zip(shape, steps, strict=True))) if size else 0
    if have < needed:
        view = f"{dtype} of shape {list(shape)} with strides {list(strides)}"
        raise WireError(f"data has {have} {unit}, but {view} needs {needed}")
    return np.ndarray(shape, dtype, data, strides=[step * dtype.itemsize for step in steps])


def storage(array: NDArray[Any]) -> tuple[NDArray[Any], bool]:
    """Return the elements as a flat little-endian array, and whether they are in row-major order.

    If they are not, they are in the order of the array's own strides. Only an array with gaps, repeats or the other
    byte order is copied.
    """
    if array.dtype not in NAMES:
        native = array.dtype.newbyteorder("<")
        if native not in NAMES:
            raise WireError(f"dtype {array.dtype} cannot be sent; use {', '.join(DTYPES)}")
        array = array.astype(native, order="C")
    if not array.flags.c_contiguous:
        in_memory_order = array.transpose(sorted(range(array.ndim), key=lambda axis: -array.strides[axis]))
        if in_memory_order.flags.c_contiguous:
            return in_memory_order.ravel(), False
    return array.ravel(), True
