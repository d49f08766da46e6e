"""This module says where windows lie, in a kernel's run-time values."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Self

from opserve_core.operators.problem import Problem
from opserve_core.statistics.deviation import Deviation

from .jit.code import F64, I32, I64, Operand, Value


def address_at(base: Value, strides: Sequence[Value], cell: Sequence[Value]) -> Value:
    return sum((at * stride for at, stride in zip(cell, strides, strict=True)), base)


def piece(number: Value, length: Value, whole: Value) -> tuple[Value, Value]:
    """Return the start and end of one of the pieces of `length` into which `whole` is cut."""
    return number * length, ((number + 1) * length).min(whole)


def cells_at(first_cell: Value, offset: Value, channels: int, lanes: int, is_long: bool) -> Value:
    """Return the cell of each lane, for interleaved elements that start `offset` after those of `first_cell`."""
    lane = offset.code.vector(I32, range(lanes))
    return ((lane + offset % channels) // channels).resized(I64 if is_long else I32) + (first_cell + offset // channels)


def window_start(axis: Any, cell: Operand) -> Value:
    start: Value = axis.stride * cell - axis.before
    return start


def real_bounds(axis: Any, cell: Value) -> tuple[Value, Value]:
    """Return `Axis.bounds` without the padding, for an axis that has no dilation and may be uneven."""
    start = window_start(axis, cell.resized(I64))

    parts_of_a_cell: Value = axis.parts

    def in_cells(parts: Value) -> Value:
        if not parts.lanes:
            return parts // parts_of_a_cell
        return parts.cast("sitofp", F64).divided(parts_of_a_cell.cast("sitofp", F64))[0].cast("fptosi", I64)

    return in_cells(start.max(0)), in_cells((start + axis.kernel).max(0) + (axis.parts - 1)).min(axis.size)


class Parameters(NamedTuple):
    """A statistic reads these at run time, so that one kernel serves every value."""

    fixed_divisor: Any = 0
    counts_padding: Any = 0
    min_count: Any = 1

    @classmethod
    def of(cls, problem: Problem) -> Self:
        min_count = problem.missing.min_count if problem.missing else 1
        if isinstance(problem.statistic, Deviation):
            return cls(problem.taps_per_window, problem.statistic.ddof, min_count)
        return cls(*problem.divisor, min_count)

    # A standard deviation has its own two numbers in the place of a mean's.

    @property
    def whole_count(self) -> Any:
        """Return how many cells a window has, unless padding cuts it short."""
        return self.fixed_divisor

    @property
    def ddof(self) -> Any:
        return self.counts_padding


NO_PARAMETERS = Parameters()


@dataclass(frozen=True)
class Windows:
    """These are the windows of a vector of outputs that is being finished."""

    axes: Sequence[Any]
    outputs: Sequence[Value]  # This is their place along each axis.
    is_uneven: bool
    parameters: Parameters
    counted: Value | None = None  # If cells can be missing, this counts those that were not.

    def sizes(self, counts_padding: Operand) -> tuple[Value, Value]:
        """Return two factors of how many cells they have: one that all lanes share, and each lane's own."""

        def length(axis: Any, output: Value) -> Value:
            if self.is_uneven:
                start, end = real_bounds(axis, output)
            else:
                start = window_start(axis, output)
                end = (start + axis.extent).min(axis.size + axis.after * counts_padding)
                start = start.max(0 - axis.before * counts_padding)
            return (end - start).max(1)  # Spare lanes lie past the input, and must not divide by zero.

        slices, rows, columns = map(length, self.axes, self.outputs)
        return slices * rows, columns
