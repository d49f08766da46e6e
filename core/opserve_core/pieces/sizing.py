"""This module chooses how long a piece is along each axis.

Pieces are halved again and again, each time along the axis where a cut wastes least. That is the batch and the
channels first, unless they lie innermost, and then the outer spatial axes for as long as the overlap is small.
"""

import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

from opserve_core.arrays.stored import chunk_shape

from .splitters.base import Size, Splitter

# A piece's inputs and results together take about this much: enough to repay a request, and little enough to stream.
PIECE_BYTES = 48 << 20
BYTES_PER_CALL = 256 << 10  # A call's own cost is that of moving about this many bytes.
BYTES_PER_RUN = 2 << 10  # Starting to read a run of neighbours in a file costs as much as this many.
OFF_STEP_WASTE = 0.5  # Pieces that are cut off their splitter's step are copied once more.
MOST_CHOSEN_WASTE = 0.5  # Only an executor's limit forces a cut that wastes more.


class Cut(NamedTuple):
    """A cut is one way to divide the work: into boxes of these lengths."""

    lengths: tuple[int, ...]
    size: Size  # This is the size of its largest piece.
    waste: float  # The last halving lengthened the work by this share.


def _cells_lost_at_a_cut(source: Any) -> Sequence[float]:
    """Return the cells that a cut wastes along each axis, because storage is read in whole chunks or pages."""
    if chunks := chunk_shape(source):
        return chunks
    strides = getattr(source, "strides", None) or [math.inf] * len(source.shape)
    return [BYTES_PER_RUN / (abs(stride) or math.inf) for stride in strides]


def _halved(length: int, cut_step: int, chunk_length: int) -> int:
    steps = math.lcm(cut_step, chunk_length), cut_step, chunk_length
    step = next((step for step in steps if step < length), 1)
    return math.ceil(math.ceil(length / step) / 2) * step


def halvings(splitter: Splitter, source: Any, target: Any = None) -> Iterator[Cut]:
    """Yield the whole, and then ever smaller cuts. `source` is the main input, and `target` the main output's array."""
    lost, wanted_steps = _cells_lost_at_a_cut(source), chunk_shape(target) or [1] * len(splitter.shape)

    def halved_along(axis: int, cut: Cut) -> tuple[float, Cut]:
        length = _halved(cut.lengths[axis], splitter.cut_step(axis), wanted_steps[axis])
        lengths = (*cut.lengths[:axis], length, *cut.lengths[axis + 1 :])
        size, cells = splitter.size(lengths), splitter.cells_read(axis, length)
        cells_before = splitter.cells_read(axis, cut.lengths[axis])
        overlap = max(0, cells / length / (cells_before / cut.lengths[axis]) - 1)
        of_calls = BYTES_PER_CALL / max(size.nbytes, BYTES_PER_CALL)
        leaves_step = length < splitter.cut_step(axis) <= cut.lengths[axis]
        score = overlap + lost[axis] / (2 * cells) + (OFF_STEP_WASTE if leaves_step else 0)
        return score, Cut(lengths, size, overlap + of_calls)

    cut = Cut(splitter.shape, splitter.whole_size, 0)
    yield cut
    while 0 not in cut.lengths and (axes := splitter.cuttable_axes(cut.lengths)):
        _, cut = min((halved_along(axis, cut) for axis in axes), key=lambda scored: scored[0])
        yield cut


def choose(cuts: Sequence[Cut], fits: Callable[[Size], bool] = lambda size: True) -> int:
    """Return the place of the largest cut that fits and is worth no further halving, or else of the last."""
    for at, (cut, smaller) in enumerate(itertools.pairwise(cuts)):
        if fits(cut.size) and (cut.size.nbytes <= PIECE_BYTES or smaller.waste > MOST_CHOSEN_WASTE):
            return at
    return len(cuts) - 1
