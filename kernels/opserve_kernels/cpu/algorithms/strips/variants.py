"""This module says what the window kernel is told: a variant is compiled in, and the sizes are read at run time."""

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
    """A padding rule says what a weight over padding does. It matters only if some weight is not finite."""

    EITHER = 0  # All weights are finite.
    MULTIPLIES_ZERO = 1  # In a convolution, such a weight gives NaN.
    ADDS_NOTHING = 2  # In the input's gradient, that tap reaches no output.


@dataclass(frozen=True)
class TileAxis:
    """This is one axis of a window that is compiled in."""

    kernel: int
    stride: int
    dilation: int
    padded_before: int  # This many of its first cells can lie over padding.
    padded_after: int

    @property
    def extent(self) -> int:
        return self.dilation * (self.kernel - 1) + 1

    @property
    def offsets(self) -> range:
        return range(0, self.extent, self.dilation)

    @property
    def carried_rows(self) -> int:
        """Return how many rows a window shares with the next one down.

        Those of a sparse window are not worth their registers.
        """
        return 0 if self.dilation > 1 and self.extent > 7 else max(0, self.extent - self.stride)

    def may_pad(self, offset: int) -> bool:
        return not self.padded_before <= offset < self.extent - self.padded_after


class Tile(NamedTuple):
    window: tuple[TileAxis, TileAxis, TileAxis]
    inner_only: bool  # It leaves strips that touch the left or right padding to the general code.
    skips_padding: bool  # That is right only while the weights are finite, so others get the general code.
    contiguous_units: bool  # Each unit is one run of memory in every tensor.
    fills_lanes: bool  # Its lanes are channels, and none is spare, so no store needs a mask.


@dataclass(frozen=True, kw_only=True)
class WindowVariant:
    statistic: Statistic | None  # A convolution has none.
    dtype: Dtype
    result_dtype: Dtype
    index_dtype: Dtype | None
    across_channels: bool  # Otherwise the lanes are columns.
    lanes: int = 0
    spacings: Spacings
    interleaved: int  # This many channels are walked as one long row.
    long_positions: bool  # Positions need 64 bits.
    is_uneven: bool  # Some axis is uneven.
    padding_mode: PaddingMode
    tile: Tile | None = None
    can_stream: bool = False  # Its outputs can bypass the cache, as `streaming.py` describes.
    # The rest is for convolution.
    for_weight_gradient: bool  # It is then the kernel of a weight's gradient, which walks the same way.
    weights_in_place: bool = False  # The weights and the bias are read where they lie. Otherwise they are packed.
    # Without a tile, this counts the rows of a tall filter's outputs, or the taps of a weight's gradient.
    sums_at_once: int = 1

    @property
    def tiled(self) -> Tile:
        assert self.tile
        return self.tile

    @property
    def breaks_ties(self) -> bool:
        """Return whether the statistic picks a cell, so that taps must come in scan order."""
        return bool(self.statistic and self.statistic.picks_a_cell)

    @property
    def is_weighted(self) -> bool:
        """Return whether it is a convolution, in which taps over padding count too."""
        return self.statistic is None

    @property
    def contiguous_units(self) -> bool:
        return bool(self.tile and self.tile.contiguous_units)

    @property
    def vectors(self) -> int:
        """Return how many registers a strip's lanes take."""
        return machine().registers_for(self.lanes * sum_dtype(self.dtype).itemsize)

    @property
    def filter_lanes(self) -> int:
        """Return how many filters a strip has."""
        return self.lanes if self.across_channels or self.interleaved > 1 else 1

    @property
    def checks_weights(self) -> bool:
        """Return whether the kernel must check that the weights are finite.

        Its fast code jumps over padding, and no packing has looked at them.
        """
        return self.weights_in_place and (bool(self.tile and self.tile.skips_padding) or self.sums_at_once > 1)

    @property
    def cursors(self) -> int:
        """Return how many places in the next unit a tile with `contiguous_units` prefetches at each row."""
        return max(2, math.prod(taps.stride for taps in self.tile.window)) if self.tile else 2

    @property
    def filter_dtype(self) -> Dtype:
        return np.dtype("float64") if self.for_weight_gradient else sum_dtype(self.dtype)


@dataclass(frozen=True)
class WindowSizes:
    """These sizes are integers when planned, and run-time values inside a kernel.

    Strides are in bytes, over `(N, C, D, H, W)`.
    """

    batch: Any = 0
    channels: Any = 0  # These are the input's channels.
    multiplier: Any = 0
    axes: tuple[Any, ...] = (Axis(),) * 3
    source: tuple[Any, ...] = (0,) * 5
    target: tuple[Any, ...] = (0,) * 5
    indices: tuple[Any, ...] = (0,) * 5
    readable: tuple[Any, ...] = (0, 0)  # These are the ends of the source's storage, as offsets from its address.
    parameters: Parameters = NO_PARAMETERS
    bias_stride: Any = 0
    padding_rule: Any = PaddingRule.EITHER
    unit_images: Any = 1  # Only a weight's gradient has more.
    unit_channels: Any = 0
    unit_rows: Any = 0
    unit_columns: Any = 0
    streams: Any = 0  # This is 1 if the outputs are to bypass the cache.
    # It prefetches this far ahead in the source, the target and the indices.
    prefetch_bytes: tuple[Any, ...] = (0,) * 3
    cursor_bytes: Any = 0  # A prefetch cursor moves this far at each row.

    def grid(self) -> list[Any]:
        """Return how many units there are along: images, channels, depth, rows, columns, a channel's filters."""
        depth, height, width = self.axes
        cuts = [
            (self.batch, self.unit_images),
            (self.channels, self.unit_channels),
            (height.out, self.unit_rows),
            (width.out, self.unit_columns),
        ]
        images, channels, rows, columns = ((length + piece - 1) // piece for length, piece in cuts)
        return [images, channels, depth.out, rows, columns, self.multiplier]
