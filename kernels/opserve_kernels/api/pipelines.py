"""This module has the pipelines that run in this process."""

from collections.abc import Mapping
from typing import Any

from numpy.typing import NDArray

from opserve_core.arrays.specs import Layout
from opserve_core.arrays.targets import Target
from opserve_core.devices import Device
from opserve_core.graph import Graph
from opserve_core.graph.pipelines import BasePipeline
from opserve_core.operators.functions import one_or_tuple

from .arrays import as_source
from .executor import graph_key, run_graph, with_plain_footprints


class InProcessPipeline(BasePipeline[NDArray[Any], tuple[NDArray[Any], ...]]):
    """`pipeline()` makes one. Each operator's method adds a step, and nothing is computed until `run`."""

    def _check_array(self, value: object, field: str) -> None:
        as_source(value, field)

    def _run_graph(self, graph: Graph, arrays: Mapping[str, Any], targets: Mapping[str, Target]) -> Any:
        graph = with_plain_footprints(graph)
        results = run_graph(graph, arrays, targets, graph_key(graph))
        return one_or_tuple([results[name] for name in graph.outputs])


def pipeline(
    *, device: Device = None, output_layout: Layout | None = None, data_format: str | None = None
) -> InProcessPipeline:
    """Start a chain of operators, whose intermediate results stay on the device and are freed after their last use."""
    return InProcessPipeline(device, output_layout, data_format)
