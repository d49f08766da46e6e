"""One progress count over all of a call's pieces."""

import threading

from ._http.download import Direction, Progress


def ignore_progress(direction: Direction, done: int, total: int | None) -> None:
    pass


class SharedProgress:
    """It counts the whole call's tensors, of which each piece has its share. A retry does not set it back."""

    def __init__(self, report: Progress, totals: dict[Direction, int], cells: int) -> None:
        self._report, self._totals, self._cells = report, totals, cells
        self._cells_done = dict.fromkeys(totals, 0)
        self._lock = threading.Lock()

    def of_piece(self, cells: int) -> Progress:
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
