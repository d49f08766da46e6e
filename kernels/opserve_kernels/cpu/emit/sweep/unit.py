"""One unit of a sweep, which is a box of outputs in one slice: how it reads the source and writes results."""

from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

from ...jit.code import BIT, I16, I32, I64, Code, Operand, Value, Variable
from ...jit.elements import Element
from ..strips import address_at, piece, real_bounds, window_start
from .folds import Fold
from .variants import SweepSizes, SweepVariant

# States of a row, from the element at this offset on. Those outside the mask are empty.
RowReader: TypeAlias = Callable[[Value, Value], Value]


class Unit:
    """A row's elements are its cells' channels, one after another. Offsets into a row count elements."""

    def __init__(
        self, variant: SweepVariant, sizes: SweepSizes, fold: Fold, tensors: Sequence[Value], place: Sequence[Value]
    ) -> None:
        self.code: Code = place[0].code
        self.variant, self.sizes, self.fold, self.lanes = variant, sizes, fold, fold.lanes
        self._source, self._scratch, self._target, self._indices = tensors
        *self._plane, self.depth, band, span = place
        _, height, width = sizes.axes
        self.rows = piece(band, sizes.unit_rows, height.out)
        self.columns = piece(span, sizes.unit_columns, width.out)
        self.all_lanes = self.code.constant(BIT, 1, self.lanes)
        # The real cells under the unit, and the cell, perhaps of padding, with which the buffers start.
        self.left = self.cells_under(width, self.columns[0])[0]
        self.elements: Value = (self.cells_under(width, self.columns[1] - 1)[1] - self.left) * variant.channels
        self.origin = window_start(width, self.columns[0]) if variant.run_taps else self.left

    def cells_under(self, axis: Any, output: Value) -> tuple[Value, Value]:
        """The real cells that a window spans."""
        if self.variant.is_uneven:
            return real_bounds(axis, output)
        start = window_start(axis, output)
        return start.max(0), (start + axis.extent).min(axis.size)

    def taps_of(self, axis: Any, output: Value) -> tuple[Value, Value]:
        """A window's first real tap, and where its real taps end."""
        first, end = self.cells_under(axis, output)
        if self.variant.is_uneven:
            return first, end
        start, first_tap = window_start(axis, output), Variable(first)
        with self.code.when((start < 0) & (axis.dilation > 1), likely=False):
            first_tap.value = (start + axis.kernel * axis.dilation) % axis.dilation
        return first_tap.value, end

    def buffer(self, number: Operand) -> Value:
        address: Value = self._scratch + self.sizes.buffer_bytes * number
        return address

    def first_lanes(self, count: Value) -> Value:
        return self.code.vector(I16, range(self.lanes)) < count.min(self.lanes)

    def each_vector(self, count: Value, body: Callable[[Value, Value], None], step: int = 0) -> None:
        """Call `body(offset, mask)` over `count` elements. Only the last calls have masks, which can be slow."""
        step = step or self.lanes
        whole = (count - self.lanes + step).max(0) // step * step
        with self.code.loop(0, whole, step) as offset:
            body(offset, self.all_lanes)
        if step == self.lanes:
            with self.code.when(whole < count):
                body(whole, self.first_lanes(count - whole))
        else:
            with self.code.loop(whole, count, step) as offset:
                body(offset, self.first_lanes(count - offset))

    def load(self, buffer: Value, offset: Operand, lanes: int = 0) -> Value:
        return self.code.load(buffer + offset * self.fold.state_bytes, self.fold.state, lanes or self.lanes)

    def store(self, buffer: Value, offset: Operand, states: Value) -> None:
        self.code.store(buffer + offset * self.fold.state_bytes, states)

    def _addresses(self, first: Value, spacing: int, pitch: Operand) -> Value:
        """Of a vector of states: its start if they adjoin, else each lane's."""
        return first if spacing else self.code.vector(I64, range(self.lanes)) * pitch + first

    def _cells_at(self, first_cell: Value, offset: Value) -> Value:
        """The cell of each lane, for elements that start `offset` after those of `first_cell`."""
        channels = self.variant.channels
        lane = self.code.vector(I32, range(self.lanes))
        return ((lane + offset % channels) // channels).cast("zext", I64) + (first_cell + offset // channels)

    def source_row(self, z: Value, y: Value, ahead: Operand = 0) -> RowReader:
        """From the unit's leftmost real cell on. It prefetches the row that is `ahead` rows further down."""
        variant, fold, strides = self.variant, self.fold, self.sizes.source
        start = address_at(self._source, strides, [*self._plane, z, y, self.left])
        size = fold.state_bytes if variant.reads_states else fold.element.size
        pitch: Value = self.code.constant(I64, size) if variant.source_spacing == 1 else strides[4]

        def read(offset: Value, mask: Value) -> Value:
            address = start + offset * pitch
            self.code.prefetch(address + strides[3] * ahead)
            if variant.reads_states:
                addresses = self._addresses(address, variant.source_spacing, pitch)
                return self.code.load_masked(addresses, mask, self.code.constant(fold.state, 0, self.lanes))
            cells = fold.element.read(address, mask, variant.source_spacing, pitch)
            slices, rows = self.sizes.positions
            positions = self._cells_at(self.left, offset) + (z * slices + y * rows)
            return mask.select(fold.lift(cells, positions), 0)

        return read

    def write(self, row: Value, offset: Value, mask: Value, states: Value) -> None:
        """Finish the outputs whose elements start `offset` after those of the unit's first column."""
        variant, cell = self.variant, [*self._plane, self.depth, row, self.columns[0]]
        if variant.writes_states:
            pitch = self.fold.state_bytes if variant.target_spacing else self.sizes.target[4]
            address = address_at(self._target, self.sizes.target, cell) + offset * pitch
            self.code.store_masked(self._addresses(address, variant.target_spacing, pitch), mask, states)
            return
        results = self.fold.finish(states, [self.depth, row, self._cells_at(self.columns[0], offset)], mask)
        outputs = [(self.fold.element, self._target, self.sizes.target, variant.target_spacing)]
        if variant.index_dtype:
            index = Element(self.code, variant.index_dtype)
            outputs.append((index, self._indices, self.sizes.indices, variant.index_spacing))
        for (element, base, strides, spacing), result in zip(outputs, results, strict=False):
            address = address_at(base, strides, cell) + offset * (element.size if spacing == 1 else strides[4])
            self.code.prefetch(address + strides[3], write=True)
            element.write(address, mask, spacing, strides[4], result.resized(element.stored))
