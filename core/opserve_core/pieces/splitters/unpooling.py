"""This module cuts through the planes of a single call of unpooling.

An index may point anywhere in its plane, so only the indices can say which values a piece needs. A piece is a run of
the output in row-major order. Its call is given the values that land there, in their order, as one row.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from opserve_core.arguments import per_axis
from opserve_core.errors import ArgumentError
from opserve_core.geometry.boxes import Box, grid, runs, shape_of, whole_box
from opserve_core.geometry.data_formats import DataFormat
from opserve_core.geometry.windows import Axis, stride_or_kernel
from opserve_core.graph import CheckedGraph, Graph

from ..pieces import Arrays, Piece, Read
from .planes import PlaneSplitter
from .tracks import windows_over

SURVEYED_CELLS = 1 << 16  # The lowest and the highest index are noted for each block of this many.
WINDOW_FIELDS = ("kernel_size", "stride", "padding")


class _Block(NamedTuple):
    box: Box
    lowest: int  # These two bound its indices.
    highest: int


def _refuse_first(bad: NDArray[np.bool_], indices: NDArray[Any], box: Box, name: str, rule: str) -> None:
    if bad.any():
        within = np.argwhere(bad)[0]
        position = [along[at] for along, at in zip(box, within, strict=True)]
        raise ArgumentError(f"{name}: the value {indices[tuple(within)]} at indices{position} {rule}", "indices")


def _last_of_each(values: NDArray[Any], indices: NDArray[Any]) -> tuple[NDArray[Any], NDArray[Any]]:
    distinct, places = np.unique(indices[::-1], return_index=True)
    return values[::-1][places], distinct


@dataclass(frozen=True)
class _Run(Piece):
    cells: range  # These are the cells of the plane that it writes.
    operator_name: str
    value_dtype: Any
    data_format: DataFormat
    windows: Sequence[Axis]  # They are given if its reads rely on every index being in its own window.

    def inputs(self, read: Read) -> Arrays:
        # A zero comes first, since a row cannot be empty. Any value that lands on its cell replaces it.
        values, indices = [np.zeros(1, self.value_dtype)], [np.zeros(1, np.int64)]
        for box in self.reads["indices"]:
            given = read("indices", box).astype(np.int64, copy=False)
            self._check_windows(given, box)
            lands_here = (given >= self.cells.start) & (given < self.cells.stop)
            values.append(read("input", box)[lands_here])
            indices.append(given[lands_here] - self.cells.start)
            if sum(map(len, indices)) > 2 * len(self.cells):
                values, indices = ([kept] for kept in _last_of_each(np.concatenate(values), np.concatenate(indices)))
        row = np.concatenate(values), np.concatenate(indices)
        if len(row[0]) > len(self.cells):
            row = _last_of_each(*row)
        shape = self.data_format.own_order((1, 1, 1, 1, -1))
        return {"input": row[0].reshape(shape), "indices": row[1].reshape(shape)}

    def _check_windows(self, indices: NDArray[np.int64], box: Box) -> None:
        if not self.windows:
            return
        bad, rest = (indices < 0) | (indices >= math.prod(window.size for window in self.windows)), indices
        pooled = self.data_format.spatial_part(np.ix_(*box))
        for window, outputs in zip(self.windows[::-1], pooled[::-1], strict=True):
            rest, position = np.divmod(rest, window.size)
            start, end = window.bounds(outputs)
            bad |= (position < start) | (position >= end)
        rule = "is outside its window; give output_size without kernel_size, and planes are then not cut"
        _refuse_first(bad, indices, box, self.operator_name, rule)

    def rebased(self, results: Arrays) -> Arrays:
        return {"output": results["output"].reshape(shape_of(self.writes["output"]))}


class UnpoolSplitter(PlaneSplitter):
    why_no_smaller = "a single cell cannot be cut"

    def __init__(self, graph: Graph, checked: CheckedGraph) -> None:
        super().__init__(graph, checked)
        self._sizes = self.data_format.spatial_part(self.shape)
        self._pooled_sizes = self.data_format.spatial_part(self.problem.inputs["input"].shape)
        self._surveyed: tuple[Box, list[_Block]] = ((), [])  # It holds the latest plane's blocks.

    def piece(self, box: Box, read: Read | None = None) -> Piece:
        """Return the piece for a box. Without `read`, a plane may be cut only if the call has a `kernel_size`."""
        spatial = self.data_format.spatial_part(box)
        if shape_of(spatial) == self._sizes:
            return super().piece(box)
        options = {name: value for name, value in self.options.items() if name not in WINDOW_FIELDS}
        first = int(np.ravel_multi_index([along.start for along in spatial], self._sizes))
        cells = range(first, first + math.prod(shape_of(spatial)))
        if read is None:
            windows = self._windows()
            boxes = [self.box_of("indices", box, tuple(map(windows_over, windows, spatial)))]
        else:
            blocks, windows = self._survey(self.box_of("indices", box), read), []
            boxes = [block.box for block in blocks if block.lowest < cells.stop and block.highest >= cells.start]
        return _Run(
            box,
            self.graph.with_options([options | {"output_size": [1] * (self.problem.rank - 1) + [len(cells)]}]),
            reads={"input": boxes, "indices": boxes},
            writes={"output": box},
            cells=cells,
            operator_name=self.problem.name,
            value_dtype=self.problem.inputs["input"].dtype,
            data_format=self.data_format,
            windows=windows,
        )

    def pieces(self, lengths: Sequence[int], read: Read) -> Iterator[Piece]:
        """Yield the pieces plane by plane, so that each plane's indices are surveyed once."""
        order = self.data_format.order
        for box in grid([self.shape[axis] for axis in order], [lengths[axis] for axis in order]):
            yield self.piece(tuple(box[order.index(axis)] for axis in range(len(order))), read)

    def _windows(self) -> list[Axis]:
        rank = self.problem.rank
        kernel = per_axis(self.options["kernel_size"], "kernel_size", rank)
        strides = stride_or_kernel(self.options.get("stride"), kernel)
        padding = per_axis(self.options.get("padding") or 0, "padding", rank, 0)
        return [
            Axis(self._sizes[at], kernel[at], strides[at], before=padding[at], out=self._pooled_sizes[at])
            for at in range(rank)
        ]

    def _survey(self, plane: Box, read: Read) -> list[_Block]:
        if self._surveyed[0] != plane:
            blocks, cells = [], math.prod(self._sizes)
            for spatial in runs(self._pooled_sizes, SURVEYED_CELLS):
                box = self.box_of("indices", plane, spatial)
                indices = read("indices", box)
                blocks.append(block := _Block(box, int(indices.min()), int(indices.max())))
                if block.lowest < 0 or block.highest >= cells:
                    rule = f"is outside its plane; use 0 to {cells - 1}"
                    _refuse_first((indices < 0) | (indices >= cells), indices, box, self.problem.name, rule)
            self._surveyed = plane, blocks
        return self._surveyed[1]

    def cuttable_axes(self, lengths: Sequence[int]) -> list[int]:
        """Return one axis at a time, so that a piece is either whole planes or a run within one."""
        return [axis for axis in self.data_format.order if lengths[axis] > 1][:1]

    def _largest_box(self, name: str, lengths: Sequence[int]) -> Box:
        sizes = self.data_format.spatial_part(lengths)
        if sizes == self._sizes:
            return super()._largest_box(name, lengths)
        # A run has at most one value for each cell. Its indices are int64, whatever the call's are.
        widening = 8 // self.problem.inputs["indices"].dtype.itemsize if name == "indices" else 1
        return whole_box([*sizes, widening])
