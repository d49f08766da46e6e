"""This module keeps a statistic's states in memory."""

import copy

from ..jit.code import Operand, Value
from ..jit.elements import Element
from ..jit.machine import machine
from ..statistics.base import State, Statistic


def lanes_for(statistic: Statistic) -> int:
    return machine().vector_bytes // min(statistic.most_lane_bytes, statistic.lane_bytes)


class States:
    """`States` is an array of states, with one array for each of their parts, end to end."""

    def __init__(self, statistic: Statistic, address: Value, length: Value) -> None:
        self.statistic, self.parts = statistic, []
        for dtype in statistic.parts:
            self.parts.append((Element(address.code, dtype), address))
            address += length * dtype.itemsize

    def last_parts(self, count: int) -> "States":
        """Return the same array, for states that have only so many of the last parts."""
        shorter = copy.copy(self)
        shorter.parts = self.parts[-count:]
        return shorter

    def load(self, at: Operand, lanes: int) -> State:
        return [part.code.load(start + at * part.size, part.stored, lanes) for part, start in self.parts]

    def store(self, at: Operand, state: State) -> None:
        kept = [value.resized(part.working) for (part, _), value in zip(self.parts, state, strict=True)]
        for (part, start), value in zip(self.parts, kept, strict=True):
            part.code.store(start + at * part.size, value)
