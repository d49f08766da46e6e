"""One unit's way in and out of scratch memory.

    for each row under the unit's windows: copy it, with its padding
    (the algorithm turns those cells into results, with no masks and no strides)
    for each row of results: write it

A row's elements are its cells' channels, one after another.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

from opserve_core.padding_modes import PaddingMode
from opserve_kernels.runtime.buffers import CACHE_LINE

from ...jit.code import BIT, Code, Operand, Value, Variable
from ...jit.elements import Element
from ...jit.packing import unpack
from ...windows import address_at, cells_at, piece, window_start
from .variants import StageSizes, StageVariant, Table

_FAR = 2**32  # past any padding


class Cells(NamedTuple):
    """A vector of them, on its way in."""

    offset: Value  # among the staged elements
    values: Value
    counted: Value  # false in padding that holds no cells, and past the unit's
    place: tuple[
        Value, Value, Value
    ]  # its slice and row, which may be in the padding, and the first element's offset in that row


def _copied_cell(mode: PaddingMode, size: Value, position: Value) -> Value:
    """As `PaddingMode.copied_cell`."""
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
        self._source, self._unclaimed, self._target, self._indices = tensors
        self.element, self._plane = Element(self.code, variant.dtype), [*place[:2], place[5]]
        spans = [
            piece(at, length, axis.out) for at, length, axis in zip(place[2:5], sizes.unit, sizes.axes, strict=True)
        ]
        self.first, self.outputs = [first for first, _ in spans], [end - first for first, end in spans]
        self.corner = list(map(window_start, sizes.axes, self.first))
        self.lengths = [
            (count - 1) * axis.stride + axis.extent for count, axis in zip(self.outputs, sizes.axes, strict=True)
        ]

    def claim(self, nbytes: Operand) -> Value:
        """The address of some more of the scratch memory."""
        address, self._unclaimed = self._unclaimed, self._unclaimed + nbytes + (CACHE_LINE - 1) & -CACHE_LINE
        return address

    def cells_between(self, axis: Any) -> tuple[Operand, Value]:
        """Where the cells along an axis start and end, with any that its padding holds."""
        return (0 - axis.before, axis.size + axis.after) if self.variant.padding_mode else (0, axis.size)

    def staged_row(self, z: Operand, y: Operand) -> Value:
        offset: Value = self.sizes.staged[1] * z + self.sizes.staged[2] * y
        return offset

    def windows_row(self, z: Value, y: Value) -> Value:
        """The staged row in which a row of the unit's windows starts."""
        return self.staged_row(z * self.sizes.axes[0].stride, y * self.sizes.axes[1].stride)

    def results_row(self, z: Value, y: Value) -> Value:
        offset: Value = self.sizes.results[1] * z + self.sizes.results[2] * y
        return offset

    def _with_copies(self, cells: Value, row: Value, start: Value, end: Value) -> Value:
        """A vector of the elements from `start` to `end`, with each one that the padding copies put in its lane."""
        code, element, channels, width = self.code, self.element, self.variant.channels, self.sizes.axes[2]
        size = cells.scalar.width // 8 if not cells.is_real else 8 if element.size == 8 else 4
        lanes = code.stack(cells.lanes * size)
        code.store(lanes, cells)
        for first, last in ((start, end.min(0)), (start.max(width.size * channels), end)):
            with code.loop(first, last) as at:
                cell, channel = (at + _FAR * channels) // channels - _FAR, (at + _FAR * channels) % channels
                copied = _copied_cell(self.variant.padding_mode, width.size, cell) * channels + channel
                code.store(
                    lanes + (at - start) * size, element.widen(code.load(row + copied * self._pitch(), element.stored))
                )
        return code.load(lanes, cells.scalar, cells.lanes)

    def _pitch(self) -> Value:
        """Bytes between a source row's elements."""
        pitch: Value = self.code.integer(1) if self.variant.spacings.source else self.sizes.source[5]
        return pitch * self.element.size

    def _fill_row(self, z: Value, y: Value, lanes: int, put: Callable[[Cells], None]) -> None:
        code, mode, channels, (depth, height, width) = (
            self.code,
            self.variant.padding_mode,
            self.variant.channels,
            self.sizes.axes,
        )
        place, has_cells, has_source = [], code.constant(BIT, 1), code.constant(BIT, 1)
        for axis, position in ((depth, self.corner[0] + z), (height, self.corner[1] + y)):
            low, high = self.cells_between(axis)
            place.append(_copied_cell(mode, axis.size, position))
            has_cells &= (position >= low) & (position < high)
            has_source &= place[-1].within(axis.size)
        row = (
            self._source
            + address_at(code.integer(0), self.sizes.source[:5], [*self._plane, *place]) * self.element.size
        )
        first, end = self.corner[2] * channels, (self.corner[2] + self.lengths[2]) * channels
        real_end = has_source.select(end.min(width.size * channels), 0)
        low, high = self.cells_between(width)
        counted_end = has_cells.select(end.min(high * channels), first)

        with code.loop(first, end, lanes) as start:

            def between(low: Operand, high: Value) -> Value:
                return code.first_lanes(high - start, lanes) & ~code.first_lanes(low - start, lanes)

            def read(mask: Value) -> Value:
                return self.element.read(row + start * self._pitch(), mask, self.variant.spacings.source, self._pitch())

            offset, whence = self.staged_row(z, y) + (start - first), (self.corner[0] + z, self.corner[1] + y, start)
            with code.either((start >= 0) & (start + lanes <= real_end) & has_cells, likely=True) as (inner, edge):
                with inner:
                    code.prefetch(row + start * self._pitch() + 2 * self.sizes.source[4] * self.element.size)
                    every_lane = code.constant(BIT, 1, lanes)
                    put(Cells(offset, read(every_lane), every_lane, whence))
                with edge:
                    values = read(between(0, real_end))
                    if mode and mode is not PaddingMode.ZEROS:
                        values = self._with_copies(values, row, start, end.min(start + lanes))
                    put(Cells(offset, values, between(low * channels, counted_end), whence))

    def fill(self, lanes: int, put: Callable[[Cells], None], after_row: Callable[[Value], None] | None = None) -> None:
        """Hand every cell under the unit's windows to `put`, and then where its row is staged to `after_row`."""
        with self.code.loop(0, self.lengths[0]) as z, self.code.loop(0, self.lengths[1]) as y:
            self.code.return_if_stopped()
            self._fill_row(z, y, lanes, put)
            if after_row:
                after_row(self.staged_row(z, y))

    def write(self, lanes: int, finish: Callable[[Value, list[Value], Value], Sequence[Value]]) -> None:
        """`finish` takes an offset among the results, their place and a mask. It gives them, and any indices."""
        code, variant, sizes = self.code, self.variant, self.sizes
        tensors = [(self.element, self._target, sizes.target, variant.spacings.target)]
        if variant.index_dtype:
            tensors.append((Element(code, variant.index_dtype), self._indices, sizes.indices, variant.spacings.indices))
        with code.loop(0, self.outputs[0]) as z, code.loop(0, self.outputs[1]) as y:
            corner = [self.first[0] + z, self.first[1] + y, self.first[2]]

            def write(offset: Value, mask: Value) -> None:
                columns = cells_at(self.first[2], offset, variant.channels, lanes, is_long=False)
                results = finish(self.results_row(z, y) + offset, [*corner[:2], columns], mask)
                for (element, start, strides, spacing), result in zip(tensors, results, strict=False):
                    at = address_at(offset if spacing else offset * strides[5], strides, [*self._plane, *corner])
                    code.prefetch(start + (at + 2 * strides[4]) * element.size, write=True)
                    element.write(
                        start + at * element.size,
                        mask,
                        spacing,
                        strides[5] * element.size,
                        result.resized(element.stored),
                    )

            code.each_vector(self.outputs[2] * variant.channels, lanes, write)


@contextmanager
def each_unit(variant: StageVariant, code: Code, numbers: Value, arguments: Sequence[Value]) -> Iterator[Stage]:
    """A staged kernel's tensors are the source, this thread's scratch memory, the target and the indices."""
    *tensors, start, stop = arguments
    sizes = unpack(code, numbers, StageSizes())
    with code.odometer(start, stop, sizes.grid()) as place:
        yield Stage(variant, sizes, tensors, place)


class Lanes(NamedTuple):
    """Which windows along a row make one vector."""

    width: int
    channels: int
    stride: int  # 0 if it is too large for a shuffle, so that a vector has the channels of one window

    @property
    def elements(self) -> int:
        """How many of its lanes are results."""
        return self.width if self.stride == 1 else (self.width // self.channels if self.stride else 1) * self.channels

    @property
    def spanned(self) -> int:
        """The staged elements among which its windows start."""
        return self.width * max(1, self.stride)

    def picked(self, spanned: Value) -> Value:
        if self.stride <= 1:
            return spanned
        return spanned.pick(
            lane // self.channels * self.channels * self.stride + lane % self.channels for lane in range(self.width)
        )
