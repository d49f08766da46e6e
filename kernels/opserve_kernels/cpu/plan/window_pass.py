"""One planned pass of a window kernel over a tensor."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from numpy.typing import NDArray

from opserve_core.padding_modes import PaddingMode
from opserve_core.tensors import TensorSpec, as_volume, reach
from opserve_core.windows import Axis, is_uneven

from ..emit.reductions.base import Reduction
from ..emit.variants import PaddingRule, WindowSizes, WindowVariant
from ..jit.elements import fixed_spacing
from ..jit.packing import Packed
from . import tiling, units


def _evened(axis: Axis) -> Axis:
    """An even axis that takes about as long to walk."""
    if axis.parts == 1:
        return axis
    return Axis(axis.size, axis.most_taps, max(1, axis.stride // axis.parts), out=axis.out)


def _long_row(width: Axis, channels: int) -> Axis:
    """At stride 1, interleaved channels are one row, in which a window's taps lie further apart."""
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


def _variant_for(
    reduction: type[Reduction],
    for_weight_gradient: bool,
    across_channels: bool,
    axes: Sequence[Axis],
    tensors: Sequence[TensorSpec],
) -> WindowVariant:
    """The kernel for these tensors' types and strides, with no window compiled in."""
    source, target, *indices = tensors
    width, multiplier = axes[2], target.shape[1] // source.shape[1]

    def output_spacing(spec: TensorSpec) -> int:
        lane_axis, skipped = (1, multiplier) if across_channels else (4, 1)
        # A lone lane may count as adjoining. Elsewhere a stride of 0 is a broadcast, and must be followed.
        return 1 if spec.shape[lane_axis] == 1 else fixed_spacing(spec.strides[lane_axis] * skipped)

    farthest_column = (width.out + tiling.MOST_LANES) * width.stride + width.extent + abs(width.before) + width.size
    variant = WindowVariant(
        reduction=reduction,
        for_weight_gradient=for_weight_gradient,
        dtype=source.dtype,
        across_channels=across_channels,
        source_spacing=fixed_spacing(source.strides[1] if across_channels else source.strides[4] * width.stride),
        target_spacing=output_spacing(target),
        index_spacing=output_spacing(indices[0]) if indices else 0,
        index_dtype=indices[0].dtype.name if indices else None,
        long_positions=max(farthest_column, math.prod(source.shape[2:])) >= 2**31,
    )
    lanes = tiling.lane_count(variant, axes, source.shape[1])
    return replace(variant, lanes=lanes, sums_at_once=tiling.sums_at_once(variant, axes))


class WindowPass:
    """Tensors are `(N, C, D, H, W)`. For a weight's gradient the target is the output's gradient, and is only read."""

    def __init__(
        self,
        reduction: type[Reduction],
        axes: Sequence[Axis],
        source: TensorSpec,
        target: TensorSpec,
        indices: TensorSpec | None = None,
        *,
        specialise: bool,
        attributes: tuple[int, ...] = (),
        padding_mode: PaddingMode = PaddingMode.ZEROS,
        for_weight_gradient: bool = False,
        bias_stride: int | None = None,
    ) -> None:
        """With `bias_stride`, in bytes, the weight is dense and of the sums' type, and so may be read in place."""
        interleaved = 1
        needs_columns = indices or for_weight_gradient or reduction.counts_cells(attributes) or is_uneven(axes)
        if specialise and not needs_columns and tiling.interleaves(axes, source, target):
            interleaved = source.shape[1]
            axes, source, target = [*axes[:2], _long_row(axes[2], interleaved)], *map(_as_long_rows, (source, target))
        exact_axes = [axis.simplified() for axis in axes]
        axes = [_evened(axis) for axis in exact_axes]
        along_columns = tiling.walking_order(reduction, axes, across_channels=False)
        across_channels = tiling.runs_across_channels(_reordered(source, along_columns), axes[along_columns[2]])
        self.order = tiling.walking_order(reduction, axes, across_channels)
        axes, exact_axes = ([given[at] for at in self.order] for given in (axes, exact_axes))
        tensors = [_reordered(spec, self.order) for spec in (source, target, indices) if spec]
        source, target = tensors[:2]
        self._channels, self._multiplier = source.shape[1], target.shape[1] // source.shape[1]
        self._kernel = [axis.kernel for axis in axes]

        untiled = _variant_for(reduction, for_weight_gradient, across_channels, axes, tensors)
        untiled = replace(untiled, is_uneven=is_uneven(exact_axes), padding_mode=padding_mode, interleaved=interleaved)
        in_place = bias_stride is not None and untiled.filter_lanes == 1
        untiled = replace(untiled, weights_in_place=in_place)
        if specialise:
            self.variant = tiling.tile_for(untiled, axes, tensors) or untiled
        else:
            self.variant = tiling.fallback_for(untiled)

        # (block of channels, copy, tap, lane), as `Walk.filter_address` reads them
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
            attributes=tuple(attributes) or (0, 0),
            source=source.byte_strides,
            target=target.byte_strides,
            indices=tensors[-1].byte_strides,
            readable=(low, high + source.dtype.itemsize),
        )
        sizes = units.with_units_and_prefetching(self.variant, sizes, sum(spec.nbytes for spec in tensors))
        rules = list(PaddingRule) if reduction.is_weighted else [PaddingRule.EITHER]
        self._packed = {rule: Packed(replace(sizes, axes=tuple(exact_axes), padding_rule=rule)) for rule in rules}
        self.units: int = math.prod(sizes.grid())
        self.cost_bytes = units.cost_bytes(axes, tensors)

    def numbers(self, padding_rule: PaddingRule = PaddingRule.EITHER) -> int:
        """The address of its sizes, which is a kernel's first argument."""
        return self._packed[padding_rule].address

    def unpack(self, filters: NDArray[Any]) -> tuple[NDArray[Any], NDArray[Any]]:
        """The weight and the bias in packed filters."""
        rows = filters.transpose(0, 3, 1, 2).reshape(-1, filters.shape[2])[: self._channels * self._multiplier]
        walked = rows[:, :-1].reshape(len(rows), 1, *self._kernel)
        return walked.transpose(0, 1, *(2 + self.order.index(at) for at in range(3))), rows[:, -1]
