"""A file for each statistic, under the name that its definition gives. None of them knows an algorithm."""

import importlib
import pkgutil

from opserve_core.problem import Problem

from .base import Statistic

_KINDS: dict[str | None, type[Statistic]] = {
    name: getattr(importlib.import_module(f"{__name__}.{name}"), name.title())
    for _, name, _ in pkgutil.iter_modules(__path__)
    if name != "base"
}


def statistic_of(problem: Problem) -> Statistic | None:
    kind = _KINDS.get(problem.definition.statistic)
    return kind.of(problem) if kind else None
