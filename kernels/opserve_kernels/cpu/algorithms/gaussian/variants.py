"""This module says what a Gaussian's kernel is told: a variant is compiled in, and the sizes are read at run time.

Sigma, the padding mode and the number of channels are among the sizes, so none of them causes a compilation.
"""

from typing import Any, NamedTuple

from opserve_core.arrays.dtypes import Dtype
from opserve_core.geometry.padding_modes import PaddingMode

from ...jit.code import Value
from ...jit.machine import machine


class GaussianVariant(NamedTuple):
    source: Dtype
    summed: Dtype
    target: Dtype
    source_adjoins: bool  # A row's elements lie side by side.
    target_adjoins: bool
    vectors: int  # A block has this many vectors of sums, which stay in registers.

    @property
    def lanes(self) -> int:
        return machine().vector_bytes // self.summed.itemsize

    @property
    def block(self) -> int:
        """Return the number of elements in a block."""
        return self.vectors * self.lanes


class Edges(NamedTuple):
    """Edges say which cell a position holds, within one turn of the padding."""

    before: Any = 0  # A position before the first cell holds the cell `before + slope * position`.
    after: Any = 0
    slope: Any = 0

    @classmethod
    def of(cls, mode: PaddingMode, size: int) -> "Edges":
        return {
            PaddingMode.SYMMETRIC: cls(-1, 2 * size - 1, -1),
            PaddingMode.REFLECT: cls(0, 2 * size - 2, -1),
            PaddingMode.REPLICATE: cls(0, size - 1, 0),
            PaddingMode.CIRCULAR: cls(size, -size, 1),
        }.get(mode, cls(-1, -1, 0))  # No cell is numbered -1, so this padding holds zeros.

    def cell_at(self, position: Value, size: Value) -> Value:
        copied = (position < 0).select(self.before, self.after) + self.slope * position
        return position.within(size).select(position, copied)


class Walk(NamedTuple):
    """A walk describes one dimension of a pass. Its strides count bytes."""

    length: Any = 0
    source_stride: Any = 0
    target_stride: Any = 0
    radius: Any = 0
    edges: Edges = Edges()


class GaussianSizes(NamedTuple):
    """These sizes are integers when planned, and run-time values inside the kernel."""

    planes: tuple[Walk, ...] = (Walk(),) * 3
    rows: Walk = Walk()
    cells: Walk = Walk()  # Its strides are those between a row's elements.
    channels: Any = 0  # A cell has this many elements.
    strip: Any = 0  # A unit is this many cells wide, which make a whole number of blocks.
    band: Any = 0  # A unit is this many rows high.
    group: Any = 0  # This many rows are finished together, a block at a time, while that block is in the cache.
    pitch: Any = 0  # This many bytes lie between the rows of the ring.

    @property
    def ring_rows(self) -> Any:
        return 2 * self.rows.radius + self.group

    def grid(self) -> list[Any]:
        strips = (self.cells.length + self.strip - 1) // self.strip
        return [*(plane.length for plane in self.planes), strips, (self.rows.length + self.band - 1) // self.band]
