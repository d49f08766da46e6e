"""The commonest of a window's counted cells, and of equals the smallest."""

from collections.abc import Sequence

from ..jit.code import I32, I64, Value, Variable
from .ranked import Ranked, Tally

_LANES = 8
_LAST_NUMBER = 2**32 - 1


def _score(count: Value, number: Value) -> Value:
    """Higher for a commoner value, and then for a smaller one."""
    return count.as_count() << 32 | number ^ _LAST_NUMBER


class _Histogram(Tally):
    """All of it is searched only when the last mode has lost cells, and no value that gained some is sure to win."""

    numbers_equals_alike, number_bytes = True, 4

    def __init__(self, statistic: Ranked, memory: Value, numbers: Value, nans: Value) -> None:
        super().__init__(statistic, memory, numbers, nans)
        self._last, self._best_gainer = (Variable(self.code.integer(_LAST_NUMBER)) for _ in range(2))

    def change(self, number: Value, by: int) -> None:
        count = self.code.load(self.memory + 4 * number, I32) + by
        self.code.store(self.memory + 4 * number, count)
        if by > 0:
            self._best_gainer.value = self._best_gainer.value.max(
                (number < self.numbers).select(_score(count, number), 0)
            )

    def result(self, count: Value) -> Value:
        code, last = self.code, ~self._last.value & _LAST_NUMBER
        best = Variable(self._best_gainer.value.max(_score(code.load(self.memory + 4 * last, I32), last)))
        with code.when((best.value < self._last.value) & (2 * (best.value >> 32) <= count)):
            scores = Variable(code.constant(I64, 0, _LANES))
            with code.loop(0, self.numbers, _LANES) as first:
                counts = code.load(self.memory + 4 * first, I32, _LANES)
                scores.value = scores.value.max(_score(counts, code.vector(I64, range(_LANES)) + first))
            best.value = scores.value.reduced("smax")
        self._last.value, self._best_gainer.value = best.value, code.integer(0)
        return ~best.value & _LAST_NUMBER


class Mode(Ranked):
    tally = _Histogram

    def pick(self, ranked: Sequence[Value], counted: Value | None) -> Value:
        mode = ranked[0]
        run = longest = mode.code.constant(mode.scalar, 0, mode.lanes)
        for rank, key in enumerate(ranked[1:], start=1):
            repeats = key.equals(ranked[rank - 1])
            run = (repeats if counted is None else repeats & (counted > rank)).select(run + 1, 0)
            mode, longest = (run > longest).select(key, mode), run.max(longest)
        return mode
