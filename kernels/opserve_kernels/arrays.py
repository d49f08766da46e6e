"""Checks on the caller's own arrays."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from opserve_core.errors import ArgumentError
from opserve_core.targets import steps_by_elements
from opserve_core.tensors import Array

from .cuda.library import as_cupy_array
from .devices import home_of


def check_is_array(value: object, field: str) -> None:
    if not isinstance(value, np.ndarray) and not (hasattr(value, "strides") and home_of(value) != "cpu"):
        raise ArgumentError(f"{field} must be a NumPy or CuPy array, not {type(value).__name__}", field)


def as_array(value: Any, field: str) -> Array:
    """A CuPy array as it is; anything else as a NumPy array that kernels can address."""
    if hasattr(value, "__cuda_array_interface__"):
        return as_cupy_array(value)
    try:
        array = np.asarray(value)
    except (TypeError, ValueError, RuntimeError) as error:
        raise ArgumentError(f"{field} is not an array: {error}", field) from None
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


def check_is_at_home(array: Array, home: str, field: str) -> None:
    check_is_array(array, field)
    if home_of(array) != home:
        raise ArgumentError(f"{field} is on {home_of(array)}, but the input is on {home}", field)
