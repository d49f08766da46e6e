"""Every tuning choice for the window kernels, with its reason."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from ..geometry import Axis
from ..problems import taps
from ..tensors import TensorSpec, is_channels_last, sum_dtype
from .machine import machine
from .rolling import carried_rows
from .sweep import Sweep, Taps, Variant

# Vector instructions in an unrolled tile. Past this it compiles for over a second and leaves the instruction cache.
MAX_TILE_SIZE = 400
# A tile loads `stride` vectors for each one that it uses; past this a gather is as good.
MAX_TILE_STRIDE = 4
# Output rows that a large filter sums at once: enough to hide the latency of two multiply-add units.
TALL_ROWS = 8
# Source bytes in a unit. It stays in the first-level cache while the next is prefetched into the second.
UNIT_BYTES = 16 << 10
# A band loads again the rows that it shares with the band above, so it is at least this many windows tall.
MIN_BAND_WINDOWS = 4


def runs_across_channels(source: TensorSpec, width: Axis) -> bool:
    """Whether lanes are channels and not columns."""
    if is_channels_last(source, 3):
        return True
    # Lanes of columns visit every tap that any of them needs, which a window of mostly padding makes endless.
    if width.kernel > 2 * width.size + 64:
        return True
    gathers = source.strides[4] not in (0, 1) or width.stride > MAX_TILE_STRIDE or width.out == 1 < width.kernel // 16
    return gathers and source.shape[1] > width.out


def walking_order(job: str, axes: Sequence[Axis], across_channels: bool) -> list[int]:
    """The axes as kernels see them: depth, the one walked along, and the one whose taps are unrolled."""
    order = sorted(range(3), key=lambda at: axes[at] != Axis())
    if across_channels and (job != "pool" or axes[order[1]] == Axis()):
        # Pixels adjoin along the last axis, so walk that, unless it would upset pooling's order of ties.
        return [order[0], order[2], order[1]]
    return order


def lane_count(variant: Variant, axes: Sequence[Axis], channels: int) -> int:
    """One vector, less for tensors narrower than that, and more where a strip would otherwise do too little."""
    narrow = variant.dtype.kind in "iu" and not variant.index_dtype
    lanes = machine().vector_bytes // (max(2, variant.dtype.itemsize) if narrow else sum_dtype(variant.dtype).itemsize)
    if not variant.across_channels and axes[1].out == 1 and variant.job != "weight_gradient":
        lanes *= 4
    needed = channels if variant.across_channels else axes[2].out
    return min(lanes, max(4, 1 << (needed - 1).bit_length()))


def _compiled_in(axis: Axis) -> Taps:
    lead, trail = (min(max(cells, 0), axis.extent) for cells in (axis.before, max(axis.after, axis.overhang)))
    return Taps(axis.kernel, axis.stride, axis.dilation, lead, trail)


def tile_for(general: Variant, axes: Sequence[Axis], source: TensorSpec) -> Variant | None:
    """The variant with this window compiled in, if there should be one."""
    adjoining = source.strides[1] == 1 if general.across_channels else source.strides[4] == 1
    if general.job == "weight_gradient" or general.wide or not adjoining or max(axis.extent for axis in axes) > 256:
        return None
    if not general.across_channels and axes[2].stride > MAX_TILE_STRIDE:
        return None
    depth, height, width = map(_compiled_in, axes)
    # A single long row has few strips at its ends, and is faster with no masks in the others.
    inner_only = not general.across_channels and axes[1].out == 1 and axes[2].out >= 8 * general.lanes
    if inner_only:
        width = replace(width, lead=0, trail=0)
    rows = max(height.kernel, carried_rows(height) + 1) * depth.kernel
    per_row = width.kernel + height.kernel if general.job == "pool" else width.kernel * (height.kernel + 3) // 2
    vectors = math.ceil(general.lanes * sum_dtype(general.dtype).itemsize / machine().vector_bytes)
    if rows * per_row * vectors > MAX_TILE_SIZE:
        return None
    depth = replace(depth, stride=1)  # read at run time
    return replace(general, window=(depth, height, width), inner_only=inner_only, at_once=1)


def sums_at_once(job: str, axes: Sequence[Axis]) -> int:
    depth, height, width = axes
    if job == "weight_gradient":
        return math.ceil(width.kernel / math.ceil(width.kernel / 7))  # even runs of taps, each with a mask register
    tall = depth == Axis() and height.stride == height.dilation == 1 and height.kernel >= TALL_ROWS
    return TALL_ROWS if job == "conv" and tall else 1


def unit_shape(variant: Variant, axes: Sequence[Axis], source: TensorSpec) -> dict[str, Any]:
    """The images, channels, rows and columns of outputs in one unit."""
    batch, channels = source.shape[:2]
    depth, height, width = axes
    cells = UNIT_BYTES // source.dtype.itemsize // (height.stride * width.stride)
    least_band = MIN_BAND_WINDOWS * math.ceil(min(height.extent, 64) / height.stride)
    if variant.across_channels:
        group = min(channels, 256)
        band = min(height.out, max(least_band, cells // group // 2))
        span = width.out
    else:
        span = min(width.out, max(1, cells // min(least_band, height.out) // variant.lanes) * variant.lanes)
        band = max(least_band, cells // span)
        group = max(1, cells // (height.out * width.out * depth.out))
        if not variant.target_step:
            group = max(group, 16)  # scattered stores then fill whole cache lines before moving on
    band = math.ceil(height.out / max(1, height.out // band))
    if variant.job == "conv" and variant.at_once > 1:
        band = variant.at_once
    images = 1
    if variant.job == "weight_gradient":
        group = variant.lanes if variant.across_channels else 1
        span = (
            min(span, max(1, cells // band // group // variant.lanes) * variant.lanes)
            if variant.across_channels
            else span
        )
        images = min(batch, max(1, cells // (band * span * group)))
    return {"images": images, "group": group, "band": band, "span": span}


def cost_bytes(axes: Sequence[Axis], source: TensorSpec, target: TensorSpec) -> int:
    """The bytes that a copy would move in the same time; it decides how many threads are worth waking."""
    return source.nbytes + target.nbytes + target.size * taps(axes) // 4


def prefetch_distances(variant: Variant, sweep: Sweep) -> tuple[int, ...]:
    """Strips walk across rows, which hardware does not foresee, so each fetches its own place in the next unit."""
    _, height, width = sweep.axes

    def distance(strides: Sequence[int], steps: Sequence[int]) -> int:
        if variant.across_channels:
            return strides[4] * steps[2]
        if sweep.span < width.out:
            return int(sweep.span * strides[4] * steps[2])
        if sweep.band < height.out:
            return int(sweep.band * strides[3] * steps[1])
        return strides[2] * steps[0] or int(sweep.group * strides[1])

    steps = [axis.stride for axis in sweep.axes]
    distances = distance(sweep.source, steps), distance(sweep.target, [1] * 3), distance(sweep.indices, [1] * 3)
    return tuple(cells if abs(cells) < 2**40 else 0 for cells in distances)
