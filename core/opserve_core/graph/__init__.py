"""A graph is the work that a caller asks for: steps over named tensors. A single call is a graph of one step.

Every interface turns its arguments into a `Graph`. `check` gives it its inputs' shapes and types, and finds every
mistake that does not depend on the data. The `CheckedGraph` that results has one `Problem` for each step.
"""

from .checking import CheckedGraph, CheckedStep, check
from .steps import Graph, Step, step_label

__all__ = ["CheckedGraph", "CheckedStep", "Graph", "Step", "check", "step_label"]
