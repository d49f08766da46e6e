"""This module chooses the algorithm for a problem: the cheapest of those that apply."""

from collections.abc import Mapping

from opserve_core.operators.problem import Problem

from .algorithms.general import general
from .algorithms.pyramid import pyramid
from .algorithms.tile import tile
from .operators import SCHEDULERS
from .operators.pooling import pools
from .schedule import LaunchSchedule

ALGORITHMS = (tile, general, pyramid)  # Of equal costs, the first wins.


def has_kernels(problem: Problem) -> bool:
    return problem.family in SCHEDULERS or pools(problem)


def choose(
    problem: Problem, alignments: Mapping[str, int], specialise: bool, forced: str | None = None
) -> LaunchSchedule:
    """Return the cheapest schedule. A tile is compiled for its window, so it needs `specialise` unless it is forced."""
    offered = [algorithm for algorithm in ALGORITHMS if algorithm is not tile or specialise or forced == "tile"]
    schedules = {algorithm.__name__: found for algorithm in offered if (found := algorithm(problem, alignments))}
    return schedules[forced] if forced in schedules else min(schedules.values(), key=lambda schedule: schedule.cost)
