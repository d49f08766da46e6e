"""What the sweep is told: a variant is compiled in, and the sizes are read at run time."""

import enum
from dataclasses import dataclass
from typing import Any

from opserve_core.dtypes import FLOAT_DTYPES, Dtype
from opserve_core.windows import Axis


class Statistic(enum.Enum):
    MAXIMUM = enum.auto()
    MINIMUM = enum.auto()
    MEAN = enum.auto()


class Buffer(enum.IntEnum):
    """The rows of states in a thread's scratch memory. Rows of suffixes follow the last."""

    EMPTY = 0
    MERGED = enum.auto()  # the rows of one window
    RUNS = enum.auto()  # each cell merged with some of those after it
    RESULTS = enum.auto()
    PREFIX = enum.auto()


@dataclass(frozen=True, kw_only=True)
class SweepVariant:
    statistic: Statistic
    dtype: Dtype
    index_dtype: Dtype | None
    wide_bytes: int  # of a sum, or of a rank joined to its position
    sum_bits: int  # the most that a sum of integers has
    reads_states: bool  # a volume can take two passes, with states between them
    writes_states: bool
    channels: int  # that are interleaved in a row
    # Elements between neighbouring lanes; 0 when that is known only at run time.
    source_spacing: int
    target_spacing: int
    index_spacing: int
    is_uneven: bool
    counts_cells: bool  # a mean's divisor is not fixed
    constant_divisor: int  # or it is this, if not 0, and the sums are unsigned
    # Down the columns:
    slides: bool  # windows share their rows' work
    rows_at_once: int  # 0 if a window has one row, which is read where it lies
    # Along a row:
    run_taps: int  # the window's width if it is built from shorter runs, or 0 if each output scans its own cells
    windows_differ: bool  # in their number of real cells, if they are scanned
    dilation: int
    stride: int  # 0 if it is too large to compile in
    is_general: bool = False

    @property
    def state_bytes(self) -> int:
        return self.wide_bytes if self.statistic is Statistic.MEAN or self.index_dtype else self.dtype.itemsize

    @property
    def can_subtract(self) -> bool:
        """Whether a cell can be taken out of a state again, exactly."""
        return self.statistic is Statistic.MEAN and self.dtype not in FLOAT_DTYPES


@dataclass(frozen=True)
class SweepSizes:
    """Integers when planned, run-time values inside a kernel. Strides are over two axes of planes, then the axes."""

    planes: tuple[Any, ...] = (0, 0)
    axes: tuple[Any, ...] = (Axis(),) * 3
    counted_axes: tuple[Any, ...] = (Axis(),) * 3  # for a mean's divisor: with those of an earlier pass
    attributes: tuple[Any, ...] = (0,) * 2
    source: tuple[Any, ...] = (0,) * 5  # in bytes
    target: tuple[Any, ...] = (0,) * 5
    indices: tuple[Any, ...] = (0,) * 5
    positions: tuple[Any, ...] = (0, 0)  # how far an index moves at each slice, and at each row
    phases: Any = 1  # output rows this far apart have taps in the same source rows
    unit_rows: Any = 0
    unit_columns: Any = 0
    buffer_bytes: Any = 0

    def grid(self) -> list[Any]:
        """How many units there are along: the planes' two axes, depth, rows, columns."""
        depth, height, width = self.axes
        rows = (height.out + self.unit_rows - 1) // self.unit_rows
        return [*self.planes, depth.out, rows, (width.out + self.unit_columns - 1) // self.unit_columns]
