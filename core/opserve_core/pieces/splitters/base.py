"""This module says what every splitter offers."""

import functools
import math
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from opserve_core.geometry.boxes import Box, grid
from opserve_core.graph import CheckedGraph, Graph, Step
from opserve_core.operators.problem import Problem

from ..pieces import Piece, Read

# Compiled pooling takes fewer taps than this to move a box by a cell, or to take a cell into a median.
TAPS_PER_STEP = 64


class Size(NamedTuple):
    """A piece's size is measured in the terms of a service's limits."""

    input_bytes: int
    output_bytes: int  # These are the results that are held at once, intermediate ones included.
    work: int  # A service is unlikely to count more work than this.
    least_work: int  # A service is sure to count this much.

    @property
    def nbytes(self) -> int:
        return self.input_bytes + self.output_bytes


class Splitter(ABC):
    """A splitter cuts one graph. Its pieces are boxes of `shape`, which is about that of the graph's main output."""

    shape: tuple[int, ...]
    why_no_smaller: str  # This ends the message that says that even the smallest piece is too large.

    def __init__(self, graph: Graph, checked: CheckedGraph) -> None:
        self.checked = checked
        steps = zip(graph.steps, checked.steps, strict=True)
        options = [explicit_options(step, checked_step.problem) for step, checked_step in steps]
        # A piece's results are copied into the whole's, so their own layout does not matter.
        self.graph = graph.with_options(options)._replace(outputs=list(checked.outputs), output_layout=None)
        # Cuts follow the chunks of these two.
        self.main_input, self.main_output = next(iter(checked.inputs)), next(iter(checked.outputs))

    @abstractmethod
    def piece(self, box: Box) -> Piece:
        """Return the piece that computes a box."""

    @abstractmethod
    def size(self, lengths: Sequence[int]) -> Size:
        """Return the size of the largest piece whose box has these lengths."""

    @abstractmethod
    def cuttable_axes(self, lengths: Sequence[int]) -> list[int]:
        """Return the axes along which boxes of these lengths may be shortened next."""

    @functools.cached_property
    def whole_size(self) -> Size:
        return self.size(self.shape)

    def pieces_of(self, box: Box) -> Sequence[Piece]:
        """Return the pieces that together compute a box. They all read the same cells."""
        return [self.piece(box)]

    def pieces(self, lengths: Sequence[int], read: Read) -> Iterator[Piece]:
        """Yield all the pieces. `read` is for an operator whose data says which inputs a result needs."""
        return (piece for box in grid(self.shape, lengths) for piece in self.pieces_of(box))

    def cut_step(self, axis: int) -> int:
        """Return the number at whose multiples a box is cheapest to start and end, along an axis."""
        return 1

    def cells_read(self, axis: int, length: int) -> int:
        """Return how many cells of the main input a box of this length reads along an axis."""
        return length

    def cuts_over(self, axis: int, input_cuts: Sequence[int]) -> list[int]:
        """Return where to cut along an axis, so that the boxes lie over the chunks of an input with these cuts."""
        return list(input_cuts)


def explicit_options(step: Step, problem: Problem) -> dict[str, Any]:
    """Return a step's options, with the ones spelled out that would otherwise be decided anew for each piece."""
    fields = step.operator.definition.fields()
    options = {name: value for name, value in step.options.items() if value is not None}
    if "data_format" in fields and "axes" not in options:
        options["data_format"] = problem.data_format.letters  # A narrow piece could pass for a colour picture.
    if "return_indices" in fields:
        options["return_indices"] = "indices" in problem.outputs
    return options


def likely_taps(problem: Problem, share: float, cells: int) -> int:
    """Estimate the taps that a service counts for a share of a problem, whose largest tensor has so many cells."""
    taps, sides = int(problem.taps * share), [axis.most_taps for axis in problem.axes]
    if problem.statistic is None:
        return taps
    if problem.is_separable and problem.footprint is None:
        return min(taps, TAPS_PER_STEP * cells)
    # As a median's or a footprint's window moves, one of its sides enters it. In a volume, one of its faces does.
    return min(taps, TAPS_PER_STEP * max(*sides, math.prod(sides) // max(sides)) * cells)
