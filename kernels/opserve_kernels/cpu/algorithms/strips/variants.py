"""What the window kernel is told: a variant is compiled in, and the sizes are read at run time."""

import enum
import math
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from opserve_core.arrays.dtypes import Dtype, sum_dtype
from opserve_core.geometry.padding_modes import PaddingMode
from opserve_core.geometry.windows import Axis

from ...jit.elements import Spacings
from ...jit.machine import machine
from ...statistics.base import Statistic
from ...windows import NO_PARAMETERS, Parameters


class PaddingRule(enum.IntEnum):
    """What a weight over padding does. It matters only if some weight is not finite."""

    EITHER = 0  # all are finite
    MULTIPLIES_ZERO = 1  # as in a convolution, where it gives NaN
    ADDS_NOTHING = 2  # as in the input's gradient, where that tap reaches no output


@dataclass(frozen=True)
class TileAxis:
    """One axis of a compiled-in window."""

    kernel: int
    stride: int
    dilation: int
    padded_before: int  # how many of its first cells can lie over padding
    padded_after: int

    @property
    def extent(self) -> int:
        return self.dilation * (self.kernel - 1) + 1

    @property
    def offsets(self) -> range:
        return range(0, self.extent, self.dilation)

    @property
    def carried_rows(self) -> int:
        """Down the height: those that a window shares with the next. Sparse ones do not repay their registers."""
        return 0 if self.dilation > 1 and self.extent > 7 else max(0, self.extent - self.stride)

    def may_pad(self, offset: int) -> bool:
        return not self.padded_before <= offset < self.extent - self.padded_after


class Tile(NamedTuple):
    window: tuple[TileAxis, TileAxis, TileAxis]
    inner_only: bool  # it leaves strips that touch the left or right padding to the general code
    skips_padding: bool  # right only while the weights are finite, so others get the general code
    contiguous_units: bool  # each unit is one run of memory in every tensor
    fills_lanes: bool  # its lanes are channels, and none is spare, so no store needs a mask


@dataclass(frozen=True, kw_only=True)
class WindowVariant:
    statistic: Statistic | None  # a convolution has none
    dtype: Dtype
    result_dtype: Dtype
    index_dtype: Dtype | None
    across_channels: bool  # else the lanes are columns
    lanes: int = 0
    spacings: Spacings
    interleaved: int  # so many channels are walked as one long row
    long_positions: bool  # they need 64 bits
    is_uneven: bool  # as some axis is
    padding_mode: PaddingMode
    tile: Tile | None = None
    can_stream: bool = False  # Its outputs can bypass the cache, as `streaming.py` describes.
    # For convolution:
    for_weight_gradient: bool  # then it is that kernel, which walks the same way
    weights_in_place: bool = False  # they are read where they lie, and so is the bias; else they are packed
    sums_at_once: int = 1  # without a tile: rows of a tall filter's outputs, or taps of a weight's gradient

    @property
    def tiled(self) -> Tile:
        assert self.tile
        return self.tile

    @property
    def breaks_ties(self) -> bool:
        """Then taps must come in scan order."""
        return bool(self.statistic and self.statistic.picks_a_cell)

    @property
    def is_weighted(self) -> bool:
        """Then taps over padding count too."""
        return self.statistic is None

    @property
    def contiguous_units(self) -> bool:
        return bool(self.tile and self.tile.contiguous_units)

    @property
    def vectors(self) -> int:
        """How many registers a strip's lanes take."""
        return machine().registers_for(self.lanes * sum_dtype(self.dtype).itemsize)

    @property
    def filter_lanes(self) -> int:
        """How many filters a strip has."""
        return self.lanes if self.across_channels or self.interleaved > 1 else 1

    @property
    def checks_weights(self) -> bool:
        """Its fast code jumps over padding, so needs finite weights, and no packing has looked at them."""
        return self.weights_in_place and (bool(self.tile and self.tile.skips_padding) or self.sums_at_once > 1)

    @property
    def cursors(self) -> int:
        """How many places in the next unit a tile with `contiguous_units` prefetches at each row."""
        return max(2, math.prod(taps.stride for taps in self.tile.window)) if self.tile else 2

    @property
    def filter_dtype(self) -> Dtype:
        return np.dtype("float64") if self.for_weight_gradient else sum_dtype(self.dtype)


@dataclass(frozen=True)
class WindowSizes:
    """Integers when planned, run-time values inside a kernel. Strides are in bytes, over `(N, C, D, H, W)`."""

    batch: Any = 0
    channels: Any = 0  # of the source
    multiplier: Any = 0
    axes: tuple[Any, ...] = (Axis(),) * 3
    source: tuple[Any, ...] = (0,) * 5
    target: tuple[Any, ...] = (0,) * 5
    indices: tuple[Any, ...] = (0,) * 5
    readable: tuple[Any, ...] = (0, 0)  # the source's storage, as offsets from its address
    parameters: Parameters = NO_PARAMETERS
    bias_stride: Any = 0
    padding_rule: Any = PaddingRule.EITHER
    unit_images: Any = 1  # only a weight's gradient has more
    unit_channels: Any = 0
    unit_rows: Any = 0
    unit_columns: Any = 0
    streams: Any = 0  # 1 if the outputs are to bypass the cache
    prefetch_bytes: tuple[Any, ...] = (0,) * 3  # how far ahead, in source, target and indices
    cursor_bytes: Any = 0  # how far a prefetch cursor moves at each row

    def grid(self) -> list[Any]:
        """How many units there are along: images, channels, depth, rows, columns, a channel's filters."""
        depth, height, width = self.axes
        cuts = [
            (self.batch, self.unit_images),
            (self.channels, self.unit_channels),
            (height.out, self.unit_rows),
            (width.out, self.unit_columns),
        ]
        images, channels, rows, columns = ((length + piece - 1) // piece for length, piece in cuts)
        return [images, channels, depth.out, rows, columns, self.multiplier]
