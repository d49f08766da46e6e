"""This module schedules convolution, and its gradients."""

import math
from collections.abc import Sequence

from opserve_core.arrays.dtypes import sum_dtype
from opserve_core.arrays.specs import dense_volume
from opserve_core.geometry.windows import Axis, unpadded

from ..launches import Grid, Launch, Operand, each_cell, type_macros
from ..schedule import LaunchSchedule
from ..tiles import CONVOLUTION, INPUT_GRADIENT, WEIGHT_GRADIENT, ThreadTile, tile_grid

# A weight gradient is summed in parts, and the parts in a tree. Both depend on the shapes alone, so the order is fixed.
REDUCTION_THREADS = 1 << 17  # A large GPU runs about this many at once.
FAN_IN = 64


def _macros(schedule: LaunchSchedule) -> dict[str, int | str]:
    problem = schedule.problem
    dtype = problem.inputs["input"].dtype
    return type_macros(dtype, result=problem.converts_to) | {
        "WIDE": sum_dtype(dtype).name,
        "PADDING_MODE": problem.padding_mode.name,
    }


def _weight_for(schedule: LaunchSchedule, tile: ThreadTile | None) -> Operand:
    """Return the weight as a tile reads it: dense, with neighbouring threads' values side by side in channels-last."""
    weight = schedule.operand("weight")
    dense = dense_volume(weight.spec.shape, weight.spec.dtype, channels_last=False)
    if tile is None or (not tile.channels_last and weight.spec == dense):
        return weight
    copy = schedule.add_scratch(weight.spec.shape, weight.spec.dtype, tile.channels_last)
    schedule.add_fold(weight, copy)
    return copy


def schedule_conv(schedule: LaunchSchedule) -> None:
    input, output, bias = map(schedule.operand, ("input", "output", "bias"))
    shape, axes = output.spec.shape, schedule.problem.axes
    multiplier = shape[1] // input.spec.shape[1]
    tile = schedule.tile(CONVOLUTION, axes, input, multiplier)
    threads = tile_grid(tile, shape[:2], shape[2:]) if tile else Grid(shape, input.is_channels_last)
    operands = [input, output, _weight_for(schedule, tile), bias]
    macros = _macros(schedule) | {"CONVERTS": int(schedule.problem.converts_to is not None)}
    schedule.add_step(Launch("convolution.cu", macros, operands, threads, axes, multiplier=multiplier), tile)


def schedule_conv_backward(schedule: LaunchSchedule) -> None:
    gradient, result = map(schedule.operand, ("grad_output", "grad_input"))
    axes = schedule.problem.axes
    if schedule.problem.padding_mode:
        shape = (*result.spec.shape[:2], *(axis.size for axis in unpadded(axes)))
        padded = schedule.add_scratch(shape, sum_dtype(result.spec.dtype), result.is_channels_last)
        _input_gradient(schedule, unpadded(axes), gradient, padded)
        schedule.add_step(Launch("unpad.cu", _macros(schedule), [padded, result], each_cell(result), axes))
        schedule.cost += (padded.spec.size - result.spec.size) * schedule.problem.inputs["weight"].size // shape[1]
    else:
        _input_gradient(schedule, axes, gradient, result)
    _weight_gradient(schedule, gradient)


def _input_gradient(schedule: LaunchSchedule, axes: Sequence[Axis], gradient: Operand, result: Operand) -> None:
    multiplier = gradient.spec.shape[1] // result.spec.shape[1]
    shape, tile = result.spec.shape, schedule.tile(INPUT_GRADIENT, axes, result, multiplier)
    strides_covered = [-(-axis.size // axis.stride) for axis in axes[1:]]
    threads = tile_grid(tile, shape[:2], (shape[2], *strides_covered)) if tile else each_cell(result)
    macros = type_macros(gradient.spec.dtype, result=result.spec.dtype)
    operands = [result, gradient, _weight_for(schedule, tile)]
    schedule.add_step(Launch("input_gradient.cu", macros, operands, threads, axes, multiplier=multiplier), tile)


def _weight_gradient(schedule: LaunchSchedule, gradient: Operand) -> None:
    input, *results = map(schedule.operand, ("input", "grad_weight", "grad_bias"))
    (batch, channels, *outs), kernel = gradient.spec.shape, results[0].spec.shape[2:]
    axes, multiplier = schedule.problem.axes, channels // input.spec.shape[1]
    threads_of_a_part: Sequence[int]
    if tile := schedule.tile(WEIGHT_GRADIENT, axes, input, multiplier):
        cells = tile_grid(tile, (batch, tile.lanes), outs).shape
        threads_of_a_part = (channels // tile.lanes, kernel[0], kernel[1] // tile.band)
    else:
        cells, threads_of_a_part = (batch, 1, *outs), (channels, *kernel)
    parts = min(math.prod(cells), -(-REDUCTION_THREADS // math.prod(threads_of_a_part)))
    dtype = sum_dtype(input.spec.dtype)
    sums = [schedule.add_scratch((parts, *result.spec.shape[1:]), dtype, channels_last=True) for result in results]
    threads = Grid((1, *threads_of_a_part, parts) if tile else (parts, *threads_of_a_part), input.is_channels_last)
    operands = [input, gradient, *sums]
    schedule.add_step(Launch("weight_gradient.cu", _macros(schedule), operands, threads, axes, cells, multiplier), tile)
    for partial, result in zip(sums, results, strict=True):
        while (count := partial.spec.shape[0]) > FAN_IN:
            fewer = schedule.add_scratch((-(-count // FAN_IN), *partial.spec.shape[1:]), dtype, channels_last=True)
            schedule.add_fold(partial, fewer)
            partial = fewer
        schedule.add_fold(partial, result)
