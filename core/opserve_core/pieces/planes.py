"""Cuts between planes, along the batch and the channels, which every operator allows."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

from opserve_core.arrays.specs import TensorSpec
from opserve_core.geometry.boxes import Box, shape_of, whole_box
from opserve_core.limits import BYTES_PER_WORK
from opserve_core.operators.problem import Problem, is_parameter

from .pieces import Piece, Size, Splitter

TAPS_PER_STEP = 64  # more than compiled pooling takes to move a box by a cell, or to take a cell into a median


class PlaneSplitter(Splitter):
    """Its `shape` has the data format's axes: the outputs, with the input's channels."""

    why_no_smaller = "a gradient is cut only between planes"

    def __init__(self, problem: Problem, options: Mapping[str, Any]) -> None:
        self.problem, self.options, self.data_format = problem, options, problem.data_format
        self.outputs, self._specs = problem.outputs, {**problem.inputs, **problem.outputs}
        channels = self.data_format.channels((problem.inputs.get("input") or problem.inputs["grad_output"]).shape)
        result_shape = next(iter(problem.outputs.values())).shape
        self.shape = self.data_format.resized(result_shape, self.data_format.spatial_part(result_shape), channels)

    def piece(self, box: Box) -> Piece:
        options = dict(self.options)
        writes = {name: self.box_of(name, box) for name in self.problem.outputs}
        if "input_shape" in options:
            options["input_shape"] = list(shape_of(writes["grad_input"]))
        if self.problem.family.indices_point_into == "output" and options.get("output_size") is not None:
            options["output_size"] = list(shape_of(writes["output"]))
        return Piece(box, options, {name: [self.box_of(name, box)] for name in self.problem.inputs}, writes)

    def box_of(self, name: str, box: Box, spatial: Box | None = None) -> Box:
        """A tensor's planes that belong to `box`: whole, or their `spatial` part."""
        letters, shape = self.data_format.letters, self._specs[name].shape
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
        # Between channels, nothing needs to be added up afterwards.
        return axes[-1:] if any(map(is_parameter, self.problem.outputs)) else axes

    def _largest_box(self, name: str, lengths: Sequence[int]) -> Box:
        return self.box_of(name, whole_box(lengths))

    def size(self, lengths: Sequence[int]) -> Size:
        cells = {name: math.prod(shape_of(self._largest_box(name, lengths))) for name in self._specs}

        def bytes_of(specs: Mapping[str, TensorSpec]) -> int:
            return sum(cells[name] * spec.dtype.itemsize for name, spec in specs.items())

        input_bytes, output_bytes = bytes_of(self.problem.inputs), bytes_of(self.problem.outputs)
        memory_work = (input_bytes + output_bytes) // BYTES_PER_WORK
        taps = self.problem.taps * math.prod(lengths) // max(1, math.prod(self.shape))
        likely_taps = min(taps, self._likely_taps_per_cell() * max(cells.values()))
        return Size(input_bytes, output_bytes, int(max(likely_taps, memory_work)), memory_work)

    def _likely_taps_per_cell(self) -> float:
        sides = [axis.most_taps for axis in self.problem.axes]
        if self.problem.is_separable and self.problem.footprint is None:
            return TAPS_PER_STEP
        if self.problem.statistic is None:
            return math.inf
        # As a median's or a footprint's window moves, a side of it enters; in a volume, a face.
        return TAPS_PER_STEP * max(*sides, math.prod(sides) // max(sides))
