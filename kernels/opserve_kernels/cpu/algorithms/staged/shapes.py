"""This module describes a window's taps as runs along its rows. Each is a slice, a row, a first column and an end."""

from collections.abc import Sequence
from typing import TypeAlias

import numpy as np
from numpy.typing import NDArray

from opserve_core.geometry.footprints import Footprint
from opserve_core.geometry.windows import Axis

Runs: TypeAlias = NDArray[np.int64]


def _runs_of_box(ranges: Sequence[range]) -> Runs:
    slices, rows, columns = ranges
    z, y = np.mgrid[slices.start : slices.stop, rows.start : rows.stop].reshape(2, -1)
    return np.column_stack([z, y, np.full_like(z, columns.start), np.full_like(z, columns.stop)])


def runs_of(axes: Sequence[Axis], footprint: Footprint | None) -> Runs:
    if footprint is None:
        return _runs_of_box([range(axis.kernel) for axis in axes])
    edges = np.argwhere(np.diff(footprint, prepend=False, append=False))
    return np.column_stack([edges[::2], edges[1::2, 2]])


def lengths_of(runs: Runs) -> NDArray[np.int64]:
    return runs[:, 3] - runs[:, 2]


def faces_of(axes: Sequence[Axis], footprint: Footprint | None, place: int) -> list[Runs]:
    """Return the taps whose cells a window loses by one step along an axis, and the taps by which it gains some."""
    axis = axes[place]
    step = axis.kernel if axis.stride % axis.dilation else min(axis.kernel, axis.stride // axis.dilation)
    if footprint is None:
        box = [range(each.kernel) for each in axes]
        return [
            _runs_of_box([*box[:place], ends, *box[place + 1 :]]) for ends in (box[place][:step], box[place][-step:])
        ]
    back, front = (np.moveaxis(footprint.copy(), place, 0) for _ in range(2))
    is_kept = back[step:] & back[:-step]
    back[step:] &= ~is_kept
    front[:-step] &= ~is_kept
    return [runs_of(axes, np.moveaxis(face, 0, place)) for face in (back, front)]
