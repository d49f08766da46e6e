"""The gradient of padding that copies cells, on the host."""

from collections.abc import Sequence

import numpy as np

from opserve_core.padding_modes import PaddingMode
from opserve_core.tensors import Array
from opserve_core.windows import Axis
from opserve_kernels.runtime.blocks import COPIED_CELLS, blocks, copy_in_blocks


def _add_side(side: Array, real: Array, mode: PaddingMode, ends: tuple[int, int]) -> None:
    """Add one side's padding, whose first and last positions copy the cells `ends`, along axis 0."""
    if mode is PaddingMode.REPLICATE:
        for box in blocks(side.shape, COPIED_CELLS):
            real[ends[0], *box[1:]] += side[box].sum(0, dtype=np.float64)
        return
    copied = real[min(ends) : max(ends) + 1][:: -1 if mode is PaddingMode.REFLECT else 1]
    for box in blocks(side.shape, COPIED_CELLS):
        copied[box] += side[box]


def add_padding_back(padded: Array, axes: Sequence[Axis], mode: PaddingMode, result: Array) -> None:
    """From the gradient of the padded input, which is overwritten, to that of the input. Both are volumes."""
    for place, axis in enumerate(axes, start=2):
        along = np.moveaxis(padded, place, 0)
        real = along[axis.before : axis.before + axis.size]
        for first, count in ((-axis.before, axis.before), (axis.size, axis.after)):
            if count:
                ends = mode.copied_cell(first, axis.size), mode.copied_cell(first + count - 1, axis.size)
                _add_side(along[axis.before + first :][:count], real, mode, ends)
        padded = np.moveaxis(real, 0, place)
    copy_in_blocks(result, padded)
