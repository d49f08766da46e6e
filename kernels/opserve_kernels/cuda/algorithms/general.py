"""One thread for each result. It takes any problem."""

from collections.abc import Mapping

from opserve_core.operators.problem import Problem
from opserve_core.statistics.ranks import Quantile

from ..operators import SCHEDULERS
from ..operators.pooling import MOST_SCANNED_TAPS, axes_over_cells, pools, real_taps, start_pooling
from ..schedule import LaunchSchedule

LONG_SCAN_SLOWDOWN = 32  # a few long scans leave most of a GPU idle, and many make a warp's threads read far apart


def _scans(problem: Problem, taps: int) -> int:
    """The most times that a thread goes over its window."""
    if problem.is_separable:
        return 1
    bits = 8 * problem.inputs["input"].dtype.itemsize
    return bits + 2 if isinstance(problem.statistic, Quantile) else min(taps, 1 << bits) + 1


def general(problem: Problem, alignments: Mapping[str, int]) -> LaunchSchedule:
    schedule = LaunchSchedule(problem, alignments)
    if not pools(problem):
        SCHEDULERS[problem.family](schedule)
        return schedule
    schedule.add_step(pooling := start_pooling(schedule))
    taps = real_taps(axes_over_cells(problem, pooling.axes))
    if problem.footprint is not None:  # its whole box is scanned
        taps = problem.footprint.size
        schedule.cost = problem.outputs["output"].size * taps
    schedule.cost *= max(_scans(problem, taps), LONG_SCAN_SLOWDOWN if taps > MOST_SCANNED_TAPS else 1)
    return schedule
