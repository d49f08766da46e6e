"""This module writes an output that is too large for the cache without first reading it.

An ordinary store fetches its cache line. A streaming store does not, but must be a whole aligned line, which a strip's
rows are not. So a unit is written to the stack, and streamed from there while the next unit is computed.
"""

from opserve_kernels.runtime.buffers import CACHE_LINE

from ...jit.code import I8, I64, Code, Value, Variable

STAGE_BYTES = 32 << 10  # A unit has at most this much output.


class Stream:
    """A stream writes one output. A unit of no bytes is written in place, so that streaming is chosen at run time."""

    def __init__(self, code: Code) -> None:
        self._code = code
        room = STAGE_BYTES + 2 * CACHE_LINE
        first, zero = code.stack(2 * room), code.constant(I64, 0)
        self._stage, self._both = Variable(first), first * 2 + room
        # These are the last unit's lines that are still to go, and how far from their place they are staged.
        self._next, self._end, self._shift = Variable(zero), Variable(zero), Variable(zero)
        self._unit, self.shift = (zero, zero), zero

    def begin(self, start: Value, nbytes: Value) -> None:
        """Start a unit, whose stores then go `shift` bytes from their place."""
        self._unit = start, start + nbytes
        self.shift = (nbytes > 0).select(self._stage.value - (start & -CACHE_LINE), 0)

    def _send_line(self) -> None:
        line = self._next.value
        self._code.store_streaming(line, self._code.load(line + self._shift.value, I64, CACHE_LINE // 8))
        self._next.value = line + CACHE_LINE

    def send_some(self, nbytes: int) -> None:
        for _ in range(0, nbytes, CACHE_LINE):
            with self._code.when(self._next.value < self._end.value):
                self._send_line()

    def send_rest(self) -> None:
        with self._code.loop(self._next.value, self._end.value, CACHE_LINE):
            self._send_line()

    def end(self) -> None:
        """Write the unit's first and last lines, which it shares with its neighbours, and queue those between."""
        code, (start, stop) = self._code, self._unit
        with code.when(start < stop):
            self.send_rest()
            first, last = start & -CACHE_LINE, (stop - 1) & -CACHE_LINE
            byte = code.vector(I8, range(CACHE_LINE))
            for line in (first, last):
                own = (byte >= (start - line).max(0)) & (byte < (stop - line).min(CACHE_LINE))
                code.store_masked(line, own, code.load(line + self.shift, I8, CACHE_LINE))
            self._next.value, self._end.value, self._shift.value = first + CACHE_LINE, last, self.shift
            self._stage.value = self._both - self._stage.value
