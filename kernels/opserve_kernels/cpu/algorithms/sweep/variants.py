"""This module says what the sweep is told: a variant is compiled in, and the sizes are read at run time."""

import enum
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from opserve_core.arrays.dtypes import Dtype
from opserve_core.geometry.windows import Axis

from ...jit.elements import Spacings
from ...statistics.base import Statistic
from ...windows import NO_PARAMETERS, Parameters


class Buffer(enum.IntEnum):
    """These are the rows of states in a thread's scratch memory."""

    RUNS = 0  # It holds each cell merged with some of those after it.
    RESULTS = enum.auto()
    # It holds the rows of one window. Those of the next windows follow, or a sliding window's suffixes.
    MERGED = enum.auto()


class Method(enum.Enum):
    """A method says how a window's rows become one. `columns.py` has each."""

    IN_PLACE = enum.auto()  # The rows are few, and are merged as they are read along.
    AFRESH = enum.auto()
    TOGETHER = enum.auto()
    SLIDING = enum.auto()


class Down(NamedTuple):
    method: Method
    rows: int = 1  # This many are read at once for a window. In place or together, that is all of a slice's.
    slices: int = 1
    windows: int = 1  # This many are merged together.


class Along(NamedTuple):
    """Each output scans its own cells, unless there are `run_taps` or `block_taps`. `rows.py` has each way."""

    run_taps: int = 0  # This is the window's width, if it is built from shorter runs.
    dilation: int = 1
    stride: int = 0  # This is 0 if it is too large to compile in.
    windows_differ: bool = False  # Scanned windows differ in their number of real cells.
    block_taps: int = 0  # This is the window's width, if windows lie end to end and are merged a vector at a time.


@dataclass(frozen=True, kw_only=True)
class SweepVariant:
    statistic: Statistic
    index_dtype: Dtype | None
    reads_states: bool  # A volume can take two passes, with states between them.
    writes_states: bool
    channels: int  # This many channels are interleaved in a row.
    spacings: Spacings
    is_uneven: bool
    down: Down
    along: Along

    @property
    def widest_state_bytes(self) -> int:
        """Return the bytes of a state of the careful statistic, or of one into which a sliding window's many rows are
        merged.
        """
        return replace(self.statistic.careful, long_chains=True).state_bytes


@dataclass(frozen=True)
class SweepSizes:
    """These sizes are integers when planned, and run-time values inside a kernel.

    Strides are over two axes of planes, and then the axes.
    """

    planes: tuple[Any, ...] = (0, 0)
    axes: tuple[Any, ...] = (Axis(),) * 3
    # A mean's divisor counts along these, which include those of an earlier pass.
    counted_axes: tuple[Any, ...] = (Axis(),) * 3
    parameters: Parameters = NO_PARAMETERS
    source: tuple[Any, ...] = (0,) * 5  # Strides count elements.
    target: tuple[Any, ...] = (0,) * 5
    indices: tuple[Any, ...] = (0,) * 5
    states_between: Any = 0  # This many states lie between two passes.
    positions: tuple[Any, ...] = (0, 0)  # An index moves this far at each slice, and at each row.
    phases: Any = 1  # Output rows this far apart have taps in the same source rows.
    unit_rows: Any = 0
    unit_columns: Any = 0
    buffer_length: Any = 0  # This counts states.
    buffers: Any = 0

    def grid(self) -> list[Any]:
        """Return how many units there are along: the planes' two axes, depth, rows, columns."""
        depth, height, width = self.axes
        rows = (height.out + self.unit_rows - 1) // self.unit_rows
        return [*self.planes, depth.out, rows, (width.out + self.unit_columns - 1) // self.unit_columns]
