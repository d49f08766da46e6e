"""Convolution, and its gradients."""

import math
from collections.abc import Mapping, Sequence

from opserve_core.dtypes import sum_dtype
from opserve_core.tensors import dense_volume
from opserve_core.windows import Axis, unpadded

from ..launches import UNIT, Grid, Launch, Operand, each_cell, type_macros
from .schedule import Schedule
from .tiles import CONVOLUTION, INPUT_GRADIENT, WEIGHT_GRADIENT, Tile, tile_grid, tile_launch

# A weight gradient is summed in parts, and the parts in a tree. Both depend on the shapes alone, so the order is fixed.
REDUCTION_THREADS = 1 << 17  # about what a large GPU runs at once
FAN_IN = 64


def _macros(schedule: Schedule) -> dict[str, int | str]:
    problem = schedule.problem
    return type_macros(problem.inputs["input"].dtype) | {"PADDING_MODE": problem.padding_mode.name}


def _weight_for(schedule: Schedule, tile: Tile | None) -> Operand:
    """Tiles read a dense weight, with neighbouring threads' values side by side in channels-last."""
    weight = schedule.operand("weight")
    dense = dense_volume(weight.spec.shape, weight.spec.dtype, channels_last=False)
    if tile is None or (not tile.channels_last and weight.spec == dense):
        return weight
    copy = schedule.add_scratch(weight.spec.shape, weight.spec.dtype, tile.channels_last)
    schedule.add_fold(weight, copy)
    return copy


def _add_step(
    schedule: Schedule,
    files: Sequence[str],
    macros: Mapping[str, int | str],
    axes: Sequence[Axis],
    tile: Tile | None,
    threads: Grid,
    operands: Sequence[Operand],
    cells: Sequence[int] = UNIT,
) -> None:
    """Its operands start with the convolution's input and output, or their gradients."""
    fine, coarse, *others = operands
    multiplier = coarse.spec.shape[1] // fine.spec.shape[1]
    if tile:
        launch = tile_launch(
            files,
            macros,
            tile,
            axes,
            threads,
            schedule.alignments,
            fine=fine,
            coarse=[coarse],
            others=others,
            cells=cells,
            multiplier=multiplier,
        )
    else:
        launch = Launch(files, macros, operands, threads, cells=cells, axes=axes, multiplier=multiplier)
    schedule.steps.append(launch)


def schedule_conv(schedule: Schedule) -> None:
    input, output, bias = map(schedule.operand, ("input", "output", "bias"))
    shape = output.spec.shape
    tile = schedule.tile(CONVOLUTION, schedule.problem.axes, input, multiplier=shape[1] // input.spec.shape[1])
    threads = tile_grid(tile, shape[:2], shape[2:]) if tile else Grid(shape, input.is_channels_last)
    operands = [input, output, _weight_for(schedule, tile), bias]
    files = ["reductions/weighted_sum.cuh", "window.cu"]
    _add_step(schedule, files, _macros(schedule), schedule.problem.axes, tile, threads, operands)


def schedule_conv_backward(schedule: Schedule) -> None:
    gradient, result = map(schedule.operand, ("grad_output", "grad_input"))
    axes, multiplier = schedule.problem.axes, gradient.spec.shape[1] // result.spec.shape[1]
    if schedule.problem.padding_mode:
        shape = (*result.spec.shape[:2], *(axis.size for axis in unpadded(axes)))
        padded = schedule.add_scratch(shape, sum_dtype(result.spec.dtype), result.is_channels_last)
        _input_gradient(schedule, unpadded(axes), gradient, padded, multiplier)
        schedule.steps.append(Launch(["unpad.cu"], _macros(schedule), [padded, result], each_cell(result), axes=axes))
    else:
        _input_gradient(schedule, axes, gradient, result, multiplier)
    _weight_gradient(schedule, gradient, multiplier)


def _input_gradient(
    schedule: Schedule, axes: Sequence[Axis], gradient: Operand, result: Operand, multiplier: int
) -> None:
    shape, tile = result.spec.shape, schedule.tile(INPUT_GRADIENT, axes, result, multiplier)
    strides_covered = [-(-axis.size // axis.stride) for axis in axes[1:]]
    threads = tile_grid(tile, shape[:2], (shape[2], *strides_covered)) if tile else each_cell(result)
    macros = type_macros(gradient.spec.dtype) | {"RESULT": result.spec.dtype.name}
    operands = [result, gradient, _weight_for(schedule, tile)]
    _add_step(schedule, ["input_gradient.cu"], macros, axes, tile, threads, operands)


def _weight_gradient(schedule: Schedule, gradient: Operand, multiplier: int) -> None:
    input, *results = map(schedule.operand, ("input", "grad_weight", "grad_bias"))
    (batch, channels, *outs), kernel = gradient.spec.shape, results[0].spec.shape[2:]
    threads_of_a_part: Sequence[int]
    if tile := schedule.tile(WEIGHT_GRADIENT, schedule.problem.axes, input, multiplier):
        cells = tile_grid(tile, (batch, tile.lanes), outs).shape
        threads_of_a_part = (channels // tile.lanes, kernel[0], kernel[1] // tile.band)
    else:
        cells, threads_of_a_part = (batch, 1, *outs), (channels, *kernel)
    parts = min(math.prod(cells), -(-REDUCTION_THREADS // math.prod(threads_of_a_part)))
    dtype = sum_dtype(input.spec.dtype)
    sums = [schedule.add_scratch((parts, *result.spec.shape[1:]), dtype, channels_last=True) for result in results]
    threads = Grid((1, *threads_of_a_part, parts) if tile else (parts, *threads_of_a_part), input.is_channels_last)
    operands = [input, gradient, *sums]
    _add_step(
        schedule, ["weight_gradient.cu"], _macros(schedule), schedule.problem.axes, tile, threads, operands, cells
    )
    for partial, result in zip(sums, results, strict=True):
        while (count := partial.spec.shape[0]) > FAN_IN:
            fewer = schedule.add_scratch((-(-count // FAN_IN), *partial.spec.shape[1:]), dtype, channels_last=True)
            schedule.add_fold(partial, fewer)
            partial = fewer
        schedule.add_fold(partial, result)
