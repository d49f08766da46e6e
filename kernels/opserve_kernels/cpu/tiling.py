"""Every tuning choice for the window kernels, with its reason."""

import math
from collections.abc import Sequence
from dataclasses import replace

from ..geometry import Axis
from ..problems import taps
from ..tensors import TensorSpec, is_channels_last, live_strides, sum_dtype
from .machine import machine
from .rolling import carried_rows, vector_count
from .streaming import STAGE_BYTES
from .sweep import Sweep, Taps, Variant

# Vector instructions in an unrolled tile. Past this it is slow to compile and leaves the instruction cache.
MAX_TILE_SIZE = 600
# A tile loads `stride` vectors for each one that it uses; past this a gather is as good.
MAX_TILE_STRIDE = 8
# Up to this many taps a kernel waits for memory, not for arithmetic.
FEW_TAPS = 9
# From this many, jumping over padding saves more multiply-adds than the branches cost.
MIN_TAPS_TO_SKIP = 25
# From this many, the weights outgrow the registers, and two vectors of columns share each load of one.
MIN_TAPS_TO_PAIR = 36
# Output rows that a large filter sums at once: enough to hide the latency of two multiply-add units.
TALL_ROWS = 8
# Source bytes in a unit. It stays in the first-level cache while the next is prefetched into the second.
UNIT_BYTES = 8 << 10
# Outputs in an `ordered` unit: all that a stage holds, so that each prefetch cursor has its own page of source.
ORDERED_UNIT_CELLS = STAGE_BYTES // 8
# Channels in a unit of channels-last memory. More would push a window's rows out of the second-level cache.
MAX_GROUP = 512
# A band loads again the rows that it shares with the band above, so it is about this many windows tall, or more.
MIN_BAND_WINDOWS = 4
# Bytes read and written past which outputs would not stay in the last-level cache anyway, and so bypass it.
STREAMING_BYTES = 24 << 20


def runs_across_channels(source: TensorSpec, width: Axis) -> bool:
    """Whether lanes are channels and not columns."""
    if is_channels_last(source, 3):
        return True
    # Lanes of columns visit every tap that any of them needs, which a window of mostly padding makes endless.
    if width.kernel > 2 * width.size + 64:
        return True
    gathers = (
        source.strides[4] not in (0, 1) or width.stride > MAX_TILE_STRIDE or (width.out == 1 and width.kernel > 16)
    )
    return gathers and source.shape[1] > width.out


def walking_order(job: str, axes: Sequence[Axis], across_channels: bool) -> list[int]:
    """The axes as kernels see them: depth, the one walked along, and the one whose taps are unrolled."""
    order = sorted(range(3), key=lambda at: axes[at] != Axis())
    if across_channels and (job != "pool" or axes[order[1]] == Axis()):
        # Pixels adjoin along the last axis, so walk that, unless it would upset pooling's order of ties.
        return [order[0], order[2], order[1]]
    return order


def lane_count(variant: Variant, axes: Sequence[Axis], channels: int) -> int:
    """One vector; more where a strip would do too little for its overhead, and fewer in a narrower tensor."""
    narrow = variant.dtype.kind in "iu" and not variant.index_dtype
    lanes = machine().vector_bytes // (max(2, variant.dtype.itemsize) if narrow else sum_dtype(variant.dtype).itemsize)
    spare_registers = machine().registers > 16
    if variant.across_channels:
        live_taps = taps(axes[1:] if variant.job == "pool" else axes)
        lanes *= 2 if spare_registers and live_taps <= FEW_TAPS else 1
    elif axes[1].out == 1 and variant.job != "weight_gradient":
        lanes *= 4
    elif (
        spare_registers and variant.job == "conv" and taps(axes[1:]) >= MIN_TAPS_TO_PAIR and axes[1].kernel < TALL_ROWS
    ):
        lanes *= 2
    needed = channels if variant.across_channels else axes[2].out
    return min(lanes, max(4, 1 << (needed - 1).bit_length()))


def pools_in_two(axes: Sequence[Axis]) -> bool:
    """Whether windows with no tile overlap enough to repay a pass along the rows and then one down the columns."""
    depth, height, width = axes
    overlap = taps(axes[:2]) * depth.out * height.out / (depth.size * height.size)
    return overlap >= 4 and width.kernel >= 4 and width.out <= width.size


def sums_at_once(job: str, axes: Sequence[Axis]) -> int:
    depth, height, width = axes
    if job == "weight_gradient":
        return math.ceil(width.kernel / math.ceil(width.kernel / 7))  # even runs of taps, each with a mask register
    tall = depth == Axis() and height.stride == height.dilation == 1 and height.kernel >= TALL_ROWS
    return min(TALL_ROWS, machine().registers // 2 - 2) if job == "conv" and tall else 1


def _compiled_in(axis: Axis) -> Taps:
    lead, trail = (min(max(cells, 0), axis.extent) for cells in (axis.before, max(axis.after, axis.overhang)))
    return Taps(axis.kernel, axis.stride, axis.dilation, lead, trail)


def _least_band(height: Axis) -> int:
    return min(height.out, MIN_BAND_WINDOWS * math.ceil(min(height.extent, 64) / height.stride))


def _can_order(variant: Variant, axes: Sequence[Axis], tensors: Sequence[TensorSpec]) -> bool:
    """Whether a kernel that waits for memory can have units that are each one run of it, in every tensor."""
    depth, height, width = axes
    if variant.across_channels or height.out == 1 or tensors[0].shape[1] != tensors[1].shape[1]:
        return False
    dense = all(spec.strides == live_strides(TensorSpec(spec.shape)) for spec in tensors)
    small = taps(axes[1:]) <= FEW_TAPS and height.stride * width.stride <= 4 and depth.stride <= 2
    rows = _least_band(height) if depth == Axis() else height.out
    return dense and small and rows * width.out <= ORDERED_UNIT_CELLS


def tile_for(general: Variant, axes: Sequence[Axis], tensors: Sequence[TensorSpec]) -> Variant | None:
    """The variant with this window compiled in, if there should be one. The source is the first of the tensors."""
    adjoining = tensors[0].strides[1 if general.across_channels else 4] == 1
    if general.job == "weight_gradient" or general.wide or not adjoining or max(axis.extent for axis in axes) > 256:
        return None
    if not general.across_channels and axes[2].stride > MAX_TILE_STRIDE:
        return None
    depth, height, width = map(_compiled_in, axes)
    rows = max(height.kernel, carried_rows(height) + 1) * depth.kernel
    per_row = width.kernel + height.kernel if general.job == "pool" else width.kernel * (height.kernel + 3) // 2
    shuffles = 0 if general.across_channels else width.kernel * (width.stride - 1) // 2
    if rows * (per_row + shuffles) * vector_count(general) > MAX_TILE_SIZE:
        return None
    # A single long row has few strips at its ends, and is faster with no masks in the others.
    inner_only = not general.across_channels and axes[1].out == 1 and axes[2].out >= 8 * general.lanes
    return replace(
        general,
        window=(depth, height, replace(width, lead=0, trail=0) if inner_only else width),
        inner_only=inner_only,
        skips_padding=general.job == "conv" and height.kernel > 1 and taps(axes) >= MIN_TAPS_TO_SKIP,
        ordered=_can_order(general, axes, tensors),
        at_once=1,
    )


def fallback_for(variant: Variant) -> Variant:
    """The general kernel for these tensors. General kernels are never freed, so there are few."""
    steps = {variant.source_step, variant.target_step, variant.index_step if variant.index_dtype else 1}
    adjoining = steps == {1} and not variant.wide
    step = 1 if adjoining else 0
    return replace(
        variant,
        lanes=machine().vector_bytes // sum_dtype(variant.dtype).itemsize,
        source_step=step,
        target_step=step,
        index_step=step,
        wide=not adjoining,
        at_once=1,
        is_general=True,
    )


def _with_units(variant: Variant, sweep: Sweep) -> Sweep:
    depth, height, width = sweep.axes
    cells = UNIT_BYTES // variant.dtype.itemsize // (height.stride * width.stride)
    if variant.job == "weight_gradient":
        cells *= 16 if variant.across_channels else 2  # each unit ends by adding its sums to the totals
    # Small planes stay in the cache with all their channels, and are then read in one run.
    whole = sweep.channels * height.size * width.size * variant.dtype.itemsize <= 32 * UNIT_BYTES
    group, span = sweep.channels if whole else min(sweep.channels, MAX_GROUP), width.out
    if variant.ordered:
        cells = ORDERED_UNIT_CELLS
    elif not variant.across_channels:
        span = min(span, max(1, cells // _least_band(height) // variant.lanes) * variant.lanes)
    band = max(_least_band(height), cells // (group if variant.across_channels else span))
    band = math.ceil(height.out / math.ceil(height.out / band))
    if variant.job == "weight_gradient":
        group = group if variant.across_channels else 1
        span = min(span, max(1, cells // band // group)) if variant.across_channels else span
        return replace(sweep, group=group, band=band, span=span, images=max(1, cells // (band * span * group)))
    if not variant.across_channels:
        # Scattered stores need a group of channels to fill whole cache lines before moving on.
        group = max(1 if variant.target_step else 16, cells // (height.out * width.out) if depth == Axis() else 1)
    return replace(sweep, group=group, band=variant.at_once if variant.at_once > 1 else band, span=span)


def _to_next_unit(variant: Variant, sweep: Sweep, strides: Sequence[int], steps: Sequence[int]) -> int:
    _, height, width = sweep.axes
    if variant.across_channels:
        return strides[4] * steps[2]
    if sweep.span < width.out:
        return int(sweep.span * strides[4] * steps[2])
    if sweep.band < height.out:
        return int(sweep.band * strides[3] * steps[1])
    return strides[2] * steps[0] or int(sweep.group * strides[1])


def tuned(variant: Variant, sweep: Sweep, moved_bytes: int) -> Sweep:
    """The sweep, with its units and its prefetching.

    Strips walk across rows, which hardware does not foresee, so each fetches its own place in the next unit. An
    `ordered` tile instead runs a few cursors straight through that unit, and the hardware then runs ahead of those.
    """
    sweep = _with_units(variant, sweep)
    streams = variant.can_stream and moved_bytes >= STREAMING_BYTES
    source = _to_next_unit(variant, sweep, sweep.source, [axis.stride for axis in sweep.axes])
    outputs = (0 if streams else _to_next_unit(variant, sweep, s, (1, 1, 1)) for s in (sweep.target, sweep.indices))
    ahead = tuple(distance if abs(distance) < 2**40 else 0 for distance in (source, *outputs))
    rows = sweep.group * sweep.band * math.ceil(sweep.span / variant.lanes)
    return replace(sweep, streams=int(streams), ahead=ahead, pace=math.ceil(ahead[0] / variant.cursors / rows))


def cost_bytes(axes: Sequence[Axis], tensors: Sequence[TensorSpec]) -> int:
    """The bytes that a copy would move in the same time; it decides how many threads are worth waking."""
    return sum(spec.nbytes for spec in tensors) + tensors[1].size * taps(axes) // 4
