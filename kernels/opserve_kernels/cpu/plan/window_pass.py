"""One planned pass of a window kernel over a tensor."""

import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from opserve_core.padding_modes import PaddingMode
from opserve_core.problem import padded_attributes
from opserve_core.tensors import TensorSpec, byte_strides, reach
from opserve_core.windows import Axis, is_uneven

from ...buffers import aligned_bytes
from ..emit.reductions.base import Reduction
from ..emit.variants import PaddingRule, WindowSizes, WindowVariant
from ..jit.compiler import BoundKernel
from ..jit.elements import fixed_spacing
from ..jit.packing import Packed
from . import tiling, units


def _simplified(axis: Axis) -> Axis:
    """Without the fields that make no difference, so that more windows share a kernel."""
    return replace(axis, stride=axis.stride if axis.out > 1 else 1, dilation=axis.dilation if axis.kernel > 1 else 1)


def _evened(axis: Axis) -> Axis:
    """An even axis that takes about as long to walk."""
    if axis.parts == 1:
        return axis
    return Axis(axis.size, axis.most_taps, max(1, axis.stride // axis.parts), out=axis.out)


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
    ) -> None:
        exact_axes = [_simplified(axis) for axis in axes]
        axes = [_evened(axis) for axis in exact_axes]
        along_columns = tiling.walking_order(reduction, axes, across_channels=False)
        across_channels = tiling.runs_across_channels(_reordered(source, along_columns), axes[along_columns[2]])
        self._order = tiling.walking_order(reduction, axes, across_channels)
        axes, exact_axes = ([given[at] for at in self._order] for given in (axes, exact_axes))
        tensors = [_reordered(spec, self._order) for spec in (source, target, indices) if spec]
        source, target = tensors[:2]
        self._channels, self._multiplier = source.shape[1], target.shape[1] // source.shape[1]
        self._kernel = [axis.kernel for axis in axes]

        untiled = _variant_for(reduction, for_weight_gradient, across_channels, axes, tensors)
        untiled = replace(untiled, is_uneven=is_uneven(exact_axes), padding_mode=padding_mode)
        if specialise:
            self.variant = tiling.tile_for(untiled, axes, tensors) or untiled
        else:
            self.variant = tiling.fallback_for(untiled)

        # (block of channels, copy, tap, lane), as `Walk.filter_address` reads them
        lanes = self.variant.lanes if across_channels else 1
        self.filter_shape = (math.ceil(self._channels / lanes), self._multiplier, math.prod(self._kernel) + 1, lanes)
        self.filter_bytes = math.prod(self.filter_shape) * self.variant.filter_dtype.itemsize

        low, high = (offset * source.dtype.itemsize for offset in reach(source))
        sizes = WindowSizes(
            batch=source.shape[0],
            channels=self._channels,
            multiplier=self._multiplier,
            axes=tuple(axes),
            attributes=padded_attributes(attributes),
            source=byte_strides(source),
            target=byte_strides(target),
            indices=byte_strides(tensors[-1]),
            readable=(low, high + source.dtype.itemsize),
        )
        sizes = units.with_units_and_prefetching(self.variant, sizes, sum(spec.nbytes for spec in tensors))
        rules = list(PaddingRule) if reduction.is_weighted else [PaddingRule.EITHER]
        self._packed = {rule: Packed(replace(sizes, axes=tuple(exact_axes), padding_rule=rule)) for rule in rules}
        self.units: int = math.prod(sizes.grid())
        self.cost_bytes = units.cost_bytes(axes, tensors)

    def bind(
        self,
        kernel: BoundKernel,
        *,
        source: int,
        target: int,
        filters: int = 0,
        indices: int = 0,
        padding_rule: PaddingRule = PaddingRule.EITHER,
    ) -> Callable[[int, int], int]:
        """The pass as a function of a range of units, for tensors at these addresses."""
        return functools.partial(kernel, self._packed[padding_rule].address, source, filters, target, indices)

    def pack(self, weight: NDArray[Any], bias: NDArray[Any] | None) -> NDArray[Any]:
        """Filters from a weight over (M, 1, D, H, W)."""
        blocks, copies, entries, lanes = self.filter_shape
        rows = np.zeros((blocks * lanes * copies, entries), self.variant.filter_dtype)
        rows[: len(weight), :-1] = weight[:, 0].transpose(0, *(1 + at for at in self._order)).reshape(len(weight), -1)
        if bias is not None:
            rows[: len(bias), -1] = bias
        if lanes == 1:
            return rows
        filters = aligned_bytes(rows.nbytes).view(rows.dtype).reshape(self.filter_shape)
        filters[...] = rows.reshape(blocks, lanes, copies, entries).transpose(0, 2, 3, 1)
        return filters

    def unpack(self, filters: NDArray[Any]) -> tuple[NDArray[Any], NDArray[Any]]:
        """The weight and the bias that `pack` would turn into `filters`."""
        rows = filters.transpose(0, 3, 1, 2).reshape(-1, filters.shape[2])[: self._channels * self._multiplier]
        walked = rows[:, :-1].reshape(len(rows), 1, *self._kernel)
        return walked.transpose(0, 1, *(2 + self._order.index(at) for at in range(3))), rows[:, -1]
