"""A box is a range along each axis of a tensor."""

from collections.abc import Iterator, Sequence
from typing import TypeAlias

Box: TypeAlias = tuple[range, ...]


def whole_box(shape: Sequence[int]) -> Box:
    return tuple(map(range, shape))


def shape_of(box: Box) -> tuple[int, ...]:
    return tuple(map(len, box))


def slices_of(box: Box) -> tuple[slice, ...]:
    return tuple(slice(along.start, along.stop) for along in box)


def grid(shape: Sequence[int], lengths: Sequence[int]) -> Iterator[Box]:
    """Yield boxes of these lengths, or less at the ends, that cover `shape` in row-major order."""
    # `itertools.product` would first list every range, and a broadcast axis can be endless.
    if not shape:
        yield ()
        return
    for start in range(0, shape[0], max(1, lengths[0])):
        for rest in grid(shape[1:], lengths[1:]):
            yield range(start, min(start + lengths[0], shape[0])), *rest


def runs(shape: Sequence[int], cells: int) -> Iterator[Box]:
    """Yield boxes that cover `shape`, each of up to `cells` neighbours in row-major order, and of at least one."""
    lengths: list[int] = []
    for length in reversed(shape):
        step = max(1, min(length, cells))
        lengths.insert(0, step)
        cells = cells // step if step == length else 1
    return grid(shape, lengths)
