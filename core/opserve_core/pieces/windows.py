"""Cuts through planes, for the operators that slide a window.

A range of outputs needs the cells under its windows, so neighbouring pieces read some of the same cells:

    input     . a b c d e f .      kernel 3, padding 1
    piece 1   . a b c d            outputs 0 to 2, padding [1, 0]
    piece 2         c d e f .      outputs 3 to 5, padding [0, 1], and 2 is added to its indices
"""

import itertools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from opserve_core.arrays.specs import TensorSpec
from opserve_core.geometry.boxes import Box, runs, shape_of, slices_of, whole_box
from opserve_core.geometry.data_formats import DataFormat
from opserve_core.geometry.padding_modes import PaddingMode
from opserve_core.geometry.windows import Axis
from opserve_core.operators import OPERATORS
from opserve_core.operators.problem import Problem

from .pieces import Arrays, Piece, Read
from .planes import PlaneSplitter

REBASED_CELLS = 1 << 15  # at a time, so that the temporary arrays stay in the cache


class _Stretch(NamedTuple):
    """Along one axis, a part of a piece's input: the cells themselves, or padding that is written out."""

    cells: range
    place: slice  # in the piece
    picks: NDArray[Any] | None = None  # for padding: which of the cells each of its places copies


class _Reach(NamedTuple):
    """A piece's input along one axis."""

    positions: range  # in the whole's input, and past its ends where padding is written out
    stretches: Sequence[_Stretch]  # what these leave out is zeros
    padding: Sequence[int] = (0, 0)

    @property
    def has_only_real_cells(self) -> bool:
        return [(stretch.cells, stretch.picks is None) for stretch in self.stretches] == [(self.positions, True)]


def _as_they_lie(cells: range, padding: Sequence[int] = (0, 0)) -> _Reach:
    return _Reach(cells, [_Stretch(cells, slice(0, len(cells)))], padding)


def _reach(axis: Axis, outputs: range, mode: PaddingMode) -> _Reach:
    if len(outputs) == axis.out:
        return _as_they_lie(range(axis.size), (axis.before, axis.after))
    (start, _), (_, end) = axis.bounds(outputs[0]), axis.bounds(outputs[-1])
    end = min(end, axis.size + axis.after)  # what ceil_mode adds is not padding, and never counts
    real = range(max(start, 0), min(end, axis.size))
    if mode is PaddingMode.NONE and real:  # a convolution's padding may hold whole windows
        return _as_they_lie(real, (real.start - start, end - real.stop))
    # The padding is written out, since the cells that it copies may lie outside the piece.
    stretches = [_Stretch(real, slice(real.start - start, real.stop - start))] if real else []
    if mode not in (PaddingMode.NONE, PaddingMode.ZEROS):
        for side in filter(None, (range(start, min(end, 0)), range(max(start, axis.size), end))):
            copied = mode.copied_cell(np.arange(side.start, side.stop), axis.size)
            cells = range(copied.min(), copied.max() + 1)
            stretches.append(_Stretch(cells, slice(side.start - start, side.stop - start), copied - cells.start))
    return _Reach(range(start, end), stretches)


@dataclass(frozen=True)
class _WindowPiece(Piece):
    reaches: Sequence[_Reach]  # along each of the input's axes
    whole_input: TensorSpec
    data_format: DataFormat
    mode: PaddingMode

    def inputs(self, read: Read) -> Arrays:
        parameters = {name: read(name, boxes[0]) for name, boxes in self.reads.items() if name != "input"}
        return {"input": self._input(read)} | parameters

    def _input(self, read: Read) -> NDArray[Any]:
        if all(reach.has_only_real_cells for reach in self.reaches):
            return read("input", self.reads["input"][0])
        joined = np.zeros([len(reach.positions) for reach in self.reaches], self.whole_input.dtype)
        for stretches in itertools.product(*(reach.stretches for reach in self.reaches)):
            box, places, picks = zip(*stretches, strict=True)
            cells = read("input", box)
            for axis, picked in enumerate(picks):
                cells = cells if picked is None else cells.take(picked, axis)
            joined[places] = cells
        return joined

    def rebased(self, results: Arrays) -> Arrays:
        spans = self.data_format.spatial_part(list(zip(self.reaches, self.whole_input.shape, strict=True)))
        if "indices" in results and any(reach.positions != range(size) for reach, size in spans):
            indices = results["indices"]
            for block in map(slices_of, runs(indices.shape, REBASED_CELLS)):
                indices[block] = self._in_whole_plane(indices[block].astype(np.int64), spans)
        return results

    def _in_whole_plane(self, indices: NDArray[np.int64], spans: Sequence[tuple[_Reach, int]]) -> NDArray[np.int64]:
        """-1 stays, and is also given for padding of zeros."""
        is_cell, rebased, step = indices >= 0, np.zeros_like(indices), 1
        for reach, size in reversed(spans):
            outer = indices // len(reach.positions)
            position = indices - outer * len(reach.positions) + reach.positions.start
            if not reach.has_only_real_cells:
                position = self.mode.copied_cell(position, size)
                is_cell &= (position >= 0) & (position < size)
            rebased += position * step
            indices, step = outer, step * size
        return np.where(is_cell, rebased, -1)


class WindowSplitter(PlaneSplitter):
    why_no_smaller = "a single window cannot be cut"

    def __init__(self, problem: Problem, options: Mapping[str, Any]) -> None:
        super().__init__(problem, options)
        self._axes = dict(zip(self.data_format.spatial, problem.axes[-problem.rank :], strict=True))
        self._fields = OPERATORS[problem.name].definition.fields()
        self._mode = problem.padding_mode

    def piece(self, box: Box) -> Piece:
        spatial, options = self.data_format.spatial_part(box), dict(self.options)
        reaches = [_reach(axis, box[at], self._mode) for at, axis in self._axes.items()]
        if "padding" in self._fields:
            options["padding"] = [list(reach.padding) for reach in reaches]
        else:
            options["output_size"] = list(shape_of(spatial))
        along_all = self.data_format.with_spatial(list(map(_as_they_lie, box)), reaches)
        reads = {name: [self.box_of(name, box)] for name in self.problem.inputs}
        reads["input"] = list(itertools.product(*([part.cells for part in reach.stretches] for reach in along_all)))
        writes = {name: self.box_of(name, box, spatial) for name in self.problem.outputs}
        whole_input = self.problem.inputs["input"]
        return _WindowPiece(box, options, reads, writes, along_all, whole_input, self.data_format, self._mode)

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
        """Where to cut along an axis, so that an output goes with the chunk that holds its window's middle."""
        if (window := self._axes.get(axis)) is None:
            return list(input_cuts)
        middle = (window.extent - 1) // 2 - window.before
        return [-((middle - cut) // window.stride) for cut in input_cuts]
