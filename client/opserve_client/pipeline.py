"""This module has the pipelines that run on a service, where their intermediate results stay."""

from collections.abc import Callable, Mapping
from typing import Any, TypeVar

from opserve_core.arrays.specs import Layout
from opserve_core.arrays.targets import Target
from opserve_core.devices import Device
from opserve_core.errors import ArgumentError
from opserve_core.graph import Graph
from opserve_core.graph.pipelines import BasePipeline, Ref

from ._arrays import view_of
from .errors import invalid

__all__ = ["Pipeline", "Ref"]

_One = TypeVar("_One")
_Several = TypeVar("_Several")


class Pipeline(BasePipeline[_One, _Several]):
    """A client's `pipeline` method makes one. Each operator's method adds a step, and nothing is sent until `run`."""

    def __init__(
        self,
        send: Callable[[Graph, Mapping[str, Any], Mapping[str, Target]], Any],
        device: Device,
        output_layout: Layout | None,
        data_format: str | None,
    ) -> None:
        super().__init__(device, output_layout, data_format)
        self._send = send

    def _check_array(self, value: object, field: str) -> None:
        view_of(value, field)

    def _run_graph(self, graph: Graph, arrays: Mapping[str, Any], targets: Mapping[str, Target]) -> Any:
        return self._send(graph, arrays, targets)

    def _argument_error(self, message: str, field: str | None) -> ArgumentError:
        return invalid(message, field)
