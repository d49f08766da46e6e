"""This module says what a stencil is told: a variant is compiled in, and the sizes are read at run time."""

from typing import Any, NamedTuple

from opserve_core.arrays.dtypes import sum_dtype
from opserve_core.geometry.padding_modes import PaddingMode
from opserve_core.geometry.windows import Axis

from ...statistics.base import Statistic
from ...statistics.ranked import Ranked


class StencilVariant(NamedTuple):
    statistic: Statistic | Ranked
    window: tuple[tuple[int, ...], ...]  # Each of its rows lists the columns of its taps.
    columns: int  # The window is this many cells wide.
    channels: int  # This many channels are interleaved in a row.
    padding_mode: PaddingMode
    lanes: int
    rows: int  # A step takes this many new source rows, and gives as many rows of results.
    edge: int  # This many results at each end of a row are made from a padded copy. They fill whole vectors.
    counts_cells: bool  # Some windows are sorted with padding that holds no cells.

    def parts_of(self, columns: tuple[int, ...]) -> list[tuple[int, ...]]:
        """Cut a row of the window into single columns and the longest other row within it, which is merged anyway."""
        places = [(at, end) for end in range(len(columns) + 1) for at in range(end) if end - at < len(columns)]
        known = [(at, end) for at, end in places if columns[at:end] in self.window]
        at, end = max(known, key=lambda place: place[1] - place[0], default=(0, 1))
        return [*zip(columns[:at]), columns[at:end], *zip(columns[end:])]

    @property
    def reach(self) -> int:
        """Return how many more elements a row of windows spans than it has results."""
        return (self.columns - 1) * self.channels

    @property
    def handed_on_bytes(self) -> int:
        """Return what a step hands on to the one below it, for each element."""
        older, dtype = len(self.window) - 1, self.statistic.dtype
        if isinstance(self.statistic, Statistic):
            return older * self.statistic.state_bytes
        has_like_rows = len(set(self.window)) == 1 and older <= self.rows  # Then it hands on sorted rows.
        cell_bytes: int = (sum_dtype(dtype) if self.statistic.is_real else dtype).itemsize
        return has_like_rows * older * len(self.window[0]) * cell_bytes

    @property
    def edge_pitch(self) -> int:
        """Return the elements in a row of an edge's copy, which are whole vectors."""
        return self.edge + -(-self.reach // self.lanes) * self.lanes


class StencilSizes(NamedTuple):
    """These sizes are integers when planned, and run-time values inside a kernel."""

    planes: tuple[Any, ...] = (0, 0)
    height: Any = Axis()
    width: Any = Axis()
    source: tuple[Any, ...] = (0,) * 3  # Strides count bytes, over the two axes of planes and then the rows.
    target: tuple[Any, ...] = (0,) * 3
    band: Any = 0  # A unit has this many whole rows of results.
    span: Any = 0  # It goes down this many elements of them at a time, which are whole vectors.
    # Scratch memory starts with what steps hand on. These are the offsets in bytes of what follows that.
    padding_row: Any = 0
    edge_copy: Any = 0

    def grid(self) -> list[Any]:
        return [*self.planes, (self.height.out + self.band - 1) // self.band]
