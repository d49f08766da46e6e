"""This module stages one unit: each row under its windows is copied, with its padding, into scratch memory.

An algorithm then needs no masks and no strides. A row's elements are its cells' channels, one after another.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

from opserve_core.geometry.padding_modes import PaddingMode
from opserve_kernels.runtime.buffers import CACHE_LINE

from ...jit.code import BIT, Code, Operand, Value, Variable
from ...jit.elements import Element
from ...jit.packing import unpack
from ...windows import address_at, piece, window_start
from .variants import StageSizes, StageVariant, Table

FAR = 2**32  # This is farther than any padding reaches.


class Cells(NamedTuple):
    """`Cells` is a vector of cells that is being staged. It may have one lane."""

    offset: Value  # This is its place among the staged elements.
    values: Value
    counted: Value  # This is false in padding that holds no cells.
    place: Sequence[Value]  # These are its slice and row, which may be in the padding, and its offset in that row.


def copied_cell(mode: PaddingMode, size: Value, position: Value) -> Value:
    """Return the cell that a position holds, as `PaddingMode.copied_cell` does."""
    if mode in (PaddingMode.NONE, PaddingMode.ZEROS):
        return position
    if mode is PaddingMode.REPLICATE:
        return position.max(0).min(size - 1)
    cell, repeats_edge = Variable(position), int(mode is PaddingMode.SYMMETRIC)
    with size.code.when(~position.within(size), likely=False):
        period = size if mode is PaddingMode.CIRCULAR else (2 * (size - 1 + repeats_edge)).max(1)
        rest = size.code.emit("srem", position, period)
        rest = (rest < 0).select(rest + period, rest)
        cell.value = rest if mode is PaddingMode.CIRCULAR else rest.min(period - repeats_edge - rest)
    return cell.value


@contextmanager
def each_entry(table: Table, words: int = 1) -> Iterator[list[Value]]:
    code: Code = table.address.code
    with code.loop(table.address, table.address + 8 * table.length, 8 * words) as entry:
        yield [code.load(entry + 8 * word) for word in range(words)]


class Stage:
    def __init__(self, variant: StageVariant, sizes: StageSizes, tensors: Sequence[Value], place: list[Value]) -> None:
        self.code, self.variant, self.sizes = place[0].code, variant, sizes
        self._source, self._unclaimed, self.target, self.indices_or_filters = tensors
        self.element, self.plane = Element(self.code, variant.dtype), [*place[:2], place[5]]
        spans = [
            piece(at, length, axis.out)
            for at, length, axis in zip((place[2], place[4], place[3]), sizes.unit, sizes.axes, strict=True)
        ]
        spans[1] = spans[1][0].min(spans[1][1] - variant.rows_at_once), spans[1][1]
        self.first, self.outputs = [first for first, _ in spans], [end - first for first, end in spans]
        self.corner = list(map(window_start, sizes.axes, self.first))
        self.lengths = [
            (count - 1) * axis.stride + axis.extent for count, axis in zip(self.outputs, sizes.axes, strict=True)
        ]
        # Vectors are then as aligned as the source's.
        self._indent = self.corner[2] * variant.channels & CACHE_LINE - 1

    def claim(self, nbytes: Operand) -> Value:
        """Take some more of the scratch memory, and return its address."""
        address, self._unclaimed = self._unclaimed, self._unclaimed + nbytes + (CACHE_LINE - 1) & -CACHE_LINE
        return address

    def cells_between(self, axis: Any) -> tuple[Operand, Value]:
        """Return where the cells along an axis start and end, with any that its padding holds."""
        return (0 - axis.before, axis.size + axis.after) if self.variant.padding_mode else (0, axis.size)

    def staged_row(self, z: Operand, y: Operand) -> Value:
        offset: Value = self.sizes.staged[1] * z + self.sizes.staged[2] * y + self._indent
        return offset

    def windows_row(self, z: Value, y: Value) -> Value:
        """Return the staged row in which a row of the unit's windows starts."""
        return self.staged_row(z * self.sizes.axes[0].stride, y * self.sizes.axes[1].stride)

    def _source_address(self, z: Value, y: Value, offset: Value) -> Value:
        strides = [
            *self.sizes.source[:5],
            self.code.integer(1) if self.variant.spacings.source else self.sizes.source[5],
        ]
        return self._source + address_at(self.code.integer(0), strides, [*self.plane, z, y, offset]) * self.element.size

    def prefetch(self, z: Value, y: Value, offset: Value, rows_ahead: Value) -> None:
        """Fetch cells that will soon be staged: so many source rows below the top of the windows at this place."""
        depth, height, width = self.sizes.axes
        newest_slice = self.corner[0] + z * depth.stride + depth.extent - 1
        row = self.corner[1] + y * height.stride + rows_ahead
        column = self.corner[2] * self.variant.channels + offset * width.stride
        self.code.prefetch(self._source_address(newest_slice, row, column))

    def _fill_row(self, z: Value, y: Value, lanes: int, put: Callable[[Cells], None]) -> None:
        code, element, mode, channels = self.code, self.element, self.variant.padding_mode, self.variant.channels
        *outer_axes, width = self.sizes.axes
        place, row, has_cells, has_source = (self.corner[0] + z, self.corner[1] + y), [], *[code.constant(BIT, 1)] * 2
        for axis, position in zip(outer_axes, place, strict=True):
            low, high = self.cells_between(axis)
            row.append(copied_cell(mode, axis.size, position))
            has_cells &= (position >= low) & (position < high)
            has_source &= row[-1].within(axis.size)
        first, end = self.corner[2] * channels, (self.corner[2] + self.lengths[2]) * channels
        staged = self.staged_row(z, y) - first
        real_first, real_end = first.max(0), end.min(width.size * channels)
        real_first = (has_source & has_cells & (real_end - real_first >= lanes)).select(real_first, end)
        real_end = real_end.max(real_first)

        every_lane, pitch = code.constant(BIT, 1, lanes), self.sizes.source[5] * element.size
        with code.loop(real_first, real_end, lanes) as start:
            at = start.min(real_end - lanes)  # The last vector steps back, and needs no mask.
            values = element.read(
                self._source_address(row[0], row[1], at), every_lane, self.variant.spacings.source, pitch
            )
            put(Cells(staged + at, values, every_lane, (*place, at)))

        # The padding, and a row that is shorter than a vector, go an element at a time.
        with code.loop(0, (real_first - first) + (end - real_end)) as turn:
            at = (first + turn < real_first).select(first + turn, real_end + (first + turn - real_first))
            cell, channel = (at + FAR * channels) // channels - FAR, (at + FAR * channels) % channels
            copied, value = copied_cell(mode, width.size, cell), Variable(element.raw(0, 1))
            with code.when(has_source & copied.within(width.size)):
                value.value = code.load(
                    self._source_address(row[0], row[1], copied * channels + channel), element.stored, 1
                )
            low, high = self.cells_between(width)
            is_counted = has_cells & (cell >= low) & (cell < high)
            put(Cells(staged + at, element.widen(value.value), is_counted.spread(1), (*place, at)))

    def fill(
        self, lanes: int, put: Callable[[Cells], None], after_row: Callable[[Value, Value], None] | None = None
    ) -> None:
        """Hand every cell under the unit's windows to `put`, and then its staged slice and row to `after_row`."""
        with self.code.loop(0, self.lengths[0]) as z, self.code.loop(0, self.lengths[1]) as y:
            self.code.return_if_stopped()
            self._fill_row(z, y, lanes, put)
            if after_row:
                after_row(z, y)

    @contextmanager
    def windows_ending_in(self, z: Value, y: Value) -> Iterator[list[Value]]:
        """Yield the slice and row of the unit's outputs for which this staged row is the last, if there are any."""
        starts = [(at - axis.extent + 1, axis.stride) for at, axis in zip((z, y), self.sizes.axes, strict=False)]
        in_depth, in_height = ((start >= 0) & (start % stride).equals(0) for start, stride in starts)
        with self.code.when(in_depth & in_height):
            yield [start // stride for start, stride in starts]


@contextmanager
def each_unit(variant: StageVariant, code: Code, numbers: Value, arguments: Sequence[Value]) -> Iterator[Stage]:
    """Loop over the units.

    A kernel's tensors are the source, this thread's scratch memory, the target, and any indices or filters.
    """
    *tensors, start, stop = arguments
    sizes = unpack(code, numbers, StageSizes())
    with code.odometer(start, stop, sizes.grid()) as place:
        yield Stage(variant, sizes, tensors, place)
