"""How a window kernel is told to walk over a tensor: what is compiled in, and what it reads at run time.

A strip is one vector of outputs, walked down a band of rows. Its lanes are neighbouring columns or, in
channels-last memory, neighbouring channels. A unit, the piece of work that threads share out, is the strips of a
group of channels, a band of rows and a span of columns.
"""

import enum
import math
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np

from ..geometry import Axis
from ..tensors import sum_dtype
from .machine import machine


class PaddingRule(enum.IntEnum):
    """What a weight over padding does. It matters only if some weight is not finite."""

    EITHER = 0  # all are finite
    MULTIPLIES_ZERO = 1  # as in a convolution, where it gives NaN
    ADDS_NOTHING = 2  # as in the input's gradient, where that tap reaches no output


@dataclass(frozen=True)
class Taps:
    """One axis of a compiled-in window. Only its first `lead` and last `trail` cells can lie over padding."""

    kernel: int
    stride: int
    dilation: int
    lead: int
    trail: int

    @property
    def extent(self) -> int:
        return self.dilation * (self.kernel - 1) + 1

    @property
    def offsets(self) -> range:
        return range(0, self.extent, self.dilation)

    def may_pad(self, offset: int) -> bool:
        return not self.lead <= offset < self.extent - self.trail


@dataclass(frozen=True)
class Variant:
    job: Literal["pool", "conv", "weight_gradient"]
    dtype: np.dtype[Any]
    across_channels: bool
    lanes: int
    source_step: int  # elements between lanes; 0 when only known at run time
    target_step: int
    index_step: int = 0
    index_dtype: str | None = None
    wide: bool = False  # positions need 64 bits
    window: tuple[Taps, Taps, Taps] | None = None  # None in a general kernel
    inner_only: bool = False  # the tile leaves strips that touch the left or right padding to the general code
    skips_padding: bool = False  # right only while the weights are finite, so others get the general code
    ordered: bool = False  # each unit is one run of memory in every tensor
    at_once: int = 1  # independent sums that a general kernel keeps: rows in "conv", taps in "weight_gradient"
    is_general: bool = False

    @property
    def can_stream(self) -> bool:
        return self.ordered and machine().masks_are_free

    @property
    def cursors(self) -> int:
        """How many places in the next unit an `ordered` tile prefetches at each row."""
        return max(2, math.prod(taps.stride for taps in self.window or ()))

    @property
    def filter_dtype(self) -> np.dtype[Any]:
        return np.dtype("float64") if self.job == "weight_gradient" else sum_dtype(self.dtype)


@dataclass(frozen=True)
class Sweep:
    """Integers when planned, run-time values inside a kernel. Strides are in bytes, over `(N, C, D, H, W)`."""

    batch: Any = 0
    channels: Any = 0  # of the source
    multiplier: Any = 0
    axes: tuple[Any, ...] = (Axis(),) * 3
    source: tuple[Any, ...] = (0,) * 5
    target: tuple[Any, ...] = (0,) * 5
    indices: tuple[Any, ...] = (0,) * 5
    readable: tuple[Any, ...] = (0, 0)  # the source's storage, as offsets from its address
    images: Any = 1  # only "weight_gradient" has more in a unit
    group: Any = 0
    band: Any = 0
    span: Any = 0
    streams: Any = 0  # 1 if the outputs are to bypass the cache
    ahead: tuple[Any, ...] = (0,) * 3  # how far to prefetch in source, target and indices
    pace: Any = 0  # how far a prefetch cursor moves at each row

    def grid(self) -> list[Any]:
        """How many units there are along: images, groups, depth, bands, spans, copies."""
        depth, height, width = self.axes
        cuts = (self.batch, self.images), (self.channels, self.group), (height.out, self.band), (width.out, self.span)
        images, groups, bands, spans = ((length + piece - 1) // piece for length, piece in cuts)
        return [images, groups, depth.out, bands, spans, self.multiplier]
