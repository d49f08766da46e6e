"""One planned pass of a window kernel over a tensor."""

import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

from ..buffers import aligned_bytes
from ..geometry import Axis
from ..tensors import TensorSpec, byte_strides, reach
from . import tiling
from .compiler import KernelCall
from .elements import fixed_step
from .packing import Packed
from .sweep import Sweep, Variant


def _simplified(axis: Axis) -> Axis:
    """Without the fields that make no difference, so that more windows share a kernel."""
    return replace(axis, stride=axis.stride if axis.out > 1 else 1, dilation=axis.dilation if axis.kernel > 1 else 1)


def _reordered(spec: TensorSpec, order: Sequence[int]) -> TensorSpec:
    axes = (0, 1, *(2 + at for at in order))
    return TensorSpec([spec.shape[at] for at in axes], spec.dtype, [spec.strides[at] for at in axes])


class WindowPass:
    """Tensors are `(N, C, D, H, W)`. In "weight_gradient" the target is the output's gradient, and is only read."""

    def __init__(
        self,
        job: Literal["pool", "conv", "weight_gradient"],
        axes: Sequence[Axis],
        source: TensorSpec,
        target: TensorSpec,
        indices: TensorSpec | None = None,
        *,
        specialise: bool,
    ) -> None:
        axes = [_simplified(axis) for axis in axes]
        last = tiling.walking_order(job, axes, False)
        across_channels = tiling.runs_across_channels(_reordered(source, last), axes[last[2]])
        self._order = tiling.walking_order(job, axes, across_channels)
        axes = [axes[at] for at in self._order]
        source, target = _reordered(source, self._order), _reordered(target, self._order)
        indices = indices and _reordered(indices, self._order)
        self._channels, self._multiplier = source.shape[1], target.shape[1] // source.shape[1]
        self._kernel = [axis.kernel for axis in axes]

        def output_step(spec: TensorSpec) -> int:
            lane_axis, skipped = (1, self._multiplier) if across_channels else (4, 1)
            # A lone lane may count as adjoining. Elsewhere a stride of 0 is a broadcast, and must be followed.
            return 1 if spec.shape[lane_axis] == 1 else fixed_step(spec.strides[lane_axis] * skipped)

        lane_stride = source.strides[1] if across_channels else source.strides[4] * axes[2].stride
        variant = Variant(job, source.dtype, across_channels, 0, fixed_step(lane_stride), output_step(target))
        if indices:
            variant = replace(variant, index_dtype=indices.dtype.name, index_step=output_step(indices))
        width = axes[2]
        farthest = (width.out + 256) * width.stride + width.extent + abs(width.before) + width.size
        general = replace(
            variant,
            lanes=tiling.lane_count(variant, axes, self._channels),
            wide=max(farthest, math.prod(source.shape[2:])) >= 2**31,
            at_once=tiling.sums_at_once(job, axes),
        )
        tensors = [source, target, indices] if indices else [source, target]
        self.variant = (
            (tiling.tile_for(general, axes, tensors) or general) if specialise else tiling.fallback_for(general)
        )

        # (block of channels, copy, tap, lane), as `Frame.filter_address` reads them
        lanes = self.variant.lanes if across_channels else 1
        self.filter_shape = (math.ceil(self._channels / lanes), self._multiplier, math.prod(self._kernel) + 1, lanes)
        self.filter_bytes = math.prod(self.filter_shape) * self.variant.filter_dtype.itemsize

        low, high = (offset * source.dtype.itemsize for offset in reach(source))
        sweep = Sweep(
            source.shape[0],
            self._channels,
            self._multiplier,
            tuple(axes),
            source=byte_strides(source),
            target=byte_strides(target),
            indices=byte_strides(indices or target),
            readable=(low, high + source.dtype.itemsize),
        )
        sweep = tiling.tuned(self.variant, sweep, sum(spec.nbytes for spec in tensors))
        self._numbers = Packed(sweep)
        self.units: int = math.prod(sweep.grid())
        self.cost_bytes = tiling.cost_bytes(axes, tensors)

    def bind(
        self, kernel: KernelCall, source: int, filters: int, target: int, indices: int = 0
    ) -> Callable[[int, int], int]:
        """The pass as a function of a range of units, for tensors at these addresses."""
        return functools.partial(kernel, self._numbers.address, source, filters, target, indices)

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
