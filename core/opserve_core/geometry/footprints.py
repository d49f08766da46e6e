"""This module says which cells of a window's box count."""

import math
from collections.abc import Sequence
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from opserve_core.arrays.plain_values import reading, to_numpy
from opserve_core.errors import ArgumentError, shown

from .windows import Axis, taps_per_window

Footprint: TypeAlias = NDArray[np.bool_]

MOST_FOOTPRINT_CELLS = 1 << 22


def taps_in(axes: Sequence[Axis], footprint: Footprint | None) -> int:
    return taps_per_window(axes) if footprint is None else int(np.count_nonzero(footprint))


def _refusal(claim: str) -> ArgumentError:
    return ArgumentError(f"footprint {claim}", "footprint")


def _disc(kernel: tuple[int, ...]) -> Footprint:
    if any(length % 2 == 0 for length in kernel):
        raise _refusal(f'"disc" needs a middle cell, but kernel_size is {list(kernel)}; use 2 * radius + 1')
    radii = [length // 2 for length in kernel]
    unit = math.prod(filter(None, radii))  # Every radius divides it, so the test is exact.
    offsets = np.ogrid[tuple(slice(-radius, radius + 1) for radius in radii)]
    squares = sum((offset * (unit // max(radius, 1))) ** 2 for offset, radius in zip(offsets, radii, strict=True))
    return np.asarray(squares <= unit**2)


def footprint_on_host(value: Any) -> NDArray[Any]:
    """Return any library's array as NumPy's. Windows are planned on the host, so a GPU's array is copied there."""
    with reading("footprint", "must be an array of booleans, whose rows have one length"):
        is_on_gpu = hasattr(value, "__cuda_array_interface__") and hasattr(value, "tolist")
        return to_numpy(value.tolist() if is_on_gpu else value, "footprint")


def _given(value: object, kernel: tuple[int, ...]) -> Footprint:
    cells = footprint_on_host(value)
    if cells.dtype.kind not in "biuf" or not ((cells == 0) | (cells == 1)).all():
        raise _refusal(f'{shown(value)} must be "disc", or hold only booleans, or 0 and 1')
    if cells.shape != kernel:
        raise _refusal(f"has shape {list(cells.shape)}; it must be kernel_size, {list(kernel)}")
    if not cells.any():
        raise _refusal("has no cell that is true")
    return cells.astype(bool)


def _tap_ranges(axis: Axis, counts_padding: bool) -> NDArray[np.int64]:
    """Return each distinct range of taps that some window has on cells that count, as its first and its end."""
    low, high = (-axis.before, axis.size + axis.after) if counts_padding else (0, axis.size)
    # A range changes only at an output where a tap crosses an end.
    crossings = np.add.outer([low, high], axis.before - np.arange(axis.kernel) * axis.dilation)
    outputs = np.append(-(-crossings // axis.stride), 0).clip(0, axis.out - 1)
    starts = np.unique(outputs) * axis.stride - axis.before
    return np.asarray(-(np.subtract.outer(starts, [low, high]) // axis.dilation)).clip(0, axis.kernel)


def _leaves_a_window_empty(footprint: Footprint, axes: Sequence[Axis], counts_padding: bool) -> bool:
    ranges = [_tap_ranges(axis, counts_padding) for axis in axes]
    if footprint[tuple(slice(along[:, 0].max(), along[:, 1].min()) for along in ranges)].any():
        return False
    counts = footprint.astype(np.int32)
    for at, along in enumerate(ranges):
        totals = np.insert(counts.cumsum(at, np.int32), 0, 0, at)
        counts = totals.take(along[:, 1], at) - totals.take(along[:, 0], at)
    return not counts.all()


def checked_footprint(value: object, axes: Sequence[Axis], counts_padding: bool) -> Footprint | None:
    """Check a `footprint`, and return it over depth, height and width. None stands for the whole box."""
    if value is None:
        return None
    kernel = tuple(axis.kernel for axis in axes)
    if math.prod(kernel) > MOST_FOOTPRINT_CELLS:
        raise _refusal(f"would have {math.prod(kernel)} cells, by kernel_size; the most is {MOST_FOOTPRINT_CELLS}")
    footprint = _disc(kernel) if isinstance(value, str) and value.lower() in ("disc", "disk") else _given(value, kernel)
    if _leaves_a_window_empty(footprint, axes, counts_padding):
        raise _refusal("leaves a window with nothing but padding; use less padding, a padding_mode or no ceil_mode")
    return None if footprint.all() else footprint.reshape((1,) * (3 - len(axes)) + kernel)
