"""What the sweep is told: a variant is compiled in, and the sizes are read at run time."""

import enum
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from opserve_core.arrays.dtypes import Dtype
from opserve_core.geometry.windows import Axis

from ...jit.elements import Spacings
from ...statistics.base import Statistic
from ...windows import NO_PARAMETERS, Parameters


class Buffer(enum.IntEnum):
    """The rows of states in a thread's scratch memory."""

    RUNS = 0  # each cell merged with some of those after it
    RESULTS = enum.auto()
    MERGED = enum.auto()  # the rows of one window. Those of the next windows follow, or a sliding window's suffixes


class Method(enum.Enum):
    """How a window's rows become one. `columns.py` has each."""

    IN_PLACE = enum.auto()  # they are few, and are merged as they are read along
    AFRESH = enum.auto()
    TOGETHER = enum.auto()
    SLIDING = enum.auto()


class Down(NamedTuple):
    method: Method
    rows: int = 1  # that are read at once for a window; in place or together, that is all of a slice's
    slices: int = 1
    windows: int = 1  # that are merged together


class Along(NamedTuple):
    """Each output scans its own cells, unless there are `run_taps` or `block_taps`. `rows.py` has each way."""

    run_taps: int = 0  # the window's width, if it is built from shorter runs
    dilation: int = 1
    stride: int = 0  # 0 if it is too large to compile in
    windows_differ: bool = False  # in their number of real cells, if they are scanned
    block_taps: int = 0  # the window's width, if windows lie end to end and are merged a vector at a time


@dataclass(frozen=True, kw_only=True)
class SweepVariant:
    statistic: Statistic
    index_dtype: Dtype | None
    reads_states: bool  # a volume can take two passes, with states between them
    writes_states: bool
    channels: int  # that are interleaved in a row
    spacings: Spacings
    is_uneven: bool
    down: Down
    along: Along

    @property
    def widest_state_bytes(self) -> int:
        """Of the careful statistic too, and of one that a sliding window's many rows are merged into."""
        return replace(self.statistic.careful, long_chains=True).state_bytes


@dataclass(frozen=True)
class SweepSizes:
    """Integers when planned, run-time values inside a kernel. Strides are over two axes of planes, then the axes."""

    planes: tuple[Any, ...] = (0, 0)
    axes: tuple[Any, ...] = (Axis(),) * 3
    counted_axes: tuple[Any, ...] = (Axis(),) * 3  # for a mean's divisor: with those of an earlier pass
    parameters: Parameters = NO_PARAMETERS
    source: tuple[Any, ...] = (0,) * 5  # in elements
    target: tuple[Any, ...] = (0,) * 5
    indices: tuple[Any, ...] = (0,) * 5
    states_between: Any = 0  # how many lie between two passes
    positions: tuple[Any, ...] = (0, 0)  # how far an index moves at each slice, and at each row
    phases: Any = 1  # output rows this far apart have taps in the same source rows
    unit_rows: Any = 0
    unit_columns: Any = 0
    buffer_length: Any = 0  # in states
    buffers: Any = 0

    def grid(self) -> list[Any]:
        """How many units there are along: the planes' two axes, depth, rows, columns."""
        depth, height, width = self.axes
        rows = (height.out + self.unit_rows - 1) // self.unit_rows
        return [*self.planes, depth.out, rows, (width.out + self.unit_columns - 1) // self.unit_columns]
