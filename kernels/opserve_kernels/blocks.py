"""Cutting a shape into blocks, so that temporary arrays stay small whatever the tensor's size."""

import itertools
from collections.abc import Iterator, Sequence


def blocks(shape: Sequence[int], cells: int) -> Iterator[tuple[slice, ...]]:
    """Boxes of at most `cells` cells (and at least one) that cover `shape` in row-major order."""
    cuts: list[range] = []
    for length in reversed(shape):
        step = max(1, min(length, cells))
        cuts.insert(0, range(0, length, step))
        cells = cells // step if step == length else 1
    for corner in itertools.product(*cuts):
        yield tuple(slice(at, min(at + cut.step, cut.stop)) for at, cut in zip(corner, cuts, strict=True))
