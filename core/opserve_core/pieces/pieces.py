"""This module says what a piece is."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from opserve_core.geometry.boxes import Box, shape_of
from opserve_core.graph import Graph

Read: TypeAlias = Callable[[str, Box], NDArray[Any]]  # It returns a box of the input with the given name.
Arrays: TypeAlias = dict[str, NDArray[Any]]


@dataclass(frozen=True)
class Piece:
    """A piece is a small graph, with the parts of the whole graph's tensors that it reads and writes."""

    box: Box  # This is its place within its splitter's shape.
    graph: Graph
    reads: Mapping[str, Sequence[Box]]  # These are the boxes that it needs of each input.
    writes: Mapping[str, Box]  # Where several pieces write one box of a weight's gradient, their results are added.

    def inputs(self, read: Read) -> Arrays:
        """Return the arrays to run its graph on."""
        return {name: read(name, box) for name, [box] in self.reads.items()}

    def rebased(self, results: Arrays) -> Arrays:
        """Turn its graph's results, which may be overwritten, into the boxes that it writes."""
        return results

    def places(self) -> Sequence[NDArray[np.intp]] | None:
        """Return where its results go along each axis of its box, if other pieces fill the rest of that box."""
        return None

    def locate(self, message: str, field: str | None) -> str:
        """Add to a message about a bad index, whose place is counted within the piece, where the piece starts."""
        if field != "indices":
            return message
        names = [step.inputs["indices"] for step in self.graph.steps if "indices" in step.inputs]
        boxes = [box for name in names for box in self.reads.get(name, ())]
        corner = [along.start for along in boxes[0]] if boxes else []
        return f"{message} (counted from {corner}, where its piece starts)" if any(corner) else message


class Assembler:
    """An assembler joins the results of pieces that share a box, in whatever order they come."""

    def __init__(self) -> None:
        self._unfinished: dict[Box, tuple[Arrays, int]] = {}  # Each has its results, and the cells that they lack.

    def add(self, piece: Piece, results: Arrays) -> Arrays:
        """Return the results for all of the piece's box, or nothing while other pieces have yet to fill it."""
        results = piece.rebased(results)
        if (places := piece.places()) is None:
            return results
        box = piece.writes["output"]
        if box not in self._unfinished:
            blank = {name: np.empty(shape_of(box), results[name].dtype) for name in piece.writes}
            self._unfinished[box] = blank, math.prod(shape_of(box))
        joined, lacking = self._unfinished.pop(box)
        for name, array in joined.items():
            array[np.ix_(*places)] = results[name]
        if lacking := lacking - results["output"].size:
            self._unfinished[box] = joined, lacking
            return {}
        return joined
