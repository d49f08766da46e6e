"""This module cuts a single call whose adaptive windows have uneven lengths.

The windows repeat after so many outputs, and whole repeats are again an adaptive pooling. Any other range of outputs
is not. But it has windows of at most two lengths, and those of one length, laid end to end, are an even pooling:

    input     a b c d e f g h      8 cells to 5 outputs: ab, bcd, de, efg, gh
    piece 1   a b d e              outputs 0 and 2, with output_size 2
    piece 2   b c d e f g          outputs 1 and 3, with output_size 2
"""

import itertools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray

from opserve_core.geometry.boxes import Box, shape_of
from opserve_core.geometry.windows import Axis

from ..pieces import Arrays, Piece, Read
from .windows import WindowSplitter


class _EqualWindows(NamedTuple):
    """These are the windows that hold `taps` cells, among a range of outputs along one axis."""

    axis: Axis
    outputs: range
    taps: int

    def places(self) -> NDArray[np.intp]:
        """Return their outputs, counted from the range's first."""
        return np.flatnonzero(_taps_of(self.axis, self.outputs) == self.taps)

    def starts(self) -> NDArray[np.intp]:
        """Return their first cells, counted from the range's first."""
        first_cell, _ = self.axis.bounds(self.outputs.start)
        starts, _ = self.axis.bounds(self.outputs.start + self.places())
        return np.asarray(starts - first_cell)


def _taps_of(axis: Axis, outputs: range) -> NDArray[np.intp]:
    starts, ends = axis.bounds(np.arange(outputs.start, outputs.stop))
    return np.asarray(ends - starts)


def _pools_as_it_lies(axis: Axis, outputs: range) -> bool:
    return len(outputs) == 1 or outputs.start % axis.parts == outputs.stop % axis.parts == 0


@dataclass(frozen=True)
class _GatheredPiece(Piece):
    span: Piece  # It reads every cell from the first window to the last.
    windows: Mapping[int, _EqualWindows]  # The keys are the input's axes.
    spatial_axes: Sequence[int]

    def inputs(self, read: Read) -> Arrays:
        cells = self.span.inputs(read)["input"]
        for at, windows in self.windows.items():
            every_window = np.moveaxis(sliding_window_view(cells, windows.taps, at), -1, at + 1)
            chosen = every_window[(slice(None),) * at + (windows.starts(),)]
            cells = chosen.reshape(*cells.shape[:at], chosen.shape[at] * windows.taps, *cells.shape[at + 1 :])
        return {"input": np.ascontiguousarray(cells)}

    def rebased(self, results: Arrays) -> Arrays:
        if "indices" in results:
            is_cell = results["indices"] >= 0  # A window with too few cells has the index -1.
            results["indices"][is_cell] = self._in_span(results["indices"][is_cell])
        return self.span.rebased(results)

    def _in_span(self, indices: NDArray[Any]) -> NDArray[Any]:
        span_shape = shape_of(self.span.reads["input"][0])
        span_sizes = {at: span_shape[at] for at in self.spatial_axes}
        sent_sizes = span_sizes | {at: len(self.box[at]) * windows.taps for at, windows in self.windows.items()}
        positions = dict(zip(self.spatial_axes, np.unravel_index(indices, list(sent_sizes.values())), strict=True))
        for at, windows in self.windows.items():
            window, tap = np.divmod(positions[at], windows.taps)
            positions[at] = windows.starts()[window] + tap
        return np.asarray(np.ravel_multi_index(list(positions.values()), list(span_sizes.values())))

    def places(self) -> Sequence[NDArray[np.intp]]:
        return [
            self.windows[at].places() if at in self.windows else np.arange(len(outputs))
            for at, outputs in enumerate(self.box)
        ]


class AdaptiveSplitter(WindowSplitter):
    def pieces_of(self, box: Box) -> Sequence[Piece]:
        span = self.piece(box)
        choices = {
            at: [_EqualWindows(axis, box[at], taps) for taps in np.unique(_taps_of(axis, box[at])).tolist()]
            for at, axis in self._axes.items()
            if not _pools_as_it_lies(axis, box[at])
        }
        if not choices:
            return [span]
        combinations = itertools.product(*choices.values())
        return [self._gathered(span, dict(zip(choices, windows, strict=True))) for windows in combinations]

    def _gathered(self, span: Piece, windows: Mapping[int, _EqualWindows]) -> Piece:
        box = tuple(along[: len(windows[at].places())] if at in windows else along for at, along in enumerate(span.box))
        graph = self.call_with(output_size=list(shape_of(self.data_format.spatial_part(box))))
        return _GatheredPiece(box, graph, span.reads, span.writes, span, windows, list(self._axes))

    def cut_step(self, axis: int) -> int:
        return self._axes[axis].parts if axis in self._axes else 1

    def cells_read(self, axis: int, length: int) -> int:
        if (window := self._axes.get(axis)) is None:
            return length
        return int(window.bounds(length - 1)[1])

    def _cells_sent(self, axis: int, length: int) -> int:
        window = self._axes[axis]
        return length * window.most_taps if length % window.parts else self.cells_read(axis, length)

    def cuts_over(self, axis: int, input_cuts: Sequence[int]) -> list[int]:
        if (window := self._axes.get(axis)) is None:
            return list(input_cuts)
        has_a_repeat_for_each_chunk = window.out // window.parts > len(input_cuts)
        step = window.parts if has_a_repeat_for_each_chunk else 1
        return [cut * window.out // window.size // step * step for cut in input_cuts]
