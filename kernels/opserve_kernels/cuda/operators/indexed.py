"""This module schedules the operators that follow indices."""

import math
from collections.abc import Sequence

import numpy as np

from opserve_core.arrays.dtypes import bits_dtype, sum_dtype
from opserve_core.geometry.windows import Axis

from ..launches import Grid, Launch, Operand, each_cell, type_macros
from ..schedule import FLAG, LaunchSchedule
from ..tiles import ROUTING, tile_grid, tiled


def _guess_windows(sizes: Sequence[int], outs: Sequence[int]) -> list[list[Axis]]:
    """Return windows that may have made an unpooling's indices: side by side, then with one more cell each way."""
    strides = [max(1, (2 * size + out) // (2 * out)) for size, out in zip(sizes, outs, strict=True)]
    return [
        [
            Axis(size, stride + 2 * halo * (size > 1), stride, before=halo * (size > 1), out=out)
            for size, stride, out in zip(sizes, strides, outs, strict=True)
        ]
        for halo in (0, 1)
    ]


def _route_shortcut(
    schedule: LaunchSchedule, axes: Sequence[Axis], values: Operand, target: Operand, *, add: bool
) -> None:
    if tile := schedule.tile(ROUTING, axes, target):
        indices = schedule.operand("indices")
        dtype = values.spec.dtype if add else bits_dtype(values.spec.dtype)
        macros = {**type_macros(dtype, indices.spec.dtype), "ADD": int(add)}
        # The threads cover every target cell, to write it, and every window, to check its index.
        depth, *windows = (max(axis.out, -(-axis.size // axis.stride)) for axis in axes)
        threads = tile_grid(tile, target.spec.shape[:2], (depth * axes[0].stride, *windows))
        launch = Launch("route.cu", macros, [target, values, indices, FLAG], threads, axes)
        schedule.shortcuts.append(tiled(launch, tile, schedule.alignments))


def schedule_pool_backward(schedule: LaunchSchedule) -> None:
    gradient, indices, result = map(schedule.operand, ("grad_output", "indices", "grad_input"))
    axes, shape, channels_last = schedule.problem.axes, result.spec.shape, result.is_channels_last
    _route_shortcut(schedule, axes, gradient, result, add=True)
    sums = schedule.add_scratch(shape, sum_dtype(result.spec.dtype), channels_last)
    schedule.zeroed.add(sums.name)
    block_sizes = [-(-axis.extent // axis.parts) for axis in axes]
    blocks = [-(-axis.size // cells) for axis, cells in zip(axes, block_sizes, strict=True)]
    threads = Grid((*shape[:2], *blocks), channels_last)
    macros, operands = type_macros(result.spec.dtype, indices.spec.dtype), [sums, gradient, indices, FLAG]
    schedule.add_step(Launch("pool_backward.cu", macros, operands, threads, axes, cells=(1, 1, *shape[2:])))
    schedule.add_fold(sums, result)


def schedule_unpool(schedule: LaunchSchedule) -> None:
    input, indices, output = map(schedule.operand, ("input", "indices", "output"))
    for axes in _guess_windows(output.spec.shape[2:], input.spec.shape[2:]):
        _route_shortcut(schedule, axes, input, output, add=False)
    claim_dtype = np.dtype("uint32" if math.prod(input.spec.shape[2:]) < 2**32 else "uint64")
    claims = schedule.add_scratch(output.spec.shape, claim_dtype, output.is_channels_last)
    schedule.zeroed.add(claims.name)
    macros, cells = type_macros(claim_dtype, indices.spec.dtype), (1, 1, *output.spec.shape[2:])
    schedule.add_step(Launch("claim.cu", macros, [indices, claims, FLAG], each_cell(indices), cells=cells))
    _gather(schedule, input, claims, output, claimed=True)


def schedule_unpool_backward(schedule: LaunchSchedule) -> None:
    gradient, indices, result = map(schedule.operand, ("grad_output", "indices", "grad_input"))
    _gather(schedule, gradient, indices, result, claimed=False)


def _gather(schedule: LaunchSchedule, source: Operand, indices: Operand, target: Operand, *, claimed: bool) -> None:
    macros = {**type_macros(bits_dtype(source.spec.dtype), indices.spec.dtype), "CLAIMED": int(claimed)}
    operands, cells = [source, indices, target, FLAG], (1, 1, *source.spec.shape[2:])
    schedule.add_step(Launch("gather.cu", macros, operands, each_cell(target), cells=cells))
