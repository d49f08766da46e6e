"""This module cuts any graph, into pieces that run all of its steps and so compute a margin that is discarded.

The margin is the halo of all the steps together. `tracks` works it out along each axis.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from opserve_core.arrays.specs import TensorSpec
from opserve_core.geometry.boxes import Box, slices_of, whole_box
from opserve_core.graph import CheckedGraph, CheckedStep, Graph, Step
from opserve_core.limits import BYTES_PER_WORK
from opserve_core.operators.problem import Family, is_parameter

from ..pieces import Arrays, Piece, Read
from .base import Size, Splitter, likely_taps
from .reaches import Reach, boxes_read, read_reaches, rebase_indices
from .tracks import Track, track_along
from .unpooling import WINDOW_FIELDS


@dataclass(frozen=True)
class _OverlappingPiece(Piece):
    reaches: Mapping[str, Sequence[Reach]]  # These are the cells that it has of each tensor, along each axis.
    specs: Mapping[str, TensorSpec]  # These describe the whole inputs.
    indexed_planes: Mapping[str, Sequence[Reach]]  # Each output that holds indices points into these cells.

    def inputs(self, read: Read) -> Arrays:
        return {name: read_reaches(read, name, self.reaches[name], spec.dtype) for name, spec in self.specs.items()}

    def rebased(self, results: Arrays) -> Arrays:
        kept = {}
        for name, box in self.writes.items():
            starts = [reach.positions.start for reach in self.reaches[name]]
            within = tuple(range(at.start - start, at.stop - start) for at, start in zip(box, starts, strict=True))
            kept[name] = results[name][slices_of(within)]
            if name in self.indexed_planes:
                rebase_indices(kept[name], self.indexed_planes[name])
        return kept


def _is_regular(graph: CheckedGraph) -> bool:
    """Return whether all tensors have the same axes, but for weights and biases, which no step may compute."""
    roles = [(role, name) for step in graph.steps for role, name in step.names.items()]
    read_parameters = {step.names[role] for step in graph.steps for role in step.problem.inputs if is_parameter(role)}
    data = {name for role, name in roles if not is_parameter(role)}
    parameters = {name for role, name in roles if is_parameter(role)}
    ranks = {len(graph.tensors[name].shape) for name in data}
    return len(ranks) == 1 and data.isdisjoint(parameters) and read_parameters <= graph.inputs.keys()


class OverlappingSplitter(Splitter):
    """This splitter's `shape` is that of the largest output. The other outputs are cut at the same places."""

    why_no_smaller = "a single window cannot be cut"

    def __init__(self, graph: Graph, checked: CheckedGraph) -> None:
        super().__init__(graph, checked)
        self._tracks: dict[int, Track] = {}
        self.shape = (1,)
        if _is_regular(checked):
            data = {name for step in checked.steps for role, name in step.names.items() if not is_parameter(role)}

            def largest(specs: Mapping[str, TensorSpec]) -> str | None:
                return max(filter(data.__contains__, specs), key=lambda name: specs[name].size, default=None)

            self.main_input = largest(checked.inputs) or self.main_input
            self.main_output = largest(checked.outputs) or largest(checked.results) or self.main_output
            self.shape = checked.tensors[self.main_output].shape
            self._tracks = {at: track for at in range(len(self.shape)) if (track := track_along(checked, at))}

    def _share_of(self, name: str, axis: int, cells: range) -> range:
        """Return the cells of a result that go with a range of the main output's. Such shares cover it once."""
        track = self._tracks[axis]

        def own_cell(cut: int) -> int:
            if cut == self.shape[axis]:
                return track.lengths[name]
            return min(cut * track.period[name] // track.period[self.main_output], track.lengths[name])

        return range(own_cell(cells.start), own_cell(cells.stop))

    def _shares(self, axis: int, cells: range) -> dict[str, range]:
        names = {self.main_output, *self.checked.outputs} & self._tracks[axis].lengths.keys()
        return {name: self._share_of(name, axis, cells) for name in names}

    def piece(self, box: Box) -> Piece:
        checked = self.checked
        reaches = {name: [Reach(range(n), n) for n in spec.shape] for name, spec in checked.tensors.items()}
        writes = {name: list(whole_box(spec.shape)) for name, spec in checked.outputs.items()}
        for axis, track in self._tracks.items():
            if len(box[axis]) < self.shape[axis]:
                shares = self._shares(axis, box[axis])
                for name, reach in track.reaches(shares).items():
                    reaches[name][track.own_axes[name]] = reach
                for name in shares.keys() & writes.keys():
                    writes[name][track.own_axes[name]] = shares[name]
        shapes = {name: [len(reach.positions) for reach in along] for name, along in reaches.items()}
        steps = zip(self.graph.steps, checked.steps, strict=True)
        return _OverlappingPiece(
            box,
            self.graph.with_options([_resized_options(step, checked_step, shapes) for step, checked_step in steps]),
            reads={name: boxes_read(reaches[name]) for name in checked.inputs},
            writes={name: tuple(along) for name, along in writes.items() if all(along)},
            reaches=reaches,
            specs=dict(checked.inputs),
            indexed_planes={
                step.names["indices"]: step.problem.data_format.spatial_part(reaches[step.names["input"]])
                for step in checked.steps
                if "indices" in step.problem.outputs
            },
        )

    def _longest_reaches(self, axis: int, length: int) -> dict[str, int]:
        """Return about the most cells that a piece of this length has of each tensor, along an axis."""
        track, whole = self._tracks[axis], self.shape[axis]
        if length >= whole:
            return dict(track.lengths)
        middle = (whole - length) // 2 // length * length
        starts = {0, middle, min(middle + length, whole - length), whole - length}
        tried = [track.reaches(self._shares(axis, range(start, start + length))) for start in starts]
        # Boxes that start at other places within a period may need one more.
        further = int(length % track.period[self.main_output] != 0)
        return {
            name: min(
                whole_length, max(len(reaches[name].positions) for reaches in tried) + further * track.period[name]
            )
            for name, whole_length in track.lengths.items()
        }

    def size(self, lengths: Sequence[int]) -> Size:
        checked = self.checked
        shapes = {name: list(spec.shape) for name, spec in checked.tensors.items()}
        for axis, track in self._tracks.items():
            for name, length in self._longest_reaches(axis, lengths[axis]).items():
                shapes[name][track.own_axes[name]] = length
        cells = {name: math.prod(shape) for name, shape in shapes.items()}
        nbytes = {name: cells[name] * spec.dtype.itemsize for name, spec in checked.tensors.items()}
        work = least_work = 0
        for step in checked.steps:
            result, spec = next(iter(step.results.items()))
            most_cells = max(cells[name] for name in step.names.values())
            memory_work = sum(nbytes[name] for name in step.names.values()) // BYTES_PER_WORK
            work += max(memory_work, likely_taps(step.problem, cells[result] / max(1, spec.size), most_cells))
            least_work += memory_work
        return Size(sum(nbytes[name] for name in checked.inputs), checked.peak_bytes_with(nbytes), work, least_work)

    def cuttable_axes(self, lengths: Sequence[int]) -> list[int]:
        return [axis for axis in self._tracks if lengths[axis] > self.cut_step(axis)]

    def cut_step(self, axis: int) -> int:
        return self._tracks[axis].period[self.main_output]

    def cells_read(self, axis: int, length: int) -> int:
        return self._longest_reaches(axis, length)[self.main_input]

    def cuts_over(self, axis: int, input_cuts: Sequence[int]) -> list[int]:
        if (track := self._tracks.get(axis)) is None:
            return []
        return [cut * track.period[self.main_output] // track.period[self.main_input] for cut in input_cuts]


def _resized_options(step: Step, checked: CheckedStep, shapes: Mapping[str, list[int]]) -> dict[str, Any]:
    """Return a step's options for a piece whose tensors have these shapes."""
    options, problem = dict(step.options), checked.problem
    if problem.family is Family.UNPOOLING:
        options = {name: value for name, value in options.items() if name not in WINDOW_FIELDS}
    if "output_size" in step.operator.definition.fields():
        options["output_size"] = list(problem.data_format.spatial_part(shapes[checked.names["output"]]))
    if "input_shape" in options:
        options["input_shape"] = shapes[checked.names["grad_input"]]
    return options
