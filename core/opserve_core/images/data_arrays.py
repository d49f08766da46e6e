"""This module runs a graph on xarray's arrays: an executor gets plain tensors, and its caller gets labelled results."""

import sys
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from opserve_core.arrays.targets import Target
from opserve_core.graph import Graph
from opserve_core.operators.problem import is_parameter

from .image import Image
from .labelled import data_array_for, image_in_memory, is_data_array
from .lazy import LazyArray, transposed
from .planning import plan_graph


def has_data_array(given: Mapping[str, Any]) -> bool:
    return "xarray" in sys.modules and any(map(is_data_array, given.values()))


class LabelledGraph:
    """A labelled graph has what an executor is to run, for a caller's graph of which some inputs are `DataArray`s.

    `as_source` is given each other input and its name, and returns an array that the executor can read.
    """

    def __init__(
        self,
        graph: Graph,
        given: Mapping[str, Any],
        targets: Mapping[str, Target],
        as_source: Callable[[Any, str], Any],
    ) -> None:
        images = {
            name: image_in_memory(value, name) if is_data_array(value) else Image(as_source(value, name))
            for name, value in given.items()
        }
        self._given, self._callers_targets, self._plan = given, targets, plan_graph(graph, images)
        self.graph, self.arrays = self._plan.graph, self._plan.arrays
        self.targets = {}
        for name, (field, array) in targets.items():
            result = self._plan.results[name]
            array = (
                result.target(array, result.unpacked) if result.encoding.packing else transposed(array, result.order)
            )
            self.targets[result.tensors[0]] = Target(field, array)

    def results(self, outputs: Mapping[str, Any]) -> dict[str, Any]:
        """Return the caller's outputs by name, given those of the graph that was run."""
        found = {}
        for name, result in self._plan.results.items():
            if name in self._callers_targets:
                found[name] = self._callers_targets[name].array
                continue
            cells = result.image(outputs).cells_as(result.unpacked)
            found[name] = cells = np.asarray(cells) if isinstance(cells, LazyArray) else cells
            if is_data_array(array := self._given[result.source]) and not is_parameter(name):
                found[name] = data_array_for(array, self._plan.images[result.source], result, cells)
                if name.endswith("indices"):  # They are places, which have none of the cells' units.
                    found[name].name, found[name].attrs = "indices", {}
        return found
