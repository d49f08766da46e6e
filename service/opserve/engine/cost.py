"""This module counts costs in one unit, work: about a nanosecond on one thread, as the kernels count it.

A task's work alone says whether it runs on the event loop, on a light worker or on a heavy one.
"""

from collections.abc import Sequence
from typing import NamedTuple

from opserve_core.limits import BYTES_PER_WORK
from opserve_core.operators.problem import Problem
from opserve_kernels.api import Program, Variant

MOST_INLINE_WORK = 1 << 17  # Handing a task to a thread costs about this much.
MOST_LIGHT_WORK = 1 << 23
GPU_WORK_PER_SECOND = 10**9  # On a GPU, a unit is an estimated nanosecond of the whole device.
MOST_GPU_STEP_WORK = GPU_WORK_PER_SECOND  # A kernel cannot be stopped, so no step may run for more than a second.

WORK_TO_RUN_A_PASS = 1 << 15  # This is the Python around one call of a kernel.
WORK_TO_PLAN_A_PASS = 1 << 16
WORK_TO_CHECK_A_STEP = 1 << 17
WORK_TO_CHECK_A_TENSOR = 1 << 14
WORK_PER_FOOTPRINT_CELL = 1 << 4  # A cell costs this to make and check, and the same again to plan for.
WORK_PER_LIST_ITEM = 1 << 7  # This holds for the lists of requests and of replies.
WORK_PER_TEXT_BYTE = 1 << 3  # This is for each byte that a parser reads.


class TooExpensive(Exception):
    """A task has found that it takes at least `work`, which is more than is allowed where it runs."""

    def __init__(self, work: int) -> None:
        self.work = work


class Allowance(NamedTuple):
    """An allowance limits a task whose cost shows only as it runs. The task must be safe to start again."""

    most_work: int

    def require(self, work: int) -> None:
        if work > self.most_work:
            raise TooExpensive(work)


INLINE = Allowance(MOST_INLINE_WORK)


class Cost(NamedTuple):
    """This is what one job costs on one device."""

    work: int
    work_of_steps: Sequence[int]
    scratch_bytes: int
    variants: Sequence[Variant]  # The job needs these kernels, and waits for the compiler if one is missing.


def least_work(problem: Problem, scratch_bytes: int = 0) -> int:
    """Return the work of touching a problem's memory. A broadcast tensor counts at its full size."""
    touched = sum(spec.nbytes for spec in problem.inputs.values()) + problem.output_bytes + scratch_bytes
    return touched // BYTES_PER_WORK


def work_of(problem: Problem, program: Program) -> int:
    """Return the work of a program's arithmetic or of its memory, whichever is more."""
    return max(program.cost, least_work(problem, program.scratch_bytes))


def cost_of(problems: Sequence[Problem], programs: Sequence[Program]) -> Cost:
    of_steps = list(map(work_of, problems, programs))
    further_passes = sum(program.passes for program in programs) - 1  # Every request has one pass.
    work = max(sum(of_steps), further_passes * WORK_TO_RUN_A_PASS)
    variants = dict.fromkeys(variant for program in programs for variant in program.variants)
    return Cost(work, of_steps, max(program.scratch_bytes for program in programs), list(variants))
