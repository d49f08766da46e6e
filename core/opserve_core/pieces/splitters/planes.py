"""This module cuts a single call between its planes, along the batch and the channels, as every operator allows."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

from opserve_core.arrays.specs import TensorSpec
from opserve_core.geometry.boxes import Box, shape_of, whole_box
from opserve_core.graph import CheckedGraph, Graph
from opserve_core.limits import BYTES_PER_WORK
from opserve_core.operators.problem import Family, is_parameter

from ..pieces import Piece
from .base import Size, Splitter, likely_taps


class PlaneSplitter(Splitter):
    """This splitter's `shape` is that of the call's first result, with the input's channels."""

    why_no_smaller = "a gradient is cut only between planes"

    def __init__(self, graph: Graph, checked: CheckedGraph) -> None:
        super().__init__(graph, checked)
        self.problem = problem = checked.steps[0].problem
        self.options, self.data_format = self.graph.steps[0].options, problem.data_format
        channels = self.data_format.channels((problem.inputs.get("input") or problem.inputs["grad_output"]).shape)
        result_shape = next(iter(problem.outputs.values())).shape
        self.shape = self.data_format.resized(result_shape, self.data_format.spatial_part(result_shape), channels)

    def call_with(self, **options: Any) -> Graph:
        """Return the graph of the same call with some other options."""
        return self.graph.with_options([{**self.options, **options}])

    def piece(self, box: Box) -> Piece:
        options = {}
        if "input_shape" in self.options:
            options["input_shape"] = list(shape_of(self.box_of("grad_input", box)))
        if self.problem.family is Family.UNPOOLING and "output_size" in self.options:
            options["output_size"] = list(shape_of(self.box_of("output", box)))
        reads = {name: [self.box_of(name, box)] for name in self.problem.inputs}
        writes = {name: self.box_of(name, box) for name in self.checked.outputs}
        return Piece(box, self.call_with(**options), reads, writes)

    def box_of(self, name: str, box: Box, spatial: Box | None = None) -> Box:
        """Return the planes of a tensor that belong to `box`: whole, or only their `spatial` part."""
        letters, shape = self.data_format.letters, self.checked.tensors[name].shape
        ranges = list(whole_box(shape))
        if "C" in letters:
            at = letters.index("C")
            own_axis = 0 if is_parameter(name) else at
            per_channel = shape[own_axis] // self.shape[at]
            ranges[own_axis] = range(box[at].start * per_channel, box[at].stop * per_channel)
        if is_parameter(name):
            return tuple(ranges)
        for at in self.data_format.batch:
            ranges[at] = box[at]
        return tuple(ranges) if spatial is None else self.data_format.with_spatial(ranges, spatial)

    def cuttable_axes(self, lengths: Sequence[int]) -> list[int]:
        axes = [at for at, letter in enumerate(self.data_format.letters) if letter in "NC" and lengths[at] > 1]
        # A weight's gradient is cut between channels first, because nothing then has to be added up afterwards.
        return axes[-1:] if any(map(is_parameter, self.problem.outputs)) else axes

    def _largest_box(self, name: str, lengths: Sequence[int]) -> Box:
        return self.box_of(name, whole_box(lengths))

    def size(self, lengths: Sequence[int]) -> Size:
        cells = {name: math.prod(shape_of(self._largest_box(name, lengths))) for name in self.checked.tensors}

        def bytes_of(specs: Mapping[str, TensorSpec]) -> int:
            return sum(cells[name] * spec.dtype.itemsize for name, spec in specs.items())

        input_bytes, output_bytes = bytes_of(self.problem.inputs), bytes_of(self.problem.outputs)
        memory_work = (input_bytes + output_bytes) // BYTES_PER_WORK
        taps = likely_taps(self.problem, math.prod(lengths) / max(1, math.prod(self.shape)), max(cells.values()))
        return Size(input_bytes, output_bytes, max(taps, memory_work), memory_work)
