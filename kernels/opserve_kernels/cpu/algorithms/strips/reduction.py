"""What a strip asks of whatever turns its taps into results: a statistic, or a convolution's weights."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import NamedTuple

from ...jit.code import BIT, Value
from ...statistics.base import State
from .source_rows import SourceRow
from .strip import Strip


class Tap(NamedTuple):
    """One cell of each lane's window."""

    value: Value  # the padding's, where it is not real
    is_real: Value
    position: Value  # flat, in its plane
    number: Value  # in the window's scan order, for its weight


class Reduction(ABC):
    """One is made for each strip. The general code gives it a tap at a time, and a tile a row at a time."""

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
        """Called once, before the strip's first row."""

    @abstractmethod
    def add_row(self, states: dict[int, State | None], row: SourceRow, tap_z: int) -> list[State]:
        """Add a source row to the outputs that hold it. The keys say which row of each one's window it is."""

    def finish_tile(self, slices: Sequence[State], row: Value) -> None:
        """There is one state or, if it breaks ties, one for each slice of the window's depth."""
        self.finish(slices[0], row)

    def tile_failed(self) -> Value:
        """Whether the general code must do the strip again."""
        return self.code.constant(BIT, 0)
