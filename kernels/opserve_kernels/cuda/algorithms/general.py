"""The general algorithm gives each result a thread of its own. It takes any problem."""

import struct
from collections.abc import Mapping
from dataclasses import replace

from opserve_core.operators.problem import Problem
from opserve_core.statistics.ranks import Quantile

from ..operators import SCHEDULERS
from ..operators.pooling import MOST_SCANNED_TAPS, axes_over_cells, merges_boxes, pools, real_taps, start_pooling
from ..schedule import LaunchSchedule

# A few long scans leave most of a GPU idle, and many make the threads of a warp read far apart. This factor leaves
# large boxes to the pyramid. It does not apply to the windows that only this algorithm takes.
LARGE_BOX_PENALTY = 32


def _scans(problem: Problem, taps: int) -> int:
    """Return the most times that a thread goes over its window."""
    if problem.is_separable:
        return 1
    bits = 8 * problem.inputs["input"].dtype.itemsize
    return bits + 2 if isinstance(problem.statistic, Quantile) else min(taps, 1 << bits) + 1


def general(problem: Problem, alignments: Mapping[str, int]) -> LaunchSchedule:
    schedule = LaunchSchedule(problem, alignments)
    if not pools(problem):
        SCHEDULERS[problem.family](schedule)
        return schedule
    pooling = start_pooling(schedule)
    if isinstance(problem.statistic, Quantile):  # An argument is a word of 64 bits, so q goes as its bits.
        pooling = replace(pooling, own_fields=struct.unpack("Q", struct.pack("d", problem.statistic.q)))
    schedule.add_step(pooling)
    taps = real_taps(axes_over_cells(problem, pooling.axes))
    if problem.footprint is not None:  # A footprint's whole box is scanned.
        taps = problem.footprint.size
        schedule.cost = problem.outputs["output"].size * taps
    scans = _scans(problem, taps)
    schedule.cost *= LARGE_BOX_PENALTY if merges_boxes(problem) and taps > MOST_SCANNED_TAPS else scans
    schedule.serial_reads = taps * scans
    return schedule
