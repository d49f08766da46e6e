"""One planned pass of a window kernel over a tensor."""

import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

from ..geometry import Axis
from ..problems import taps
from ..tensors import TensorSpec, byte_strides, reach, sum_dtype
from . import tiling
from .code import Kernel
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
    ) -> None:
        axes = [_simplified(axis) for axis in axes]
        last = tiling.walking_order(job, axes, False)
        across_channels = tiling.runs_across_channels(_reordered(source, last), axes[last[2]])
        self._order = tiling.walking_order(job, axes, across_channels)
        axes = [axes[at] for at in self._order]
        source, target = _reordered(source, self._order), _reordered(target, self._order)
        indices = indices and _reordered(indices, self._order)
        self._channels, self._multiplier = source.shape[1], target.shape[1] // source.shape[1]
        self._taps = 0 if job == "pool" else taps(axes)

        def output_step(spec: TensorSpec) -> int:
            return fixed_step((spec.strides[1] * self._multiplier if across_channels else spec.strides[4]) or 1)

        lane_stride = source.strides[1] if across_channels else source.strides[4] * axes[2].stride
        variant = Variant(job, source.dtype, across_channels, 0, fixed_step(lane_stride), output_step(target))
        if indices:
            variant = replace(variant, index_dtype=indices.dtype.name, index_step=output_step(indices))
        width = axes[2]
        farthest = (width.out + 256) * width.stride + width.extent + abs(width.before) + width.size
        self.general = replace(
            variant,
            lanes=tiling.lane_count(variant, axes, self._channels),
            wide=max(farthest, math.prod(source.shape[2:])) >= 2**31,
            at_once=tiling.sums_at_once(job, axes),
        )
        self.tile = tiling.tile_for(self.general, axes, source)
        if self.tile:
            self.general = replace(self.general, at_once=1)  # it must take the tile's bands
        self._filter_dtype = np.dtype("float64") if job == "weight_gradient" else sum_dtype(source.dtype)

        low, high = (offset * source.dtype.itemsize for offset in reach(source))
        sweep = Sweep(
            source.shape[0],
            self._channels,
            self._multiplier,
            tuple(axes),
            source=byte_strides(source),
            target=byte_strides(target),
            indices=byte_strides(indices or target),
            filters=self._filter_strides(),
            readable=(low, high + source.dtype.itemsize),
            **tiling.unit_shape(self.general, axes, source),
        )
        self._numbers = Packed(replace(sweep, ahead=tiling.prefetch_distances(self.general, sweep)))
        self.units: int = sweep.grid()[1] if job == "weight_gradient" else math.prod(sweep.grid())
        self.cost_bytes = tiling.cost_bytes(axes, source, target) + (indices.nbytes if indices else 0)

    def bind(
        self, kernel: Kernel, source: int, filters: int, target: int, indices: int = 0
    ) -> Callable[[int, int], int]:
        """The pass as a function of a range of units, for tensors at these addresses."""
        return functools.partial(kernel, self._numbers.address, source, filters, target, indices)

    def _filter_strides(self) -> tuple[int, ...]:
        size, entries = self._filter_dtype.itemsize, self._taps + 1
        if self.general.across_channels:
            return size, size * self._channels * entries, size * self._channels
        return size * entries * self._multiplier, size * entries, size

    def new_filters(self) -> NDArray[Any]:
        """Zeros over (channel, copy, tap) in the kernel's layout, with room for a last vector to overrun."""
        shape = (self._channels, self._multiplier, self._taps + 1)
        storage = np.zeros(math.prod(shape) + self.general.lanes, self._filter_dtype)
        return np.ndarray(shape, storage.dtype, storage, strides=self._filter_strides())

    def taps_of(self, filters: NDArray[Any], kernel: Sequence[int]) -> NDArray[Any]:
        """The weights within `filters`, as a view over (channel, copy, D, H, W)."""
        walked = filters[..., :-1].reshape(*filters.shape[:2], *(kernel[at] for at in self._order))
        return walked.transpose(0, 1, *(2 + self._order.index(at) for at in range(3)))

    def pack(self, weight: NDArray[Any], bias: NDArray[Any] | None) -> NDArray[Any]:
        """Filters from a weight over (M, 1, D, H, W)."""
        filters = self.new_filters()
        view = self.taps_of(filters, weight.shape[2:])
        view[...] = weight.reshape(view.shape)
        if bias is not None:
            filters[..., -1] = bias.reshape(filters.shape[:2])
        return filters
