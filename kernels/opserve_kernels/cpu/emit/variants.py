"""What the window kernel is told: a variant is compiled in, and the sizes are read at run time."""

import enum
import math
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np

from opserve_core.dtypes import Dtype, sum_dtype
from opserve_core.padding_modes import PaddingMode
from opserve_core.windows import Axis

from ..jit.machine import machine

if TYPE_CHECKING:
    from .reductions.base import Reduction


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


@dataclass(frozen=True, kw_only=True)
class WindowVariant:
    reduction: "type[Reduction]"
    for_weight_gradient: bool  # then it is that kernel, which walks the same way
    dtype: Dtype
    across_channels: bool  # else the lanes are columns
    lanes: int = 0
    # Elements between neighbouring lanes; 0 when that is known only at run time.
    source_spacing: int
    target_spacing: int
    index_spacing: int = 0
    index_dtype: str | None = None
    long_positions: bool = False  # they need 64 bits
    interleaved: int = 1  # so many channels are walked as one long row
    weights_in_place: bool = False  # they are read where they lie, and so is the bias; else they are packed
    is_uneven: bool = False  # as some axis is
    padding_mode: PaddingMode = PaddingMode.ZEROS
    window: tuple[TileAxis, TileAxis, TileAxis] | None = None  # only a tile has its window compiled in
    inner_only: bool = False  # the tile leaves strips that touch the left or right padding to the general code
    skips_padding: bool = False  # right only while the weights are finite, so others get the general code
    contiguous_units: bool = False  # each unit is one run of memory in every tensor
    sums_at_once: int = 1  # without a tile: rows of a tall filter's outputs, or taps of a weight's gradient
    is_general: bool = False

    @property
    def tile_window(self) -> tuple[TileAxis, TileAxis, TileAxis]:
        assert self.window is not None
        return self.window

    @property
    def vectors(self) -> int:
        """How many registers a strip's lanes take."""
        return math.ceil(self.lanes * sum_dtype(self.dtype).itemsize / machine().vector_bytes)

    @property
    def filter_lanes(self) -> int:
        """How many filters a strip has."""
        return self.lanes if self.across_channels or self.interleaved > 1 else 1

    @property
    def needs_finite_weights(self) -> bool:
        """For its fast code, which jumps over padding."""
        return self.skips_padding or self.sums_at_once > 1

    @property
    def can_stream(self) -> bool:
        return self.contiguous_units and machine().masks_are_free

    @property
    def cursors(self) -> int:
        """How many places in the next unit a tile with `contiguous_units` prefetches at each row."""
        return max(2, math.prod(taps.stride for taps in self.window or ()))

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
    attributes: tuple[Any, ...] = (0,) * 2  # the problem's, for the reduction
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
