"""The caller's own arrays for a call's results: `out=` and `indices=`."""

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from opserve_core.errors import ArgumentError

from .overlap import overlaps
from .specs import Array, TensorSpec


def named_targets(outputs: Mapping[str, TensorSpec], out: Any, indices: Any) -> Iterator[tuple[str, str, Any]]:
    """For each array that was given: its result's name, its argument's name, and itself."""
    if indices is not None and "indices" not in outputs:
        raise ArgumentError("indices= is for pooling with return_indices=True", "indices")
    names = [name for name in outputs if name != "indices"]
    outs = out if isinstance(out, tuple) else (out,) * (len(names) if out is None else 1)
    if len(outs) != len(names):
        raise ArgumentError(f"out takes one array for each of {', '.join(names)}", "out")
    for name, array in (*zip(names, outs, strict=True), ("indices", indices)):
        if array is not None:
            yield name, "indices" if name == "indices" else "out", array


def target_arguments(targets: Mapping[str, Any]) -> dict[str, Any]:
    """The reverse of `named_targets`: `out=` and `indices=`, from an array for every result or for none."""
    arguments = {"out": tuple(array for name, array in targets.items() if name != "indices")} if targets else {}
    return arguments | ({"indices": targets["indices"]} if "indices" in targets else {})


def steps_by_elements(array: Array) -> bool:
    return not any(stride % array.itemsize for stride in array.strides)


def _overlaps_itself(array: Array) -> bool:
    covered = array.itemsize
    for stride, length in sorted(zip(map(abs, array.strides), array.shape, strict=True)):
        if length > 1 and stride < covered:
            return True
        covered += stride * (length - 1)
    return False


def check_target(array: Array, spec: TensorSpec, others: Mapping[str, Array], field: str) -> None:
    """`others` are the call's inputs, and its other targets."""
    if tuple(array.shape) != spec.shape:
        raise ArgumentError(f"{field} has shape {list(array.shape)}; the result's is {list(spec.shape)}", field)
    if array.dtype != spec.dtype:
        raise ArgumentError(f"{field} has dtype {array.dtype}; the result's is {spec.dtype}", field)
    if isinstance(array, np.ndarray) and not array.flags.writeable:
        raise ArgumentError(f"{field} is read-only", field)
    if hasattr(array, "strides") and array.size and (_overlaps_itself(array) or not steps_by_elements(array)):
        raise ArgumentError(f"{field} has byte strides {list(array.strides)}, which overlap or split elements", field)
    for name, other in others.items():
        if overlaps(array, other):
            raise ArgumentError(f"{field} overlaps {name} in memory or in a file; give it its own array", field)
