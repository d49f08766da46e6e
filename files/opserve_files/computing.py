"""This module hands a planned graph to the kernels of this process, or to a client."""

from collections.abc import Mapping
from typing import Any

from opserve_core.arrays.targets import Target
from opserve_core.images.planning import ImagePlan
from opserve_core.operators.functions import as_tuple


def compute(plan: ImagePlan, ops: Any, targets: Mapping[str, Any]) -> dict[str, Any]:
    """Return the graph's outputs by name. Those that have a target are written into it, piece by piece."""
    given = {name: Target("out", array) for name, array in targets.items()}
    outputs = ops.pipeline()._run_graph(plan.graph, plan.arrays, given)
    return dict(zip(plan.graph.outputs, as_tuple(outputs), strict=True))
