"""This module cuts through the planes of a single call that slides a window.

A range of outputs needs the cells under its windows, so neighbouring pieces read some of the same cells, their halo:

    input     . a b c d e f .      kernel 3, padding 1
    piece 1   . a b c d            outputs 0 to 2, padding [1, 0]
    piece 2         c d e f .      outputs 3 to 5, padding [0, 1], and 2 is added to its indices
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from opserve_core.arrays.dtypes import Dtype
from opserve_core.geometry.boxes import Box, shape_of, whole_box
from opserve_core.geometry.data_formats import DataFormat
from opserve_core.geometry.padding_modes import PaddingMode
from opserve_core.geometry.windows import Axis
from opserve_core.graph import CheckedGraph, Graph

from ..pieces import Arrays, Piece, Read
from .planes import PlaneSplitter
from .reaches import Reach, boxes_read, read_reaches, rebase_indices


def _reach_and_padding(axis: Axis, outputs: range, mode: PaddingMode) -> tuple[Reach, list[int]]:
    """Return what a range of outputs reads along an axis, and the padding that its own call then needs."""
    if len(outputs) == axis.out:
        return Reach(range(axis.size), axis.size), [axis.before, axis.after]
    (start, _), (_, end) = axis.bounds(outputs[0]), axis.bounds(outputs[-1])
    end = min(end, axis.size + axis.after)  # What ceil_mode adds is not padding, and never counts.
    real = range(max(start, 0), min(end, axis.size))
    if mode is PaddingMode.NONE and real:  # A convolution's padding may hold whole windows.
        return Reach(real, axis.size), [real.start - start, end - real.stop]
    # The padding is written out, because the cells that it copies may lie outside the piece.
    return Reach(range(start, end), axis.size, mode), [0, 0]


@dataclass(frozen=True)
class _WindowPiece(Piece):
    reaches: Sequence[Reach]  # There is one for each axis of the input.
    dtype: Dtype
    data_format: DataFormat

    def inputs(self, read: Read) -> Arrays:
        parameters = {name: read(name, boxes[0]) for name, boxes in self.reads.items() if name != "input"}
        return {"input": read_reaches(read, "input", self.reaches, self.dtype)} | parameters

    def rebased(self, results: Arrays) -> Arrays:
        if "indices" in results:
            rebase_indices(results["indices"], self.data_format.spatial_part(self.reaches))
        return results


class WindowSplitter(PlaneSplitter):
    why_no_smaller = "a single window cannot be cut"

    def __init__(self, graph: Graph, checked: CheckedGraph) -> None:
        super().__init__(graph, checked)
        self._axes = dict(zip(self.data_format.spatial, self.problem.axes[-self.problem.rank :], strict=True))
        self._fields = graph.steps[0].operator.definition.fields()

    def piece(self, box: Box) -> Piece:
        spatial, input = self.data_format.spatial_part(box), self.problem.inputs["input"]
        reaches, paddings = list(map(Reach, box, input.shape)), []
        for at, axis in self._axes.items():
            reaches[at], padding = _reach_and_padding(axis, box[at], self.problem.padding_mode)
            paddings.append(padding)
        options: dict[str, Any] = {"padding": paddings}
        if "padding" not in self._fields:
            options = {"output_size": list(shape_of(spatial))}
        if "count_include_pad" in self._fields:  # Its default depends on how the padding is spelled.
            options["count_include_pad"] = self.problem.divisor.counts_padding
        reads = {name: [self.box_of(name, box)] for name in self.problem.inputs} | {"input": boxes_read(reaches)}
        writes = {name: self.box_of(name, box, spatial) for name in self.problem.outputs}
        return _WindowPiece(box, self.call_with(**options), reads, writes, reaches, input.dtype, self.data_format)

    def cuttable_axes(self, lengths: Sequence[int]) -> list[int]:
        return [at for at, length in enumerate(lengths) if length > 1]

    def cells_read(self, axis: int, length: int) -> int:
        if (window := self._axes.get(axis)) is None:
            return length
        if length == window.out:
            return window.size
        return (length - 1) * window.stride + window.extent

    def _cells_sent(self, axis: int, length: int) -> int:
        return self.cells_read(axis, length)

    def _largest_box(self, name: str, lengths: Sequence[int]) -> Box:
        is_input = name in self.problem.inputs
        sizes = [self._cells_sent(at, lengths[at]) if is_input else lengths[at] for at in self._axes]
        return self.box_of(name, whole_box(lengths), whole_box(sizes))

    def cuts_over(self, axis: int, input_cuts: Sequence[int]) -> list[int]:
        """Return cuts that put each output with the chunk that holds its window's middle."""
        if (window := self._axes.get(axis)) is None:
            return list(input_cuts)
        middle = (window.extent - 1) // 2 - window.before
        return [-((middle - cut) // window.stride) for cut in input_cuts]
