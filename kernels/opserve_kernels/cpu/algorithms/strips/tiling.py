"""This module chooses which variant of the window kernel a pass gets."""

import math
from collections.abc import Sequence
from dataclasses import replace

from opserve_core.arrays.dtypes import sum_dtype
from opserve_core.arrays.specs import TensorSpec, is_channels_last, live_strides
from opserve_core.geometry.windows import Axis, taps_per_window

from ...jit.elements import Spacings
from ...jit.machine import machine
from .units import CONTIGUOUS_UNIT_CELLS, least_rows
from .variants import Tile, TileAxis, WindowVariant

# An unrolled tile has at most this many vector instructions. A larger one is slow to compile, and leaves the
# instruction cache.
MAX_TILE_SIZE = 600
# A tile loads `stride` vectors for each one that it uses; past this a gather is as good.
MAX_TILE_STRIDE = 8
# Up to this many taps a kernel waits for memory, not for arithmetic.
FEW_TAPS = 9
# From this many, jumping over padding saves more multiply-adds than the branches cost.
MIN_TAPS_TO_SKIP = 25
# A large filter sums this many output rows at once, which hides the latency of two multiply-add units.
TALL_ROWS = 8
MOST_LANES = 256


def runs_across_channels(source: TensorSpec, width: Axis) -> bool:
    """Return whether lanes are channels and not columns."""
    if is_channels_last(source):
        return True
    # Lanes of columns visit every tap that any of them needs, which a window of mostly padding makes endless.
    if width.kernel > 2 * width.size + 64:
        return True
    gathers = (
        source.strides[4] not in (0, 1) or width.stride > MAX_TILE_STRIDE or (width.out == 1 and width.kernel > 16)
    )
    return gathers and source.shape[1] > width.out


def interleaves(axes: Sequence[Axis], source: TensorSpec, target: TensorSpec) -> bool:
    """Return whether channels are too few to fill the lanes, and lie so that whole rows of them can."""
    channels, width = source.shape[1], axes[2]
    few = channels == target.shape[1] and 2 * channels * sum_dtype(source.dtype).itemsize <= machine().vector_bytes
    adjoining = all((spec.strides[1], spec.strides[4]) == (1, channels) for spec in (source, target))
    return few and adjoining and width.stride == 1 and width.extent <= width.size


def walking_order(axes: Sequence[Axis], across_channels: bool = False, breaks_ties: bool = False) -> list[int]:
    """Return the axes as kernels see them: depth, the one walked along, and the one whose taps are unrolled."""
    order = sorted(range(3), key=lambda at: axes[at] != Axis())
    if across_channels and (not breaks_ties or axes[order[1]] == Axis()):
        # Pixels adjoin along the last axis, so walk that, unless it would upset pooling's order of ties.
        return [order[0], order[2], order[1]]
    return order


def _tile_size(variant: WindowVariant, axes: Sequence[Axis]) -> int:
    depth, height, width = map(_compiled_in, axes)
    rows = max(height.kernel, height.carried_rows + 1) * depth.kernel
    per_row = width.kernel * (height.kernel + 3) // 2 if variant.is_weighted else width.kernel + height.kernel
    shuffles = 0 if variant.across_channels else width.kernel * (width.stride - 1) // 2
    return rows * (per_row + shuffles) * variant.vectors


def lane_count(variant: WindowVariant, axes: Sequence[Axis], channels: int) -> int:
    """Return the lanes of one vector, or more where a strip would do too little for its overhead, or fewer in a narrow
    tensor.
    """
    # A mask takes longer to make for more lanes, so a byte is given two.
    lane_bytes = max(2, variant.statistic.lane_bytes) if variant.statistic else sum_dtype(variant.dtype).itemsize
    lanes = machine().vector_bytes // lane_bytes
    weighted = variant.is_weighted
    if variant.for_weight_gradient:  # Each tap has a sum and a mask in registers.
        pairs = variant.across_channels and machine().registers > 16 and taps_per_window(axes) <= FEW_TAPS
    elif variant.across_channels and machine().registers <= 16:
        spills = variant.index_dtype and variant.dtype.itemsize > 1
        pairs = not spills and channels % (2 * lanes) == 0  # Part of a pair is slow to store.
    elif variant.across_channels:
        pairs = not weighted or taps_per_window(axes) <= FEW_TAPS  # One vector's weights may all stay in registers.
    else:
        pairs = weighted and axes[1].kernel < TALL_ROWS  # A pair shares each weight.
    if axes[1].out == 1 and not (variant.across_channels or variant.for_weight_gradient):
        lanes *= 4
    elif pairs and _tile_size(replace(variant, lanes=2 * lanes), axes) <= MAX_TILE_SIZE:
        lanes *= 2
    needed = channels if variant.across_channels else axes[2].out
    return min(lanes, max(4, 1 << (needed - 1).bit_length()))


def sums_at_once(variant: WindowVariant, axes: Sequence[Axis]) -> int:
    depth, height, width = axes
    if variant.for_weight_gradient:
        # The runs of taps are even, and each tap has a mask register.
        return math.ceil(width.kernel / math.ceil(width.kernel / 7))
    tall = depth == Axis() and height.stride == height.dilation == 1 and height.kernel >= TALL_ROWS
    return min(TALL_ROWS, machine().registers // 2 - 2) if variant.is_weighted and tall else 1


def _compiled_in(axis: Axis) -> TileAxis:
    before, after = (min(max(cells, 0), axis.extent) for cells in (axis.before, max(axis.after, axis.overhang)))
    return TileAxis(axis.kernel, axis.stride, axis.dilation, padded_before=before, padded_after=after)


def _can_have_contiguous_units(variant: WindowVariant, axes: Sequence[Axis], tensors: Sequence[TensorSpec]) -> bool:
    """Return whether a kernel that waits for memory can have units that are each one run of it, in every tensor."""
    depth, height, width = axes
    if variant.across_channels or height.out == 1 or tensors[0].shape[1] != tensors[1].shape[1]:
        return False
    dense = all(spec.strides == live_strides(TensorSpec(spec.shape)) for spec in tensors)
    small = taps_per_window(axes[1:]) <= FEW_TAPS and height.stride * width.stride <= 4 and depth.stride <= 2
    rows = least_rows(height) if depth == Axis() else height.out
    return dense and small and rows * width.out <= CONTIGUOUS_UNIT_CELLS


def streaming_pays() -> bool:
    """Return whether outputs should bypass the cache. A unit's first and last lines need masked stores of bytes."""
    return machine().masks_are_free


def tile_for(untiled: WindowVariant, axes: Sequence[Axis], tensors: Sequence[TensorSpec]) -> WindowVariant | None:
    """Return the variant with this window compiled in, if there should be one. The first tensor is the source."""
    adjoining = tensors[0].strides[1 if untiled.across_channels else 4] == 1
    if (
        untiled.for_weight_gradient
        or untiled.long_positions
        or untiled.is_uneven
        or (untiled.padding_mode and any(max(axis.before, axis.after) > axis.extent for axis in axes))
        or not adjoining
        or max(axis.extent for axis in axes) > 256
        or (not untiled.across_channels and axes[2].stride > MAX_TILE_STRIDE)
        or _tile_size(untiled, axes) > MAX_TILE_SIZE
    ):
        return None
    depth, height, width = map(_compiled_in, axes)
    # A single long row has few strips at its ends, and is faster with no masks in the others.
    inner_only = not untiled.across_channels and axes[1].out == 1 and axes[2].out >= 8 * untiled.lanes
    multiplies_zeros = untiled.is_weighted and not untiled.padding_mode
    tile = Tile(
        window=(depth, height, replace(width, padded_before=0, padded_after=0) if inner_only else width),
        inner_only=inner_only,
        skips_padding=multiplies_zeros and height.kernel > 1 and taps_per_window(axes) >= MIN_TAPS_TO_SKIP,
        contiguous_units=_can_have_contiguous_units(untiled, axes, tensors),
        fills_lanes=untiled.across_channels and tensors[0].shape[1] % untiled.lanes == 0,
    )
    return replace(untiled, tile=tile, sums_at_once=1, can_stream=tile.contiguous_units and streaming_pays())


def fallback_for(variant: WindowVariant) -> WindowVariant:
    """Return the general kernel for these tensors. General kernels are never freed, so there are few."""
    adjoining = set(variant.spacings) == {1} and not variant.long_positions
    return replace(
        variant,
        statistic=variant.statistic and variant.statistic.general,
        lanes=machine().vector_bytes // sum_dtype(variant.dtype).itemsize,
        spacings=Spacings(*[int(adjoining)] * 3),
        long_positions=not adjoining,
        sums_at_once=1,
        weights_in_place=False,
    )
