"""This module turns the caller's arrays, of any library, into ones that kernels can use."""

import sys
from collections.abc import Mapping
from typing import Any

import numpy as np

from opserve_core.arrays.plain_values import check_is_plain, reading, to_numpy
from opserve_core.arrays.specs import Array
from opserve_core.arrays.stored import is_stored
from opserve_core.arrays.targets import steps_by_elements
from opserve_core.errors import ArgumentError
from opserve_core.geometry.footprints import footprint_on_host
from opserve_kernels.cuda.library import as_cupy_array

from . import dlpack
from .devices import home_of


def is_foreign(value: object) -> bool:
    """Return whether it is an array of another library than NumPy or CuPy, which can be viewed where it lies."""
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
    """Return any library's array as a NumPy or CuPy array that shares its memory."""
    if type(value) is np.ndarray:
        return value
    check_is_plain(value, field)
    if is_foreign(value):
        with reading(field, "cannot be used where it lies"):
            return dlpack.view_of(value)
    if hasattr(value, "__cuda_array_interface__"):
        return as_cupy_array(value)
    if not isinstance(value, np.ndarray):
        raise ArgumentError(f"{field} must be a NumPy, CuPy or DLPack array, not {type(value).__name__}", field)
    return value


def as_source(value: Any, field: str) -> Any:
    """Return an input as a NumPy or CuPy array. A stored array stays as it is, and so is not read."""
    if type(value) is np.ndarray:
        array = value
    elif is_stored(value):
        check_is_plain(value, field)  # Its chunks are checked as they are read.
        return value
    else:
        with reading(field, "is not an array"):
            array = _view_of(value, field)
    if array.dtype.kind in "OSU":
        raise ArgumentError(f"{field} must be an array of numbers, not {type(value).__name__}", field)
    return array


def as_target(value: Any, field: str) -> Any:
    """Return an array to write into: a view of the caller's, or the caller's own if that is a stored array."""
    return as_source(value, field) if is_stored(value) else as_view(value, field)


def is_addressable(array: Any) -> bool:
    """Return whether kernels can read it where it lies."""
    return not is_stored(array) and array.dtype.isnative and steps_by_elements(array)


def as_array(value: Any, field: str) -> Array:
    """Return an input as an array that kernels can read, which is a copy only if it has to be."""
    array = as_source(value, field)
    if is_stored(array):
        with reading(field, "is not an array"):
            array = to_numpy(array, field)
    return array if is_addressable(array) else array.astype(array.dtype.newbyteorder("="))


def as_footprint(value: Any) -> Any:
    """Return a footprint in a form whose pickle holds its cells. That of a stored array would hold only its path."""
    return value if isinstance(value, str | list | tuple | np.ndarray | None) else footprint_on_host(value)


def home_of_all(tensors: Mapping[str, Array]) -> str:
    """Return the one device on which all of these arrays live."""
    (first, home), *others = ((name, home_of(array)) for name, array in tensors.items())
    for name, other in others:
        if other != home:
            raise ArgumentError(f"{name} is on {other}, but {first} is on {home}", name)
    return home
