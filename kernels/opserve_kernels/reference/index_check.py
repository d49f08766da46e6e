"""This module finds and names a bad index. Compiled kernels only notice one, and then come here for the message."""

import math
from typing import Any, NoReturn

import numpy as np
from numpy.typing import NDArray

from opserve_core.errors import ArgumentError
from opserve_core.operators.problem import Problem
from opserve_kernels.lowering.axes import BadIndex
from opserve_kernels.runtime.blocks import blocks


def _outside_window(problem: Problem, indices: NDArray[np.int64], box: tuple[slice, ...]) -> NDArray[np.bool_]:
    bad = np.zeros(indices.shape, bool)
    for axis, outputs in zip(reversed(problem.axes), reversed(np.ogrid[box[2:]]), strict=True):
        indices, position = np.divmod(indices, axis.size)
        start, end = axis.bounds(outputs)
        bad |= (position < start) | (position >= end) | ((position - start) % axis.dilation != 0)
    return bad


def check_indices(problem: Problem, indices: NDArray[Any]) -> None:
    """Refuse the first index, plane by plane, that is outside its plane or (pooling's backward) its window."""
    assert problem.family.indices_point_into
    plane = math.prod(problem.volume(problem.family.indices_point_into).shape[2:])
    volume = problem.data_format.view(indices)
    for box in blocks(volume.shape, 1 << 16):
        block = volume[box].astype(np.int64)
        bad = (block < 0) | (block >= plane)
        if problem.family.has_window:
            bad |= _outside_window(problem, block, box)
        if bad.any():
            found = np.argwhere(bad)[0] + [part.start for part in box]
            position = problem.data_format.own_order(found.tolist())
            value = int(indices[position])
            rule = "is not a tap of its window" if 0 <= value < plane else f"is outside its plane; use 0 to {plane - 1}"
            raise BadIndex(problem.name, value, position, rule)


def refuse_indices(problem: Problem, indices: NDArray[Any]) -> NoReturn:
    """Raise the error for a bad index that a kernel has seen."""
    check_indices(problem, indices)
    raise ArgumentError(f"{problem.name}: indices changed while the kernel was reading them", "indices")
