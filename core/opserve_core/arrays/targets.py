"""A target is the caller's own array for a result, given as `out=` or `indices=`. This module checks targets."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from opserve_core.errors import ArgumentError

from .overlap import overlaps
from .specs import Array, TensorSpec


class Target(NamedTuple):
    field: str  # This is the argument that it was given as.
    array: Any


def targets_of_call(results: Sequence[str], out: Any, indices: Any) -> dict[str, Target]:
    """Return the targets that a single call was given, by the names of their results."""
    if indices is not None and "indices" not in results:
        raise ArgumentError("indices= is for pooling with return_indices=True", "indices")
    names = [name for name in results if name != "indices"]
    arrays = out if isinstance(out, tuple) else (out,) * (len(names) if out is None else 1)
    if len(arrays) != len(names):
        raise ArgumentError(f"out takes one array for each of {', '.join(names)}", "out")
    targets = {name: Target("out", array) for name, array in zip(names, arrays, strict=True) if array is not None}
    return targets if indices is None else targets | {"indices": Target("indices", indices)}


def target_arguments(arrays: Mapping[str, Any]) -> dict[str, Any]:
    """Return `out=` and `indices=` for a single call, from an array for every result or for none."""
    arguments = {"out": tuple(array for name, array in arrays.items() if name != "indices")} if arrays else {}
    return arguments | ({"indices": arrays["indices"]} if "indices" in arrays else {})


def checked_targets(
    targets: Mapping[str, Target],
    specs: Mapping[str, TensorSpec],
    inputs: Mapping[str, Array],
    as_writable: Callable[[Any, str], Array],
) -> dict[str, Array]:
    """Return the arrays to write into, after checking each against its result, the inputs and the other targets.

    `as_writable` is given a caller's object and its field, and returns a view that is never a copy.
    """
    arrays: dict[str, Array] = {}
    for name, (field, given) in targets.items():
        array = as_writable(given, field)
        _check_form(array, specs[name], field)
        for other_name, other in (*inputs.items(), *arrays.items()):
            if overlaps(array, other):
                raise ArgumentError(
                    f"{field} overlaps {other_name} in memory or in a file; give it its own array", field
                )
        arrays[name] = array
    return arrays


def steps_by_elements(array: Array) -> bool:
    """Return whether each of its strides is a whole number of elements."""
    return not any(stride % array.itemsize for stride in array.strides)


def _overlaps_itself(array: Array) -> bool:
    covered = array.itemsize
    for stride, length in sorted(zip(map(abs, array.strides), array.shape, strict=True)):
        if length > 1 and stride < covered:
            return True
        covered += stride * (length - 1)
    return False


def _check_form(array: Array, spec: TensorSpec, field: str) -> None:
    if tuple(array.shape) != spec.shape:
        raise ArgumentError(f"{field} has shape {list(array.shape)}; the result's is {list(spec.shape)}", field)
    if array.dtype != spec.dtype:
        raise ArgumentError(f"{field} has dtype {array.dtype}; the result's is {spec.dtype}", field)
    if isinstance(array, np.ndarray) and not array.flags.writeable:
        raise ArgumentError(f"{field} is read-only", field)
    if hasattr(array, "strides") and array.size and (_overlaps_itself(array) or not steps_by_elements(array)):
        raise ArgumentError(f"{field} has byte strides {list(array.strides)}, which overlap or split elements", field)
