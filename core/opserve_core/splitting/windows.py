"""Cuts through planes, for the operators that slide a window.

A range of outputs needs the cells under its windows, so neighbouring pieces read some of the same cells:

    input     . a b c d e f .      kernel 3, padding 1
    piece 1   . a b c d            outputs 0 to 2, padding [1, 0]
    piece 2         c d e f .      outputs 3 to 5, padding [0, 1], and 2 is added to its indices
"""

import itertools
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ..boxes import Box, shape_of, whole_box
from ..data_formats import DataFormat
from ..padding_modes import PaddingMode
from ..problem import Problem
from ..tensors import TensorSpec
from ..windows import Axis
from .pieces import Arrays, Piece, Read
from .planes import PlaneSplitter


class _Stretch(NamedTuple):
    """Along one axis, a part of a piece's input: the cells themselves, or padding that is written out."""

    cells: range | None  # None gives zeros, and one cell is repeated
    place: slice  # in the piece
    step: int = 1  # -1 where it is mirrored


class _Reach(NamedTuple):
    stretches: list[_Stretch]
    padding: list[int]


def _as_they_lie(cells: range) -> list[_Stretch]:
    return [_Stretch(cells, slice(0, len(cells)))]


def _reach(axis: Axis, outputs: range, mode: PaddingMode) -> _Reach:
    if len(outputs) == axis.out:
        return _Reach(_as_they_lie(range(axis.size)), [axis.before, axis.after])
    (start, _), (_, end) = axis.bounds(outputs[0]), axis.bounds(outputs[-1])
    real = range(max(start, 0), min(end, axis.size))
    if mode is PaddingMode.NONE:
        if not real:  # a convolution's padding may hold whole windows
            return _Reach([_Stretch(None, slice(0, end - start))], [0, 0])
        # What ceil_mode adds is not padding: an average must not count it.
        return _Reach(_as_they_lie(real), [real.start - start, min(end - real.stop, axis.after)])
    # The cells that such padding copies may lie outside the piece.
    stretches = []
    for part in filter(None, (range(start, min(end, 0)), real, range(max(start, axis.size), end))):
        first, last = (int(mode.copied_cell(position, axis.size)) for position in (part[0], part[-1]))
        cells = range(min(first, last), max(first, last) + 1)
        stretches.append(_Stretch(cells, slice(part.start - start, part.stop - start), -1 if last < first else 1))
    return _Reach(stretches, [0, 0])


def _rebase(indices: NDArray[Any], box: Box, sizes: Sequence[int]) -> None:
    """From positions within `box` to positions within its plane, in place."""
    lengths = shape_of(box)
    shift: Any = int(np.ravel_multi_index([along.start for along in box], sizes))
    for at in range(1, len(box)):
        if skipped := (sizes[at] - lengths[at]) * math.prod(sizes[at + 1 :]):  # at each wrap of this axis
            wraps = indices // math.prod(lengths[at:])
            wraps *= skipped
            shift = np.add(wraps, shift, out=wraps)
    indices += shift


@dataclass(frozen=True)
class _WindowPiece(Piece):
    stretches: Sequence[Sequence[_Stretch]]  # of the input, along each axis
    whole_input: TensorSpec
    data_format: DataFormat

    def inputs(self, read: Read) -> Arrays:
        parameters = {name: read(name, boxes[0]) for name, boxes in self.reads.items() if name != "input"}
        return {"input": self._input(read)} | parameters

    def _input(self, read: Read) -> NDArray[Any]:
        boxes, shape = self.reads["input"], tuple(along[-1].place.stop for along in self.stretches)
        if len(boxes) == 1 and shape_of(boxes[0]) == shape and all(along[0].step == 1 for along in self.stretches):
            return read("input", boxes[0])
        joined = np.zeros(shape, self.whole_input.dtype)
        # A piece of nothing but zeros has no boxes.
        for box, parts in zip(boxes, itertools.product(*self.stretches), strict=False):
            _, places, steps = zip(*parts, strict=True)
            joined[places] = read("input", box)[tuple(slice(None, None, step) for step in steps)]
        return joined

    def rebased(self, results: Arrays) -> Arrays:
        if "indices" in results:
            [box] = self.reads["input"]
            _rebase(results["indices"], *map(self.data_format.spatial_part, (box, self.whole_input.shape)))
        return results


class WindowSplitter(PlaneSplitter):
    why_no_smaller = "a single window cannot be cut"

    def __init__(self, problem: Problem, options: Mapping[str, Any]) -> None:
        super().__init__(problem, options)
        self._axes = dict(zip(self.data_format.spatial, problem.axes[-problem.rank :], strict=True))
        self._fields = problem.definition.fields()
        self._mode = problem.padding_mode

    def piece(self, box: Box) -> Piece:
        spatial, options = self.data_format.spatial_part(box), dict(self.options)
        reaches = [_reach(axis, box[at], self._mode) for at, axis in self._axes.items()]
        if "padding" in self._fields:
            options["padding"] = [reach.padding for reach in reaches]
        else:
            options["output_size"] = list(shape_of(spatial))
        stretches = self.data_format.with_spatial(list(map(_as_they_lie, box)), [reach.stretches for reach in reaches])
        boxes: list[Any] = list(itertools.product(*([part.cells for part in along] for along in stretches)))
        reads = {name: [self.box_of(name, box)] for name in self.problem.inputs}
        reads["input"] = [] if None in boxes[0] else boxes
        writes = {name: self.box_of(name, box, spatial) for name in self.problem.outputs}
        return _WindowPiece(box, options, reads, writes, stretches, self.problem.inputs["input"], self.data_format)

    def cuttable_axes(self, lengths: Sequence[int]) -> list[int]:
        return [at for at, length in enumerate(lengths) if length > 1]

    def cut_step(self, axis: int) -> int:
        """Adaptive windows repeat after so many outputs, and only whole repeats are again an adaptive pooling."""
        return self._axes[axis].parts if axis in self._axes else 1

    def cells_read(self, axis: int, length: int) -> int:
        if (window := self._axes.get(axis)) is None:
            return length
        if length == window.out:
            return window.size
        if window.parts > 1:
            return window.most_taps if length == 1 else length // window.parts * window.stride
        return (length - 1) * window.stride + window.extent

    def _largest_box(self, name: str, lengths: Sequence[int]) -> Box:
        is_input = name in self.problem.inputs
        sizes = [self.cells_read(at, lengths[at]) if is_input else lengths[at] for at in self._axes]
        return self.box_of(name, whole_box(lengths), whole_box(sizes))

    def cuts_over(self, axis: int, input_cuts: Sequence[int]) -> list[int]:
        """Where to cut along an axis, so that an output goes with the chunk that holds its window's middle."""
        if (window := self._axes.get(axis)) is None:
            return list(input_cuts)
        middle = (window.extent - 1) // 2 - window.before
        firsts = (-((middle - cut * window.parts) // window.stride) for cut in input_cuts)
        return [first - first % window.parts for first in firsts]
