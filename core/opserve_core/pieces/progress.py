"""This module counts the progress of all of a graph's pieces as one."""

import threading
from collections.abc import Callable
from typing import Literal, TypeAlias

Direction: TypeAlias = Literal["sent", "received"]
Progress: TypeAlias = Callable[[Direction, int, int | None], object]  # It is given the bytes so far, and their total.


def ignore_progress(direction: Direction, done: int, total: int | None) -> None:
    pass


class SharedProgress:
    """It counts the whole graph's tensors, of which each piece has its share. A piece's retry does not set it back."""

    def __init__(self, report: Progress, totals: dict[Direction, int], cells: int) -> None:
        self._report, self._totals, self._cells = report, totals, cells
        self._cells_done = dict.fromkeys(totals, 0)
        self._lock = threading.Lock()

    def of_piece(self, cells: int) -> Progress:
        """Return the callback for a piece that computes so many of the cells."""
        counted = dict.fromkeys(self._totals, 0)

        def advance(direction: Direction, done: int, total: int | None) -> None:
            share = cells * done // total if total else 0
            with self._lock:
                if share > counted[direction]:
                    self._cells_done[direction] += share - counted[direction]
                    counted[direction] = share
                    whole = self._totals[direction]
                    self._report(direction, whole * self._cells_done[direction] // self._cells, whole)

        return advance
