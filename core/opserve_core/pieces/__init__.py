"""Cutting a call into smaller calls of the same operator, whose results together are the whole call's.

A `Splitter` knows the geometry, `sizing` chooses how large the pieces are, and `storage` reads and writes them.
"""

from collections.abc import Mapping
from typing import Any

from opserve_core.operators.problem import Problem

from .adaptive import AdaptiveSplitter
from .planes import PlaneSplitter
from .unpooling import UnpoolSplitter
from .windows import WindowSplitter


def splitter_for(problem: Problem, options: Mapping[str, Any]) -> PlaneSplitter:
    """`options` are the call's fields that are not tensors."""
    if problem.family.is_gradient:
        return PlaneSplitter(problem, options)
    if not problem.family.has_window:
        return UnpoolSplitter(problem, options)
    is_uneven = any(axis.parts > 1 for axis in problem.axes)
    return AdaptiveSplitter(problem, options) if is_uneven else WindowSplitter(problem, options)
