"""This module says what a strip asks of the statistic, or the weights, that turn its taps into results."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import NamedTuple

from ...jit.code import BIT, Value
from ...statistics.base import State
from .source_rows import SourceRow
from .strip import Strip


class Tap(NamedTuple):
    """A tap is one cell of each lane's window."""

    value: Value  # Where the tap is not real, this is the padding's value.
    is_real: Value
    position: Value  # This is flat, within its plane.
    number: Value  # This counts in the window's scan order, and finds its weight.


class Reduction(ABC):
    """Each strip has its own reduction. The general code gives it a tap at a time, and a tile a row at a time."""

    def __init__(self, strip: Strip) -> None:
        self.strip, self.walk = strip, strip.walk
        self.code, self.element, self.variant = strip.walk.code, strip.walk.element, strip.walk.variant

    @abstractmethod
    def start(self) -> State: ...

    @abstractmethod
    def add_tap(self, state: State, tap: Tap) -> State: ...

    @abstractmethod
    def finish(self, state: State, row: Value) -> None:
        """Write one row of the strip's results."""

    def tile_applies(self) -> Value:
        return self.code.constant(BIT, 1)

    def start_tile(self) -> None:  # noqa: B027 (most have nothing to do)
        """Get ready for a tile. It is called once, before the strip's first row."""

    @abstractmethod
    def add_row(self, states: dict[int, State | None], row: SourceRow, tap_z: int) -> list[State]:
        """Add a source row to the outputs that hold it. The keys say which row of each one's window it is."""

    def finish_tile(self, slices: Sequence[State], row: Value) -> None:
        """Write one row of a tile's results.

        There is one state or, if it breaks ties, one for each slice of the window's depth.
        """
        self.finish(slices[0], row)

    def tile_failed(self) -> Value:
        """Return whether the general code must do the strip again."""
        return self.code.constant(BIT, 0)
