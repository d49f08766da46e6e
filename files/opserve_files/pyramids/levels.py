"""This module chooses a pyramid's levels, the boxes to work on and the chunks to store. Spatial axes come last."""

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from opserve_core.geometry.boxes import Box, grid

CHUNK_SIDES = {2: 1024, 3: 128}  # The keys are the numbers of spatial axes.
LEAST_BOX_BYTES = 4 << 20  # Smaller boxes cost more in calls than in work.
MOST_BOX_BYTES = 32 << 20  # A box is larger only if the input's own chunks are.


class Level(NamedTuple):
    shape: tuple[int, ...]
    steps: tuple[int, ...]  # Along each axis, so many cells of the level before make one of this.


class Cuts(NamedTuple):
    """These are lengths along each axis, which are the same at every level.

    A box is whole chunks of the input and of the output, so that none is decoded or encoded twice. Along a spatial axis
    it is even, or the whole axis, so that no window lies in two.
    """

    box: tuple[int, ...]
    chunk: tuple[int, ...]


def _cut_axis(length: int, input_chunk: int, side: int) -> tuple[int, int]:
    """Return the lengths of a box and of a chunk, which is as near to `side` as the input's chunks allow."""
    unit = math.lcm(input_chunk, 2)
    box = max(unit, side // unit * unit)
    if box >= length:
        return length, min(length, side)
    divisors = (chunk for chunk in range(1, box + 1) if box % chunk == 0)
    return box, min(divisors, key=lambda chunk: max(chunk / side, side / chunk))


def cuts_for(shape: Sequence[int], spatial_axes: Sequence[int], input_chunk: Sequence[int], cell_bytes: int) -> Cuts:
    side = CHUNK_SIDES[3 if sum(shape[at] > 1 for at in spatial_axes) == 3 else 2]
    box, chunk = list(map(min, shape, input_chunk)), [1] * len(shape)
    for at in spatial_axes:
        box[at], chunk[at] = _cut_axis(shape[at], input_chunk[at], side)

    # An input in whole planes or long strips gets thinner chunks, which are wider to make up for it.
    while side > 2 and math.prod(box) * cell_bytes > MOST_BOX_BYTES:
        side //= 2
        for at in spatial_axes:
            if (thinner := _cut_axis(shape[at], input_chunk[at], side))[0] < box[at]:
                box[at], chunk[at] = thinner
                if uncut := [other for other in spatial_axes if chunk[other] < box[other] == shape[other]]:
                    narrowest = min(uncut, key=chunk.__getitem__)
                    chunk[narrowest] = min(2 * chunk[narrowest], shape[narrowest])

    for at in reversed(range(len(shape))):
        while box[at] < shape[at] and math.prod(box) * cell_bytes < LEAST_BOX_BYTES:
            box[at] = min(2 * box[at], shape[at])
    return Cuts(tuple(box), tuple(chunk))


def all_levels(shape: Sequence[int], cell_sizes: Sequence[float]) -> Iterator[Level]:
    """Yield the levels from the input down to a single cell. `cell_sizes` has one entry for each spatial axis."""
    rank = len(cell_sizes)
    cell_sizes = [abs(size) if size and math.isfinite(size) else 1 for size in cell_sizes]
    level = Level(tuple(shape), (1,) * len(shape))
    yield level
    # An axis that is down to one cell cannot catch up, so it holds no other back.
    while shrinking := [size for size, length in zip(cell_sizes, level.shape[-rank:], strict=True) if length > 1]:
        spatial_steps = [1 if size >= 2 * min(shrinking) else 2 for size in cell_sizes]
        cell_sizes = [size * step for size, step in zip(cell_sizes, spatial_steps, strict=True)]
        steps = (1,) * (len(shape) - rank) + tuple(spatial_steps)
        level = Level(tuple(-(-length // step) for length, step in zip(level.shape, steps, strict=True)), steps)
        yield level


def boxes_within(outer: Box, lengths: Sequence[int]) -> Iterator[Box]:
    for box in grid([len(along) for along in outer], lengths):
        yield tuple(along[part.start : part.stop] for along, part in zip(outer, box, strict=True))
