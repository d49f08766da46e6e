"""Checks on the caller's own arrays."""

import sys
from collections.abc import Mapping
from typing import Any

import numpy as np

from opserve_core.arrays.plain_values import check_is_plain, reading, to_numpy
from opserve_core.arrays.specs import Array
from opserve_core.arrays.targets import steps_by_elements
from opserve_core.errors import ArgumentError
from opserve_kernels.cuda.library import as_cupy_array

from . import dlpack
from .devices import home_of


def is_foreign(value: object) -> bool:
    """Whether it is an array of another library than NumPy or CuPy, which can be viewed where it lies."""
    if isinstance(value, np.ndarray) or not hasattr(value, "__dlpack__"):
        return False
    return not isinstance(value, getattr(sys.modules.get("cupy"), "ndarray", ()))


def _view_of(value: Any, field: str) -> Array:
    check_is_plain(value, field)
    if is_foreign(value):
        try:
            return dlpack.view_of(value)
        except (BufferError, TypeError, RuntimeError):
            if dlpack.is_on_gpu(value) or not hasattr(value, "__array__"):
                raise
            # What cannot be viewed, such as a sharded array, may still know how to copy itself.
    return as_cupy_array(value) if hasattr(value, "__cuda_array_interface__") else to_numpy(value, field)


def as_view(value: Any, field: str) -> Array:
    """Any library's array as NumPy's or CuPy's, never copied."""
    if type(value) is np.ndarray:
        return value
    check_is_plain(value, field)
    if is_foreign(value):
        with reading(field, "cannot be used where it lies"):
            return dlpack.view_of(value)
    if not isinstance(value, np.ndarray) and not (hasattr(value, "strides") and home_of(value) != "cpu"):
        raise ArgumentError(f"{field} must be a NumPy, CuPy or DLPack array, not {type(value).__name__}", field)
    return value


def as_array(value: Any, field: str) -> Array:
    """A GPU's array as a CuPy array; anything else as a NumPy array that kernels can address."""
    array = value
    if type(value) is not np.ndarray:
        with reading(field, "is not an array"):
            array = _view_of(value, field)
    if not isinstance(array, np.ndarray):
        return array
    if array.dtype.kind in "OSU":
        raise ArgumentError(f"{field} must be an array of numbers, not {type(value).__name__}", field)
    if array.dtype.isnative and steps_by_elements(array):
        return array
    return array.astype(array.dtype.newbyteorder("="))


def home_of_all(tensors: Mapping[str, Array]) -> str:
    (first, home), *others = ((name, home_of(array)) for name, array in tensors.items())
    for name, other in others:
        if other != home:
            raise ArgumentError(f"{name} is on {other}, but {first} is on {home}", name)
    return home
