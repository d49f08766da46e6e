"""This module plans one pass over a tensor's strips."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from numpy.typing import NDArray

from opserve_core.arrays.specs import TensorSpec, as_volume, reach
from opserve_core.geometry.padding_modes import PaddingMode
from opserve_core.geometry.windows import Axis, is_uneven

from ...jit.elements import Spacings, fixed_spacing
from ...jit.packing import Packed
from ...statistics.base import MOST_SHORT_POSITIONS, Statistic
from ...windows import NO_PARAMETERS, Parameters
from ..schedule import Blueprint
from . import tiling, units
from .cost import cost_of
from .kernel import write_window_kernel
from .variants import PaddingRule, WindowSizes, WindowVariant


def _evened(axis: Axis) -> Axis:
    """Return an even axis that takes about as long to walk."""
    if axis.parts == 1:
        return axis
    return Axis(axis.size, axis.most_taps, max(1, axis.stride // axis.parts), out=axis.out)


def _long_row(width: Axis, channels: int) -> Axis:
    """Return interleaved channels at stride 1 as one row, in which a window's taps lie further apart."""
    size, dilation, before, after, out = (
        cells * channels for cells in (width.size, width.dilation, width.before, width.after, width.out)
    )
    return Axis(size, width.kernel, 1, dilation, before, after, out)


def _as_long_rows(spec: TensorSpec) -> TensorSpec:
    batch, channels, depth, height, width = spec.shape
    return as_volume((batch, 1, depth, height, width * channels), spec.dtype, (*spec.strides[:4], 1))


def _reordered(spec: TensorSpec, order: Sequence[int]) -> TensorSpec:
    axes = (0, 1, *(2 + at for at in order))
    return TensorSpec([spec.shape[at] for at in axes], spec.dtype, [spec.strides[at] for at in axes])


def _spacings(across_channels: bool, width: Axis, tensors: Sequence[TensorSpec]) -> Spacings:
    source, target = tensors[:2]
    lane_axis, skipped = (1, target.shape[1] // source.shape[1]) if across_channels else (4, 1)
    # A lone lane may count as adjoining. Elsewhere a stride of 0 is a broadcast, and must be followed.
    outputs = [
        1 if spec.shape[lane_axis] == 1 else fixed_spacing(spec.strides[lane_axis] * skipped) for spec in tensors[1:]
    ]
    source_stride = source.strides[1] if across_channels else source.strides[4] * width.stride
    return Spacings(fixed_spacing(source_stride), outputs[0], outputs[-1])


class WindowPass:
    """A pass goes over volumes: the source, the target and any indices. A weight's gradient only reads its target."""

    def __init__(
        self,
        axes: Sequence[Axis],
        tensors: Sequence[TensorSpec],
        *,
        specialise: bool,
        may_tile: bool = True,
        statistic: Statistic | None = None,
        parameters: Parameters = NO_PARAMETERS,
        padding_mode: PaddingMode = PaddingMode.NONE,
        for_weight_gradient: bool = False,
        bias_stride: int | None = None,
    ) -> None:
        """Plan the pass.

        With `bias_stride`, in bytes, the weight is dense and of the sums' type, and so may be read in place.
        """
        interleaved = 1
        needs_columns = for_weight_gradient or is_uneven(axes) or (statistic and statistic.reads_lengths)
        if specialise and len(tensors) == 2 and not needs_columns and tiling.interleaves(axes, *tensors):
            interleaved = tensors[0].shape[1]
            axes, tensors = [*axes[:2], _long_row(axes[2], interleaved)], list(map(_as_long_rows, tensors))
        exact_axes = [axis.simplified() for axis in axes]
        axes = [_evened(axis) for axis in exact_axes]
        along_columns = tiling.walking_order(axes)
        across_channels = tiling.runs_across_channels(_reordered(tensors[0], along_columns), axes[along_columns[2]])
        self.order = tiling.walking_order(axes, across_channels, breaks_ties=bool(statistic and statistic.picks_a_cell))
        axes, exact_axes = ([given[at] for at in self.order] for given in (axes, exact_axes))
        source, target, *indices = tensors = [_reordered(spec, self.order) for spec in tensors]
        self._channels, self._multiplier = source.shape[1], target.shape[1] // source.shape[1]
        self._kernel, width = [axis.kernel for axis in axes], axes[2]

        farthest_column = (width.out + tiling.MOST_LANES) * width.stride + width.extent + abs(width.before) + width.size
        variant = WindowVariant(
            statistic=statistic,
            dtype=source.dtype,
            result_dtype=target.dtype,
            index_dtype=indices[0].dtype if indices else None,
            across_channels=across_channels,
            spacings=_spacings(across_channels, width, tensors),
            interleaved=interleaved,
            long_positions=max(farthest_column, math.prod(source.shape[2:])) >= 2 * MOST_SHORT_POSITIONS,
            is_uneven=is_uneven(exact_axes),
            padding_mode=padding_mode,
            for_weight_gradient=for_weight_gradient,
        )
        lanes, sums_at_once = tiling.lane_count(variant, axes, self._channels), tiling.sums_at_once(variant, axes)
        variant = replace(variant, lanes=lanes, sums_at_once=sums_at_once)
        variant = replace(variant, weights_in_place=bias_stride is not None and variant.filter_lanes == 1)
        if not specialise:
            variant = tiling.fallback_for(variant)
        elif may_tile:
            variant = tiling.tile_for(variant, axes, tensors) or variant
        self.variant, self.blueprint = variant, Blueprint(write_window_kernel, variant, is_general=not specialise)

        # Filters lie as (block of channels, copy, tap, lane), which is how `Walk.filter_address` reads them.
        lanes = self.variant.filter_lanes
        blocks = interleaved if interleaved > 1 else math.ceil(self._channels / lanes)
        self.filter_shape = (blocks, self._multiplier, math.prod(self._kernel) + 1, lanes)
        self.filter_bytes = math.prod(self.filter_shape) * self.variant.filter_dtype.itemsize

        low, high = (offset * source.dtype.itemsize for offset in reach(source))
        sizes = WindowSizes(
            batch=source.shape[0],
            channels=self._channels,
            multiplier=self._multiplier,
            axes=tuple(axes),
            bias_stride=bias_stride or 0,
            parameters=parameters,
            source=source.byte_strides,
            target=target.byte_strides,
            indices=tensors[-1].byte_strides,
            readable=(low, high + source.dtype.itemsize),
        )
        sizes = units.with_units_and_prefetching(self.variant, sizes, sum(spec.nbytes for spec in tensors))
        rules = list(PaddingRule) if variant.is_weighted else [PaddingRule.EITHER]
        self._packed = {rule: Packed(replace(sizes, axes=tuple(exact_axes), padding_rule=rule)) for rule in rules}
        self.units: int = math.prod(sizes.grid())
        self.cost = cost_of(variant, sizes, tensors)

    def numbers(self, padding_rule: PaddingRule = PaddingRule.EITHER) -> int:
        """Return the address of its sizes, which is a kernel's first argument."""
        return self._packed[padding_rule].address

    def unpack(self, filters: NDArray[Any]) -> tuple[NDArray[Any], NDArray[Any]]:
        """Return the weight and the bias in packed filters."""
        rows = filters.transpose(0, 3, 1, 2).reshape(-1, filters.shape[2])[: self._channels * self._multiplier]
        walked = rows[:, :-1].reshape(len(rows), 1, *self._kernel)
        return walked.transpose(0, 1, *(2 + self.order.index(at) for at in range(3))), rows[:, -1]
