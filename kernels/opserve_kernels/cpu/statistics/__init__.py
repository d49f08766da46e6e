"""Each statistic has a file here, under the name that its definition gives. None of them knows an algorithm.

One that merges is a `base.Statistic`, and one that needs its whole window in order a `ranked.Ranked`.
"""

import importlib
import pkgutil
from typing import Any

from opserve_core.operators.problem import Problem

from .base import Statistic
from .gaps import Gaps
from .ranked import Ranked

_KINDS: dict[str, Any] = {
    name: getattr(importlib.import_module(f"{__name__}.{name}"), name.title(), None)
    for _, name, _ in pkgutil.iter_modules(__path__)
}


def statistic_of(problem: Problem) -> Statistic | Ranked | None:
    if not (problem.pooled_statistic and (kind := _KINDS.get(problem.pooled_statistic.name))):
        return None
    statistic: Statistic | Ranked = kind.of(problem)
    return Gaps.around(statistic, problem) if problem.missing and isinstance(statistic, Statistic) else statistic


def statistic_over_boxes(problem: Problem) -> Statistic | None:
    """Return the statistic if it merges, and its windows have no footprint and no padding mode."""
    statistic = statistic_of(problem)
    is_plain = problem.footprint is None and not problem.padding_mode
    return statistic if is_plain and isinstance(statistic, Statistic) else None
