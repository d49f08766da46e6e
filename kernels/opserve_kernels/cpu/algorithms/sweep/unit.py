"""This module reads and writes for one unit of a sweep, which is a box of outputs in one slice."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeAlias

from opserve_core.arrays.dtypes import Dtype

from ...jit.code import BIT, Code, Operand, Value, Variable
from ...jit.elements import Element
from ...statistics.base import State, Statistic
from ...windows import Windows, address_at, cells_at, piece, real_bounds, window_start
from ..states import States, lanes_for
from .variants import Buffer, SweepSizes, SweepVariant

# This reads the states of a row, from the element at an offset on. Those outside the mask are empty.
RowReader: TypeAlias = Callable[[Value, Value], State]


class Unit:
    """A unit reads and writes rows, whose elements are their cells' channels, one after another.

    Offsets into a row count elements.
    """

    def __init__(
        self,
        variant: SweepVariant,
        statistic: Statistic,
        sizes: SweepSizes,
        tensors: Sequence[Value],
        place: list[Value],
    ) -> None:
        self.code: Code = place[0].code
        self.variant, self.statistic, self.sizes, self.lanes = variant, statistic, sizes, lanes_for(statistic)
        self._source, self.scratch, self._target, self._indices = tensors
        *self._plane, self.depth, band, span = place
        _, height, width = sizes.axes
        self.rows = piece(band, sizes.unit_rows, height.out)
        self.columns = piece(span, sizes.unit_columns, width.out)
        self.all_lanes = self.code.constant(BIT, 1, self.lanes)
        self.empty = statistic.empty(self.code, self.lanes)
        self.watch = statistic.start_watch(self.code, self.lanes)
        after_prefix = self.scratch + sizes.buffer_length * variant.widest_state_bytes
        self.buffers = States(statistic, after_prefix, sizes.buffer_length * sizes.buffers)
        # These are the real cells under the unit, and how far they lie from a buffer's start, which may be in the
        # padding.
        self.left = self.cells_under(width, self.columns[0])[0]
        self.elements: Value = (self.cells_under(width, self.columns[1] - 1)[1] - self.left) * variant.channels
        origin = window_start(width, self.columns[0]) if variant.along.run_taps else self.left
        self.indent: Value = (self.left - origin) * variant.channels

    def cells_under(self, axis: Any, output: Value) -> tuple[Value, Value]:
        """Return the real cells that a window spans."""
        if self.variant.is_uneven:
            return real_bounds(axis, output)
        start = window_start(axis, output)
        return start.max(0), (start + axis.extent).min(axis.size)

    def taps_of(self, axis: Any, output: Value) -> tuple[Value, Value]:
        """Return a window's first real tap, and where its real taps end."""
        first, end = self.cells_under(axis, output)
        if self.variant.is_uneven:
            return first, end
        start, first_tap = window_start(axis, output), Variable(first)
        with self.code.when((start < 0) & (axis.dilation > 1), likely=False):
            first_tap.value = (start + axis.kernel * axis.dilation) % axis.dilation
        return first_tap.value, end

    def buffer(self, number: Operand) -> Value:
        """Return where a buffer starts in `buffers`."""
        start: Value = self.sizes.buffer_length * number
        return start

    def merged_row(self, number: Operand = 0) -> Value:
        """Return where a row of merged states starts. Its real cells are aligned, which makes stores faster."""
        return self.buffer(number + Buffer.MERGED) + ((0 - self.indent) & self.lanes - 1)

    def load(self, at: Operand, lanes: int = 0) -> State:
        return self.buffers.load(at, lanes or self.lanes)

    def make_empty(self, start: Value, end: Value) -> None:
        with self.code.loop(start, end, self.lanes) as at:
            self.buffers.store(at, self.empty)

    def each_vector(self, count: Value, body: Callable[[Value, Value], object], step: int = 0) -> None:
        self.code.each_vector(count, self.lanes, body, step)

    def _cells_at(self, first_cell: Value, offset: Value) -> Value:
        return cells_at(first_cell, offset, self.variant.channels, self.lanes, self.statistic.long_positions)

    def _arrays(self, address: Value, dtype: Dtype | None) -> list[tuple[Element, Value]]:
        """Return the array of a tensor of this type or, with None, the parts of the states between two passes."""
        if dtype is None:
            return States(self.statistic, address, self.sizes.states_between).parts
        return [(Element(self.code, dtype), address)]

    def _places(
        self,
        arrays: list[tuple[Element, Value]],
        strides: Sequence[Value],
        spacing: int,
        cell: list[Value],
        offset: Value,
    ) -> Iterator[tuple[Element, Value, Value]]:
        """Yield each array's element type, the address of the element `offset` after a cell's first, and the bytes to
        the next.
        """
        at = address_at(offset if spacing else offset * strides[4], strides, [*self._plane, *cell])
        return ((element, start + at * element.size, strides[4] * element.size) for element, start in arrays)

    def source_row(self, z: Value, y: Value, ahead: Value | int | None = None, *, is_watched: bool = True) -> RowReader:
        """Return a reader of a row, from the unit's leftmost real cell on.

        It prefetches the row that is `ahead` rows further down.
        """
        statistic, strides, spacing = self.statistic, self.sizes.source, self.variant.spacings.source
        arrays = self._arrays(self._source, None if self.variant.reads_states else statistic.dtype)

        def read(offset: Value, mask: Value) -> State:
            values = []
            for element, address, pitch in self._places(arrays, strides, spacing, [z, y, self.left], offset):
                if ahead is not None:
                    self.code.prefetch(address + strides[3] * ahead * element.size)
                fill = 0 if self.variant.reads_states else statistic.padding
                values.append(element.read(address, mask, spacing, pitch, fill))
            if self.variant.reads_states:
                return statistic.only(mask, values)
            if is_watched:
                self.watch.see_cells(values)
            if not statistic.has_positions:
                lifted = statistic.lift(values[0], values[0])
                return lifted if statistic.has_neutral_cell else statistic.only(mask, lifted)
            slices, rows = self.sizes.positions
            return statistic.only(
                mask, statistic.lift(values[0], self._cells_at(self.left + z * slices + y * rows, offset))
            )

        return read

    def write(self, row: Value, offset: Value, mask: Value, state: State) -> None:
        """Finish the outputs whose elements start `offset` after those of the unit's first column."""
        variant, sizes, cell = self.variant, self.sizes, [self.depth, row, self.columns[0]]

        def store(arrays: list[tuple[Element, Value]], strides: Sequence[Value], spacing: int, values: State) -> None:
            places = self._places(arrays, strides, spacing, cell, offset)
            for (element, address, pitch), value in zip(places, values, strict=False):
                self.code.prefetch(address + strides[3] * element.size, write=True)
                element.write(address, mask, spacing, pitch, value.resized(element.stored))

        self.watch.see_result(state, mask)
        if variant.writes_states:
            store(self._arrays(self._target, None), sizes.target, variant.spacings.target, state)
            return
        outputs = [self.depth, row, self._cells_at(self.columns[0], offset)]
        results = self.statistic.finish(
            state, Windows(sizes.counted_axes, outputs, variant.is_uneven, sizes.parameters)
        )
        store(self._arrays(self._target, self.statistic.result_dtype), sizes.target, variant.spacings.target, results)
        if variant.index_dtype:
            store(
                self._arrays(self._indices, variant.index_dtype), sizes.indices, variant.spacings.indices, results[1:]
            )
