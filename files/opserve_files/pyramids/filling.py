"""This module pools a pyramid's levels as the image means them, and has them written."""

import functools
import itertools
import math
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from opserve_core.devices import Device
from opserve_core.geometry.boxes import Box, slices_of
from opserve_core.images.image import Image
from opserve_core.images.lazy import Cells, LazyArray, cells_in, whole
from opserve_core.images.planning import ImagePlan

from ..overviews import plan_shrinking, shrunk_by
from ..raw_arrays import Scratch
from ..running import Progress, Writing
from .cascade import fill_levels
from .chunk_writer import ChunkWriter
from .levels import Cuts, Level


class Pool:
    """A pool merges the cells of one level, or of a box of it, as the image means them."""

    def __init__(self, image: Image, method: str, ops: Any, device: Device) -> None:
        self._image, self._method, self._ops, self._device = replace(image, cells=None), method, ops, device
        self._box_plans: dict[tuple[int, ...], ImagePlan] = {}  # The key is a box's shape, and then its steps.
        halving = [2 if letter in "ZYX" else 1 for letter in image.axes or ""]
        self._plan(image.cells, halving)  # An error shows before the work.

    def _plan(self, cells: Any, steps: Sequence[int]) -> ImagePlan:
        return plan_shrinking(replace(self._image, cells=cells), steps, self._method, self._device)

    def _plan_for_box(self, cells: Cells, steps: Sequence[int]) -> ImagePlan:
        """Plan each shape of box only once, since planning takes as long as pooling does."""
        if known := self._box_plans.get(key := (*cells.shape, *steps)):
            return known._replace(arrays=dict.fromkeys(known.arrays, cells))
        plan = self._plan(cells, steps)
        if all(array is cells for array in plan.arrays.values()):  # With alpha, a plan reads other arrays too.
            self._box_plans[key] = plan._replace(arrays=dict.fromkeys(plan.arrays), images={"input": self._image})
        return plan

    def pooled(self, cells: Any, steps: Sequence[int], scratch: Scratch) -> Any:
        """Return the next level of an array of any size."""
        return shrunk_by(self._plan(cells, steps), self._ops, scratch).cells

    def __call__(self, cells: Cells, steps: Sequence[int]) -> Cells:
        pooled = shrunk_by(self._plan_for_box(cells, steps), self._ops, None).cells
        return cells_in(pooled, whole(pooled.shape))


def fill(
    image: Image,
    levels: Sequence[Level],
    cuts: Cuts,
    folders: Sequence[Path],
    pool: Pool,
    started: Writing,
    progress: Progress | None,
) -> None:
    """Write every level's chunks into its folder."""
    written_bytes, total_bytes = 0, sum(math.prod(level.shape) for level in levels) * image.dtype.itemsize

    def fill_from(first: int, last: int, array: Any) -> None:
        def store(number: int, box: Box, cells: Cells) -> None:
            nonlocal written_bytes
            writer.write(folders[first + number], box, cells)
            written_bytes += cells.nbytes
            if progress:
                progress(written_bytes, total_bytes)

        def read(box: Box) -> Cells:
            return np.ascontiguousarray(cells_in(array, slices_of(box)))

        fill_levels(levels[first : last + 1], cuts.box, read, pool, store)

    def is_halved(larger: Level, smaller: Level) -> bool:
        rounded_up = tuple(-(-length // step) for length, step in zip(larger.shape, smaller.steps, strict=True))
        return smaller.shape == rounded_up and max(smaller.steps) <= 2

    with ChunkWriter(cuts.chunk, started.output.address.errors).writing() as writer:
        if all(itertools.starmap(is_halved, itertools.pairwise(levels))):
            fill_from(0, len(levels) - 1, image.cells)
            return
        # Another program made the labels' image, with other factors or rounding down. Each level is then made whole.
        array = image.cells
        for number, level in enumerate(levels):
            if number:
                pooled = pool.pooled(array, level.steps, started.scratch)
                array = LazyArray(level.shape, image.dtype, read=functools.partial(cells_in, pooled))
            fill_from(number, number, array)
