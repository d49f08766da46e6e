"""This module schedules the one kernel that does every step of arithmetic."""

from typing import NamedTuple

import numpy as np

from opserve_core.arrays.dtypes import ALL_DTYPES, BOOL
from opserve_core.operators.operands import Operation

from ..launches import ABSENT, Grid, Launch, type_macros
from ..schedule import FLAG, LaunchSchedule

_ROLES = ("input", "other", "condition", "output")


class _Fields(NamedTuple):
    operation: int
    uses_floats: int
    input_type: int
    other_type: int
    output_type: int
    input_number: int
    other_number: int
    condition_number: int


def schedule_arithmetic(schedule: LaunchSchedule) -> None:
    problem = schedule.problem
    assert problem.arithmetic
    operation, numbers, float_dtype = problem.arithmetic
    dtypes = {role: each.dtype for role, each in {**problem.inputs, **problem.outputs, **numbers}.items()}
    fields = _Fields(
        list(Operation).index(operation),
        int(float_dtype is not None),
        *(ALL_DTYPES.index(dtypes.get(role, BOOL)) for role in ("input", "other", "output")),
        *(int.from_bytes(np.array(numbers.get(role, 0)).tobytes(), "little") for role in _ROLES[:3]),
    )
    operands = [*map(schedule.operand, _ROLES), FLAG if problem.refuses_nan else ABSENT]
    threads = Grid(problem.outputs["output"].shape)
    schedule.add_step(Launch("arithmetic.cu", type_macros(np.dtype("uint8")), operands, threads, own_fields=fields))
