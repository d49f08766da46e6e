"""This module arranges a pooling's axes for a sweep, and joins neighbours where that makes rows longer."""

from collections.abc import Sequence
from typing import NamedTuple

from opserve_core.arrays.specs import TensorSpec
from opserve_core.geometry.windows import Axis, kept_axis

FEW_CHANNELS = 8
ROW_OF_CHANNELS = 256


class Dimension(NamedTuple):
    axis: Axis
    counted: Axis  # A mean's divisor counts these windows along it.
    strides: tuple[int, ...]  # These are the strides of the source, the target and any indices, in elements.
    positions: int  # An index moves this far at each cell.


def _is_kept(axis: Axis) -> bool:
    return axis == kept_axis(axis.size)


def _is_whole(axis: Axis) -> bool:
    return axis.out == axis.dilation == axis.parts == 1 and axis.kernel == axis.size and not axis.before


def _joined_axis(outer: Axis, inner: Axis) -> Axis | None:
    cells = inner.size
    if _is_kept(outer) and _is_kept(inner):
        return kept_axis(outer.size * cells)
    if _is_whole(inner) and outer.dilation == outer.parts == 1 and max(outer.kernel, outer.stride) <= outer.size:
        size, kernel, stride, before, after = (
            length * cells for length in (outer.size, outer.kernel, outer.stride, outer.before, outer.after)
        )
        return Axis(size, kernel, stride, 1, before, after, outer.out)
    return None


def _joined(outer: Dimension, inner: Dimension, with_indices: bool) -> Dimension | None:
    axis, counted = _joined_axis(outer.axis, inner.axis), _joined_axis(outer.counted, inner.counted)
    if not axis or not counted or (with_indices and outer.positions != inner.axis.size * inner.positions):
        return None
    lengths = (inner.axis.size, inner.axis.out, inner.axis.out)
    pairs = list(zip(outer.strides, inner.strides, lengths, strict=False))
    # A stride of 0 is that of a single cell, which fits anywhere.
    outer_lengths = (outer.axis.size, outer.axis.out, outer.axis.out)
    for (far, near, length), outer_length in zip(pairs, outer_lengths, strict=False):
        if length > 1 and outer_length > 1 and far != near * length:
            return None
    return Dimension(axis, counted, tuple(near if length > 1 else far for far, near, length in pairs), inner.positions)


def _steps_by(dimension: Dimension, stride: int) -> bool:
    lengths = (dimension.axis.size, dimension.axis.out, dimension.axis.out)
    return all(length == 1 or step == stride for step, length in zip(dimension.strides, lengths, strict=False))


def arranged(
    axes: Sequence[Axis], counted: Sequence[Axis], tensors: Sequence[TensorSpec], with_indices: bool
) -> tuple[list[Dimension], int]:
    """Return five dimensions, of which the first two have no window, and how many channels are interleaved along the
    last.

    `with_indices` keeps positions as an index counts them.
    """
    _, height, width = axes
    kept = [kept_axis(length) for length in tensors[0].shape[:2]]
    strides = zip(*(spec.strides for spec in tensors), strict=True)
    positions = (0, 0, height.size * width.size, width.size, 1)
    batch, channels, *spatial = map(Dimension, (*kept, *axes), (*kept, *counted), strides, positions)
    spatial = [along for along in spatial if (along.axis, along.counted) != (Axis(), Axis())] or spatial[2:]
    count = channels.axis.size
    interleaved = _steps_by(channels, 1) and _steps_by(spatial[-1], count)
    planes = [plane for plane in (batch, *([] if interleaved else [channels])) if plane.axis.size > 1]
    if interleaved and count >= ROW_OF_CHANNELS and len(spatial) == 1 and not with_indices:
        spatial, interleaved = [*spatial, channels], False  # The window then slides down, over a cached piece of them.
    unit = Dimension(Axis(), Axis(), (0,) * len(tensors), 0)
    dimensions = [*planes, *spatial]
    while len(dimensions) > 1 and (joined := _joined(dimensions[-2], dimensions[-1], with_indices)):
        # Many channels are scanned a vector at a time, so a window along their row has to stay in the cache.
        if interleaved and not (_steps_by(joined, count) and (count <= FEW_CHANNELS or _is_kept(joined.axis))):
            break
        dimensions[-2:] = [joined]
    dimensions = [unit] * (5 - len(dimensions)) + dimensions
    if _is_kept(dimensions[3].axis) and not _is_kept(dimensions[2].axis):
        dimensions[2:4] = dimensions[3], dimensions[2]  # Only rows can share their work.
    return dimensions, count if interleaved else 1
