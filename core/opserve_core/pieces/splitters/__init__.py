"""A splitter knows which cells of the inputs a box of the results needs, and makes the piece that computes that box.

A single call is cut with exactly the cells that its windows need, by `windows`, `adaptive`, `unpooling` or `planes`.
Any other graph is cut by `overlapping`, whose pieces compute a margin that is then discarded.
"""

from opserve_core.geometry.windows import is_uneven
from opserve_core.graph import CheckedGraph, Graph
from opserve_core.operators.problem import Family

from .adaptive import AdaptiveSplitter
from .base import Splitter
from .overlapping import OverlappingSplitter
from .planes import PlaneSplitter
from .unpooling import UnpoolSplitter
from .windows import WindowSplitter


def splitter_for(graph: Graph, checked: CheckedGraph) -> Splitter:
    """Return the splitter for a graph, of which `checked` is the checked form."""
    problem = checked.steps[0].problem
    if graph.is_call:
        if problem.family.is_gradient:
            return PlaneSplitter(graph, checked)
        if problem.family is Family.UNPOOLING:
            return UnpoolSplitter(graph, checked)
        # Keeping holes needs a result as long as its input, which a piece with an exact halo does not have.
        keeps_holes = problem.missing is not None and problem.missing.keeps_holes
        if problem.family in (Family.POOLING, Family.CONVOLUTION) and not keeps_holes:
            return AdaptiveSplitter(graph, checked) if is_uneven(problem.axes) else WindowSplitter(graph, checked)
    return OverlappingSplitter(graph, checked)
