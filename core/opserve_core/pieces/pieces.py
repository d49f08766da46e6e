"""What a piece is, and what any work that can be cut must say of itself."""

import functools
import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

from opserve_core.arrays.specs import TensorSpec
from opserve_core.geometry.boxes import Box, grid, shape_of

Read: TypeAlias = Callable[[str, Box], NDArray[Any]]  # gives a box of the input with that name
Arrays: TypeAlias = dict[str, NDArray[Any]]


class Size(NamedTuple):
    input_bytes: int
    output_bytes: int
    work: int  # as much as a service is likely to count
    least_work: int  # what it is sure to count

    @property
    def nbytes(self) -> int:
        return self.input_bytes + self.output_bytes


@dataclass(frozen=True)
class Piece:
    box: Box  # within its splitter's shape
    options: Mapping[str, Any]  # its request, but for the tensors
    reads: Mapping[str, Sequence[Box]]  # of each input
    writes: Mapping[str, Box]  # of each result. Pieces with the same box of a weight's gradient are added

    def inputs(self, read: Read) -> Arrays:
        return {name: read(name, box) for name, [box] in self.reads.items()}

    def rebased(self, results: Arrays) -> Arrays:
        """Its request's results, which it may overwrite, as parts of the whole's."""
        return results

    def places(self) -> Sequence[NDArray[np.intp]] | None:
        """If it shares the box that it writes with other pieces: where its results go, along each axis."""
        return None

    def locate(self, refusal: str, field: str | None) -> str:
        """A refusal of its request names a bad index by its place in the piece."""
        if field != "indices" or not (boxes := self.reads.get("indices")):
            return refusal
        corner = [along.start for along in boxes[0]]
        return f"{refusal} (counted from {corner}, where its piece starts)" if any(corner) else refusal


class Assembler:
    """Joins the results of pieces that share a box, in whatever order they come."""

    def __init__(self) -> None:
        self._unfinished: dict[Box, tuple[Arrays, int]] = {}  # the results so far, and how many cells they lack

    def add(self, piece: Piece, results: Arrays) -> Arrays:
        """The results for all of the piece's box, or none while it has gaps."""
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


class Splitter(ABC):
    shape: tuple[int, ...]  # pieces are boxes of this
    outputs: Mapping[str, TensorSpec]
    why_no_smaller: str  # for a refusal

    @abstractmethod
    def piece(self, box: Box) -> Piece: ...

    def pieces_of(self, box: Box) -> Sequence[Piece]:
        """The pieces that together give a box. They all read the same."""
        return [self.piece(box)]

    @functools.cached_property
    def whole_size(self) -> Size:
        return self.size(self.shape)

    @abstractmethod
    def size(self, lengths: Sequence[int]) -> Size:
        """Of the largest piece with these lengths."""

    @abstractmethod
    def cuttable_axes(self, lengths: Sequence[int]) -> list[int]:
        """Along which pieces of these lengths may be shortened next."""

    def pieces(self, lengths: Sequence[int], read: Read) -> Iterator[Piece]:
        """`read` is for an operator whose data says which inputs a result needs."""
        return (piece for box in grid(self.shape, lengths) for piece in self.pieces_of(box))

    def cut_step(self, axis: int) -> int:
        """Along an axis, a piece is cheapest if it starts and ends at multiples of this."""
        return 1

    def cells_read(self, axis: int, length: int) -> int:
        """What a piece of this length reads along an axis."""
        return length
