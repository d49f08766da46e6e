"""This module estimates how long a schedule takes on a GPU.

The rates are cautious guesses for a small GPU. None has been measured.
"""

import math

from opserve_core.operators.problem import Family, Problem
from opserve_core.statistics.deviation import Deviation

from .schedule import LaunchSchedule

READS_PER_NANOSECOND = 50  # All the threads of a GPU read this many cells together.
NANOSECONDS_PER_SERIAL_READ = 50  # One thread takes this long for each cell, however idle the others are.
READS_PER_DEVIATION = 4  # Merging a cell into a deviation takes as long as this many reads, since float64 is slow.


def nanoseconds(schedule: LaunchSchedule) -> int:
    """Return the time for all of a schedule's reads, or for those of its busiest thread if that is longer."""
    serial_reads = max(schedule.serial_reads, _serial_reads(schedule.problem))
    reads = schedule.cost * (READS_PER_DEVIATION if isinstance(schedule.problem.statistic, Deviation) else 1)
    return max(reads // READS_PER_NANOSECOND, serial_reads * NANOSECONDS_PER_SERIAL_READ)


def _serial_reads(problem: Problem) -> int:
    """Return the most cells that one thread reads, in the families where that does not depend on the algorithm."""
    axes = problem.axes
    match problem.family:
        case Family.CONVOLUTION:
            return problem.taps_per_window
        case Family.CONVOLUTION_GRADIENT:
            filters_per_channel = problem.volume("grad_output").shape[1] // problem.volume("input").shape[1]
            # Under a padding mode, one cell may have to add up the gradients of all the padding.
            copies = math.prod(axis.before + 1 + axis.after for axis in axes) if problem.padding_mode else 0
            return filters_per_channel * problem.taps_per_window + copies
        case Family.EXTREME_GRADIENT:  # A thread goes through the windows that touch one window-sized block.
            return math.prod(min(axis.out, 2 * axis.extent // axis.stride + 1) for axis in axes)
        case _:
            return 0
