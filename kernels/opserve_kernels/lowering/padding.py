"""This module rewrites a padding mode as a copy of the input with its padding written out, over which windows need
none.
"""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from opserve_core.arrays.specs import Array, dense_volume, is_channels_last
from opserve_core.geometry.data_formats import channels_first
from opserve_core.geometry.padding_modes import PaddingMode
from opserve_core.geometry.windows import Axis, unpadded
from opserve_core.operators.problem import Problem
from opserve_kernels.runtime.blocks import COPIED_CELLS, blocks, copy_in_blocks


def over_padded_copy(problem: Problem) -> Problem:
    """Return the problem over a padded copy.

    Its tensors are volumes, and its indices count the padding, so they are an array of their own.
    """
    source, axes = problem.volume("input"), unpadded(problem.axes)
    inputs = {name: spec if name == "bias" else problem.volume(name) for name, spec in problem.inputs.items()}
    outputs = {"output": problem.volume("output")}
    inputs["input"] = dense_volume(
        (*source.shape[:2], *(axis.size for axis in axes)), source.dtype, is_channels_last(source)
    )
    if "indices" in problem.outputs:
        outputs["indices"] = dense_volume(outputs["output"].shape, "int64", is_channels_last(outputs["output"]))
    return replace(
        problem,
        rank=3,
        data_format=channels_first(3),
        inputs=inputs,
        outputs=outputs,
        axes=axes,
        padding_mode=PaddingMode.NONE,
    )


def write_padded_copy(padded: Array, input: Array, axes: Sequence[Axis], mode: PaddingMode) -> None:
    copy_in_blocks(padded[:, :, *(slice(axis.before, axis.before + axis.size) for axis in axes)], input)
    for place, axis in enumerate(axes, start=2):
        along = np.moveaxis(padded, place, 0)
        for first, side in ((-axis.before, along[: axis.before]), (axis.size, along[axis.before + axis.size :])):
            for box in blocks(side.shape, COPIED_CELLS) if len(side) else ():
                cells = mode.copied_cell(np.arange(box[0].start, box[0].stop) + first, axis.size) + axis.before
                side[box] = 0 if mode is PaddingMode.ZEROS else along[cells, *box[1:]]


def write_real_indices(indices: Array, padded_indices: Array, axes: Sequence[Axis], mode: PaddingMode) -> None:
    """Write the indices of the cells that were copied. A zero of the padding has -1, as a window with no result has."""
    for box in blocks(indices.shape, COPIED_CELLS // 16):
        rest = padded_indices[box]
        flat, cells_after, is_real = 0, 1, rest >= 0
        for axis in reversed(axes):
            rest, position = np.divmod(rest, axis.before + axis.size + axis.after)
            cell = mode.copied_cell(position - axis.before, axis.size)
            flat, is_real = flat + cell * cells_after, is_real & (cell >= 0) & (cell < axis.size)
            cells_after *= axis.size
        indices[box] = np.where(is_real, flat, -1)
