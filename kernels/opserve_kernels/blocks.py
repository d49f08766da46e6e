"""Cutting a shape into blocks, so that temporary arrays stay small whatever the tensor's size."""

from collections.abc import Iterator, Sequence

from opserve_core.tensors import Array

from .stopping import current_stop_flag

COPIED_CELLS = 1 << 20  # a few milliseconds' worth


def _corners(cuts: Sequence[range]) -> Iterator[tuple[int, ...]]:
    """`itertools.product` would first list every range, and a broadcast axis can be endless."""
    if not cuts:
        yield ()
        return
    for at in cuts[0]:
        for rest in _corners(cuts[1:]):
            yield at, *rest


def blocks(shape: Sequence[int], cells: int) -> Iterator[tuple[slice, ...]]:
    """Boxes of at most `cells` cells (and at least one) that cover `shape` in row-major order, unless stopped."""
    cuts: list[range] = []
    for length in reversed(shape):
        step = max(1, min(length, cells))
        cuts.insert(0, range(0, length, step))
        cells = cells // step if step == length else 1
    for corner in _corners(cuts):
        current_stop_flag().check()
        yield tuple(slice(at, min(at + cut.step, cut.stop)) for at, cut in zip(corner, cuts, strict=True))


def copy_in_blocks(target: Array, source: Array) -> None:
    """A copy that can be stopped."""
    for box in blocks(target.shape, COPIED_CELLS):
        target[box] = source[box]
