"""This module schedules the kernel that finds holes or marks them."""

from opserve_core.operators.problem import Family

from ..launches import Launch, each_cell, type_macros
from ..schedule import LaunchSchedule


def schedule_holes(schedule: LaunchSchedule) -> None:
    input, output, indices = operands = list(map(schedule.operand, ("input", "output", "indices")))
    missing, finds = schedule.problem.missing, schedule.problem.family is Family.HOLE_FINDING
    assert missing
    macros = type_macros(input.spec.dtype, indices.spec.dtype, output.spec.dtype)
    macros |= {"FINDS": int(finds), "KEEPS_HOLES": int(missing.keeps_holes)}
    multiplier = output.spec.shape[1] // input.spec.shape[1]
    schedule.add_step(Launch("holes.cu", macros, operands, each_cell(output), multiplier=multiplier, missing=missing))
