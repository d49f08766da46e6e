"""What a piece is, and what any work that can be cut must say of itself."""

import functools
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeAlias

from numpy.typing import NDArray

from ..boxes import Box, grid
from ..tensors import TensorSpec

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

    def locate(self, refusal: str, field: str | None) -> str:
        """A refusal of its request names a bad index by its place in the piece."""
        if field != "indices" or not (boxes := self.reads.get("indices")):
            return refusal
        corner = [along.start for along in boxes[0]]
        return f"{refusal} (counted from {corner}, where its piece starts)" if any(corner) else refusal


class Splitter(ABC):
    shape: tuple[int, ...]  # pieces are boxes of this
    outputs: Mapping[str, TensorSpec]
    why_no_smaller: str  # for a refusal

    @abstractmethod
    def piece(self, box: Box) -> Piece: ...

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
        return map(self.piece, grid(self.shape, lengths))

    def cut_step(self, axis: int) -> int:
        """Along an axis, a piece must be one long, or start and end at multiples of this."""
        return 1

    def cells_read(self, axis: int, length: int) -> int:
        """The most that a piece of this length reads along an axis."""
        return length
