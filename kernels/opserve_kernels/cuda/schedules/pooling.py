"""Pooling, with any reduction, and the gradient of an average."""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from opserve_core.dtypes import FLOAT_DTYPES
from opserve_core.problem import Problem
from opserve_kernels.lowering.average_gradient import gradient_as_pooling

from ..launches import ABSENT, Grid, Launch, Operand, each_cell, type_macros
from .pyramids import add_pyramids, needs_pyramids
from .schedule import Schedule
from .tiles import POOLING, tile_grid, tile_launch


class Reduction(NamedTuple):
    files: tuple[str, ...]
    macros: Mapping[str, int]
    is_sum: bool = False


MAXIMUM = Reduction(("reductions/extreme.cuh",), {"MINIMUM": 0})
MINIMUM = Reduction(("reductions/extreme.cuh",), {"MINIMUM": 1})
MEAN = Reduction(("divisor.cuh", "reductions/mean.cuh"), {}, is_sum=True)


def _add_pooling(
    schedule: Schedule, reduction: Reduction, pooling: Problem, input: Operand, output: Operand, indices: Operand
) -> None:
    axes, attributes, shape = pooling.axes, pooling.divisor, output.spec.shape
    files = [*reduction.files, "window.cu"]
    macros = type_macros(input.spec.dtype, indices.spec.dtype) | dict(reduction.macros)
    if tile := schedule.tile(POOLING, axes, input):
        macros |= {"INDEXED": int(indices is not ABSENT)}
        threads = tile_grid(tile, shape[:2], shape[2:])
        launch = tile_launch(
            files,
            macros,
            tile,
            axes,
            threads,
            schedule.alignments,
            fine=input,
            coarse=[output, indices],
            attributes=attributes,
        )
    elif needs_pyramids(axes):
        dtype = input.spec.dtype
        state_dtype = np.dtype("float64" if dtype in FLOAT_DTYPES else "int64") if reduction.is_sum else dtype
        add_pyramids(schedule, reduction.files, macros, state_dtype, pooling, [input, output, indices])
        return
    else:
        threads = Grid(shape, input.is_channels_last)
        launch = Launch(files, macros, [input, output, indices], threads, axes=axes, attributes=attributes)
    schedule.steps.append(launch)


def schedule_pooling(reduction: Reduction, schedule: Schedule) -> None:
    _add_pooling(schedule, reduction, schedule.problem, *map(schedule.operand, ("input", "output", "indices")))


def schedule_average_backward(schedule: Schedule) -> None:
    problem = schedule.problem
    gradient, result = source, target = schedule.operand("grad_output"), schedule.operand("grad_input")
    pooling, reads_shares, writes_copy = gradient_as_pooling(problem)
    if reads_shares:
        source = schedule.add_scratch_like(pooling.inputs["input"])
        files, operands = ["divisor.cuh", "share.cu"], [gradient, source]
        macros, threads = type_macros(gradient.spec.dtype), each_cell(source)
        schedule.steps.append(Launch(files, macros, operands, threads, axes=problem.axes, attributes=problem.divisor))
    if writes_copy:
        target = schedule.add_scratch_like(pooling.outputs["output"])
    _add_pooling(schedule, MEAN, pooling, source, target, ABSENT)
    if writes_copy:
        schedule.add_fold(target, result)
