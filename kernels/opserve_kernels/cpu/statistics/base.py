"""This module says what an algorithm asks of a statistic: lift a cell to a state, merge two states, and finish one.

A statistic may take a shortcut that is right for nearly all data. Its `Watch` notices the rest, and the algorithm then
does that part of the work again with `careful`.
"""

import functools
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, fields, replace
from typing import ClassVar, Self, TypeAlias

import numpy as np

from opserve_core.arrays.dtypes import Dtype
from opserve_core.operators.problem import Problem

from ..jit.code import Code, Flags, Value
from ..jit.elements import Element
from ..jit.machine import machine
from ..windows import Windows

State: TypeAlias = list[Value]  # A state has a vector for each of the statistic's `parts`.

MOST_SHORT_POSITIONS = 2**29  # This leaves room in 32 bits for `nowhere`, and for moving it.
MOST_SHORT_CHAIN = 24


class Watch:
    """A watch is shown every cell at least once, and every finished state.

    This one never asks for the work to be done again.
    """

    def __init__(self, statistic: "Statistic", code: Code, lanes: int) -> None:
        self.statistic, self.doubtful = statistic, Flags(code, lanes, statistic.lane_bytes)

    def see_cells(self, vectors: Sequence[Value]) -> None: ...

    def see_result(self, state: State, live: Value) -> None: ...

    def has_doubts(self) -> Value:
        return self.doubtful.any()


@dataclass(frozen=True, kw_only=True)
class Statistic(ABC):
    """A statistic is compiled into a kernel. The defaults of a subclass's own fields must suit any window."""

    dtype: Dtype  # This is the cells' type.
    with_indices: bool
    converts_to: Dtype | None = None  # This is the results' type, if it is not that of the cells.
    # The algorithm sets these.
    in_order: bool = False  # States are merged in the window's scan order.
    long_chains: bool = False  # A cell can go through more than `MOST_SHORT_CHAIN` merges.
    long_positions: bool = False
    is_careful: bool = False

    has_gaps: ClassVar[bool] = False  # Then padding is lifted as a missing cell is, and never wins.
    watch: ClassVar[type[Watch]] = Watch

    @classmethod
    def of(cls, problem: Problem) -> Self:
        return cls(
            dtype=problem.inputs["input"].dtype,
            with_indices="indices" in problem.outputs,
            converts_to=problem.converts_to,
        )

    @property
    @abstractmethod
    def parts(self) -> tuple[Dtype, ...]:
        """Return the types of a state, as it is kept in memory."""

    @property
    @abstractmethod
    def padding(self) -> float:
        """Return what is read in place of a cell that is not there. See `has_neutral_cell`."""

    @abstractmethod
    def lift(self, cells: Value, positions: Value) -> State:
        """Return the state of single cells. A position is flat, within its plane."""

    @abstractmethod
    def merge(self, first: State, second: State) -> State: ...

    @abstractmethod
    def finish(self, state: State, windows: Windows) -> list[Value]:
        """Return the results as they are in memory, and then any indices."""

    @property
    def picks_a_cell(self) -> bool:
        """Return whether the result is one of the cells, so that ties must be broken."""
        return False

    @property
    def may_repeat(self) -> bool:
        """Return whether merging a cell twice is harmless."""
        return self.picks_a_cell

    @property
    def takes_a_shortcut(self) -> bool:
        return False

    @property
    def has_positions(self) -> bool:
        """Return whether a state has positions, which are then its last part."""
        return False

    @property
    def has_neutral_cell(self) -> bool:
        """Return whether `padding` changes no result. If it does, an algorithm must empty the lanes that read it."""
        return True

    @property
    def most_lane_bytes(self) -> int:
        """Return the most bytes of a register that are given to one lane. Wider parts take several registers."""
        return 4

    @property
    def can_subtract(self) -> bool:
        """Return whether every part is an integer that merges by adding."""
        return False

    @property
    def reads_lengths(self) -> bool:
        """Return whether a result depends on how much of its window is padding."""
        return False

    def finish_instructions(self, lanes: int) -> float:
        return 0

    # The rest follows from those.

    @property
    def needs_masks(self) -> bool:
        """Return whether a lane that holds no cell must be emptied after it is lifted."""
        return self.has_positions or not self.has_neutral_cell

    @property
    def careful(self) -> Self:
        return replace(self, is_careful=True) if self.takes_a_shortcut else self

    @property
    def general(self) -> Self:
        """Return the form of this statistic that serves every window."""
        return type(self)(**{field.name: getattr(self, field.name) for field in fields(Statistic)})

    @property
    def result_dtype(self) -> Dtype:
        return self.dtype if self.converts_to is None else self.converts_to

    @property
    def position_dtype(self) -> Dtype:
        return np.dtype("int64" if self.long_positions else "int32")

    @functools.cached_property
    def lane_bytes(self) -> int:
        """Return how much of a register one lane takes. Wide states of narrow cells take two registers."""
        return max(self.dtype.itemsize, min(self.most_lane_bytes, max(part.itemsize for part in self.parts)))

    def start_watch(self, code: Code, lanes: int) -> Watch:
        return (self.watch if self.takes_a_shortcut else Watch)(self, code, lanes)

    @property
    def state_bytes(self) -> int:
        return sum(part.itemsize for part in self.parts)

    def registers(self, lanes: int) -> int:
        return sum(machine().registers_for(lanes * part.itemsize) for part in self.parts)

    def merge_instructions(self, lanes: int) -> float:
        return self.registers(lanes) * (1 + self.has_positions * (0.5 if self.in_order else 2.5))

    def kept(self, state: State) -> State:
        """Return a state in the types of `parts`, which may be wider than those that `lift` gives."""
        return [value.resized(Element(value.code, part).working) for value, part in zip(state, self.parts, strict=True)]

    def empty(self, code: Code, lanes: int) -> State:
        nowhere = code.constant(Element(code, self.position_dtype).working, 1 << 8 * self.position_dtype.itemsize - 2)
        padding = code.constant(Element(code, self.dtype).working, self.padding, lanes)
        return self.kept(self.lift(padding, nowhere.spread(lanes)))

    def only(self, mask: Value, state: State) -> State:
        """Return the state, with its other lanes empty."""
        if mask.is_all_true:
            return state
        empty = self.empty(mask.code, state[0].lanes)
        return [mask.select(value, nothing) for value, nothing in zip(state, empty, strict=True)]

    def merge_all(self, states: Sequence[State]) -> State:
        """Merge states as a tree, which keeps the order, and waits less than a chain does."""
        half = len(states) // 2
        return self.merge(self.merge_all(states[:half]), self.merge_all(states[half:])) if half else states[0]
