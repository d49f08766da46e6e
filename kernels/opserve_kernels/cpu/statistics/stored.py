"""This module lets a kernel go through many vectors in a loop, where unrolled code would take too long to compile."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Self, TypeAlias

from ..jit.code import Operand, Value, Variables
from ..jit.elements import Element


@dataclass(frozen=True)
class StoredVectors:
    """This is an array of vectors on the stack, which can be indexed at run time."""

    address: Value
    scalar: Any
    lanes: int
    vector_bytes: int
    count: int

    @classmethod
    def empty(cls, element: Element, lanes: int, count: int) -> Self:
        """Return room for `count` vectors of elements as they are in memory."""
        vector_bytes = lanes * element.size
        return cls(element.code.stack(count * vector_bytes), element.stored, lanes, vector_bytes, count)

    @classmethod
    def of(cls, element: Element, vectors: Sequence[Value]) -> Self:
        stored = cls.empty(element, vectors[0].lanes, len(vectors))
        for place, vector in enumerate(vectors):
            stored[place] = vector
        return stored

    def __len__(self) -> int:
        return self.count

    def __getitem__(self, place: Operand) -> Value:
        return self.address.code.load(self.address + place * self.vector_bytes, self.scalar, self.lanes)

    def __setitem__(self, place: Operand, vector: Value) -> None:
        self.address.code.store(self.address + place * self.vector_bytes, vector)


Vectors: TypeAlias = Sequence[Value] | StoredVectors


def fold_after_first(
    vectors: Vectors, state: list[Value], step: Callable[[list[Value], Any], list[Value]]
) -> list[Value]:
    """Replace the state by `step(state, place)` for each place but the first. Stored vectors take a loop."""
    if not isinstance(vectors, StoredVectors):
        for place in range(1, len(vectors)):
            state = step(state, place)
        return state
    variables = Variables(state)
    with vectors.address.code.loop(1, len(vectors)) as at:
        variables.values = step(variables.values, at)
    return variables.values
