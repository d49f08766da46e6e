"""One thread for each result. It takes any problem."""

from collections.abc import Mapping

from opserve_core.problem import Problem

from ..operators import SCHEDULERS
from ..operators.pooling import MOST_SCANNED_TAPS, pools, real_taps, start_pooling
from ..schedule import Schedule

LONG_SCAN_SLOWDOWN = 32  # a few long scans leave most of a GPU idle, and many make a warp's threads read far apart


def general(problem: Problem, alignments: Mapping[str, int]) -> Schedule:
    schedule = Schedule(problem, alignments)
    if not pools(problem):
        SCHEDULERS[problem.definition](schedule)
        return schedule
    schedule.add_step(pooling := start_pooling(schedule))
    if real_taps(pooling.axes) > MOST_SCANNED_TAPS:
        schedule.cost *= LONG_SCAN_SLOWDOWN
    return schedule
