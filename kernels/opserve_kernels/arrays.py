"""Checks on the caller's own arrays."""

from collections.abc import Mapping
from types import SimpleNamespace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from opserve_core.errors import ArgumentError
from opserve_core.tensors import Array, TensorSpec

from .cuda.library import as_cupy_array
from .devices import home_of

_OVERLAP_EFFORT: Any = 100_000  # exact overlap is NP-hard; past this many steps, assume the worst


def _steps_by_elements(array: Array) -> bool:
    return not any(stride % array.itemsize for stride in array.strides)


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
    if array.dtype.isnative and _steps_by_elements(array):
        return array
    return array.astype(array.dtype.newbyteorder("="))


def home_of_all(tensors: Mapping[str, Array]) -> str:
    (first, home), *others = ((name, home_of(array)) for name, array in tensors.items())
    for name, other in others:
        if other != home:
            raise ArgumentError(f"{name} is on {other}, but {first} is on {home}", name)
    return home


def _overlaps_itself(array: Array) -> bool:
    covered = array.itemsize
    for stride, length in sorted(zip(map(abs, array.strides), array.shape, strict=True)):
        if length > 1 and stride < covered:
            return True
        covered += stride * (length - 1)
    return False


def check_output(array: Array, spec: TensorSpec, home: str, field: str) -> None:
    check_is_array(array, field)
    if home_of(array) != home:
        raise ArgumentError(f"{field} is on {home_of(array)}, but the input is on {home}", field)
    if array.shape != spec.shape:
        raise ArgumentError(f"{field} has shape {list(array.shape)}; the result's is {list(spec.shape)}", field)
    if array.dtype != spec.dtype:
        raise ArgumentError(f"{field} has dtype {array.dtype}; the result's is {spec.dtype}", field)
    if home == "cpu" and not array.flags.writeable:
        raise ArgumentError(f"{field} is read-only", field)
    if array.size and (_overlaps_itself(array) or not _steps_by_elements(array)):
        raise ArgumentError(f"{field} has byte strides {list(array.strides)}, which overlap or split elements", field)


def _addresses(array: Array) -> NDArray[Any]:
    """A host array over the same addresses, which for a GPU's memory must never be read."""
    if isinstance(array, np.ndarray):
        return array
    layout = {"shape": array.shape, "strides": array.strides, "typestr": f"|V{array.itemsize}"}
    return np.asarray(SimpleNamespace(__array_interface__={"version": 3, "data": (array.data.ptr, True), **layout}))


def check_separate(array: Array, others: Mapping[str, Array], field: str) -> None:
    for name, other in others.items():
        try:
            shared = array.size and np.shares_memory(_addresses(array), _addresses(other), max_work=_OVERLAP_EFFORT)
        except np.exceptions.TooHardError:
            shared = True
        if shared:
            raise ArgumentError(f"{field} overlaps {name} in memory; give it its own array", field)
