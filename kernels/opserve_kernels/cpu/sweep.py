"""How a window kernel is told to walk over a tensor: what is compiled in, and what it reads at run time.

A strip is one vector of outputs, walked down a band of rows. Its lanes are neighbouring columns or, in
channels-last memory, neighbouring channels. A unit, the piece of work that threads share out, is the strips of a
group of channels, a band of rows and a span of columns.
"""

from dataclasses import dataclass
from typing import Any, Literal

import numpy as np

from ..geometry import Axis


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
    at_once: int = 1  # independent sums that a general kernel keeps: rows in "conv", taps in "weight_gradient"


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
    filters: tuple[Any, ...] = (0,) * 3  # over (source channel, copy, tap); the bias follows the last tap
    readable: tuple[Any, ...] = (0, 0)  # the source's storage, as offsets from its address
    images: Any = 0  # summed in registers by "weight_gradient"
    group: Any = 0
    band: Any = 0
    span: Any = 0
    ahead: tuple[Any, ...] = (0,) * 3  # how far to prefetch in source, target and indices

    def grid(self) -> list[Any]:
        """How many units there are along: batch, groups, depth, bands, spans, copies."""
        depth, height, width = self.axes
        groups, bands, spans = (
            (length + piece - 1) // piece
            for length, piece in ((self.channels, self.group), (height.out, self.band), (width.out, self.span))
        )
        return [self.batch, groups, depth.out, bands, spans, self.multiplier]
