"""This module computes the gradient of padding that copies cells, on the host."""

from collections.abc import Sequence

import numpy as np

from opserve_core.arrays.specs import Array
from opserve_core.geometry.padding_modes import PaddingMode
from opserve_core.geometry.windows import Axis
from opserve_kernels.runtime.blocks import COPIED_CELLS, blocks, copy_in_blocks


def add_padding_back(padded: Array, axes: Sequence[Axis], mode: PaddingMode, result: Array) -> None:
    """Turn the gradient of the padded input, which is overwritten, into that of the input. Both are volumes."""
    for place, axis in enumerate(axes, start=2):
        along = np.moveaxis(padded, place, 0)
        real = along[axis.before : axis.before + axis.size]
        for first, side in ((-axis.before, along[: axis.before]), (axis.size, along[axis.before + axis.size :])):
            for box in blocks(side.shape, COPIED_CELLS):
                cells = mode.copied_cell(np.r_[box[0]] + first, axis.size)
                order = cells.argsort(kind="stable")
                cells, starts = np.unique(cells[order], return_index=True)
                real[cells, *box[1:]] += np.add.reduceat(side[box][order], starts, dtype=np.float64)
        padded = np.moveaxis(real, 0, place)
    copy_in_blocks(result, padded)
