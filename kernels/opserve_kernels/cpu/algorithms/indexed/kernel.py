"""This module emits the kernels that follow indices: unpooling, its backward, and pooling's backward.

    for each cell of a plane:
        place = planes[its index]
        place = cell, or cell = place, or place += cell

Each pairs the cells of one tensor with places in the planes of another. One thread visits a plane's cells, in
row-major order, so the last duplicate wins and sums do not depend on timing.
"""

import enum
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from opserve_core.arrays.dtypes import sum_dtype
from opserve_core.geometry.windows import Axis

from ...jit.code import BIT, F64, I64, Code, Value, Variable
from ...jit.elements import Element
from ...jit.machine import machine
from ...jit.packing import unpack
from ...windows import address_at, piece

# Planes are cleared this far ahead of the indices, so that what is written next is still in the first-level cache.
CLEAR_AHEAD_BYTES = 8 << 10


class Move(enum.Enum):
    SCATTER = enum.auto()  # This is unpooling.
    GATHER = enum.auto()  # This is unpooling's gradient.
    ADD = enum.auto()  # This is pooling's gradient, whose indices must also lie in their windows.


@dataclass(frozen=True, kw_only=True)
class IndexedVariant:
    move: Move
    dtype: np.dtype[Any]
    index_dtype: np.dtype[Any]
    channels_last: bool  # This says how the planes lie.
    index_spacing: int = 0  # This and the rest are for checking an index against its window.
    rank: int = 0
    dilated: bool = False
    scattered: bool = False  # The planes, which are only read, have any strides.

    @property
    def sums_aside(self) -> bool:
        """Return whether a unit is summed in a float32 buffer, and rounded from there."""
        return self.move is Move.ADD and self.dtype.itemsize == 2


@dataclass(frozen=True)
class IndexedSizes:
    """These sizes are read at run time, and strides are in bytes.

    The planes have no gaps, unless the variant is `scattered`.
    """

    shape: tuple[Any, ...] = (0,) * 5  # This is the shape of the cells.
    cells: tuple[Any, ...] = (0,) * 5
    indices: tuple[Any, ...] = (0,) * 5
    plane: Any = 0  # Each plane has this many places.
    unit_channels: Any = 0
    axes: tuple[Any, ...] = (Axis(),) * 3
    plane_shape: tuple[Any, ...] = (0,) * 3
    plane_strides: tuple[Any, ...] = (0,) * 5


class _Writer:
    def __init__(self, variant: IndexedVariant, code: Code, sizes: IndexedSizes, tensors: Sequence[Value]) -> None:
        self.variant, self.code, self.sizes = variant, code, sizes
        self.cells, self.indices, self.planes, self.buffer = tensors
        self.element, self.index = Element(code, variant.dtype), Element(code, variant.index_dtype)
        self.place_size = sum_dtype(variant.dtype).itemsize if variant.sums_aside else variant.dtype.itemsize
        # This counts the elements from one place in a plane to the next.
        self.pitch: Value = sizes.shape[1] if variant.channels_last else code.constant(I64, 1)
        self.failed = Variable(code.constant(BIT, 0))

    def _check_windows(self, cell: list[Value], end: Value) -> None:
        """Check a run of indices, along the channels or the row, against their windows."""
        code, sizes, along = self.code, self.sizes, 1 if self.variant.channels_last else 4
        lane = code.vector(I64, range(machine().vector_bytes // 8))
        wrong = Variable(code.constant(BIT, 0, lane.lanes))
        with code.stoppable_loop(cell[along], end, lane.lanes) as first:
            cell = [first if axis == along else at for axis, at in enumerate(cell)]
            live, address = lane + first < end, address_at(self.indices, sizes.indices, cell)
            rest = self.index.read(address, live, self.variant.index_spacing, sizes.indices[along]).as_float64()
            cell[along] = lane + first
            for at in range(2, 2 - self.variant.rank, -1):
                axis, position = sizes.axes[at], rest
                if at > 3 - self.variant.rank:
                    rest, position = rest.divided(axis.size.cast("sitofp", F64))
                start = cell[2 + at].as_float64() * axis.stride.cast("sitofp", F64)
                parts = axis.parts.cast("sitofp", F64)
                offset = position * parts - (start - axis.before.cast("sitofp", F64))
                outside = (offset <= 0 - parts) | (offset >= axis.extent.cast("sitofp", F64))
                if self.variant.dilated:
                    outside |= offset.divided(axis.dilation.cast("sitofp", F64))[1] > 0
                wrong.value |= live & outside
        self.failed.value |= wrong.value.any()

    def _clear(self, planes: Value, channels: Value, start: Value, stop: Value) -> None:
        code, step = self.code, self.pitch * self.place_size
        with code.either(channels.equals(self.pitch)) as (whole, part):
            with whole:
                code.clear(planes + start * step, (stop - start) * step)
            with part, code.loop(start, stop) as place:
                code.clear(planes + place * step, channels * self.place_size)

    def _move(self, cell: Value, place: Value) -> None:
        code, element = self.code, self.element
        if self.variant.move is Move.SCATTER:
            code.store(place, element.widen(code.load(cell, element.stored)))
        elif self.variant.move is Move.GATHER:
            code.store(cell, element.widen(code.load(place, element.stored)))
        else:
            code.store(place, code.load(place, element.working) + element.widen(code.load(cell, element.stored)))

    def _round(self, planes: Value, count: Value) -> None:
        code, element = self.code, self.element
        lane = code.vector(I64, range(machine().vector_bytes // 4))
        with code.loop(0, count, lane.lanes) as at:
            sums = code.load(self.buffer + at * 4, element.working, lane.lanes)
            element.write(planes + at * 2, lane < count - at, 1, at, element.narrow(sums))

    def unit(self, image: Value, channels: tuple[Value, Value]) -> None:
        variant, code, sizes = self.variant, self.code, self.sizes
        first, count = channels[0], channels[1] - channels[0]
        offset = image * sizes.shape[1] * sizes.plane + (first if variant.channels_last else first * sizes.plane)
        output = self.planes + offset * self.element.size
        planes = self.buffer if variant.sums_aside else output
        ahead = code.constant(I64, CLEAR_AHEAD_BYTES) // (count * self.place_size) + 1
        # Places below this are cleared, so one comparison both checks an index and says when to clear more.
        cleared = Variable(sizes.plane if variant.move is Move.GATHER else code.constant(I64, 0))

        def visit(cell: list[Value]) -> None:
            index = code.load(address_at(self.indices, sizes.indices, cell), self.index.stored).resized(I64)
            safe = Variable(index)
            with code.when(~index.within(cleared.value), likely=False):
                self.failed.value |= ~index.within(sizes.plane)
                safe.value = index.within(sizes.plane).select(index, 0)
                stop = (safe.value + ahead).min(sizes.plane).max(cleared.value)
                if variant.move is not Move.GATHER:
                    self._clear(planes, count, cleared.value, stop)
                cleared.value = stop
            place = planes + (safe.value * self.pitch + (cell[1] - first)) * self.place_size
            if variant.scattered:
                row, x = safe.value // sizes.plane_shape[2], safe.value % sizes.plane_shape[2]
                z, y = row // sizes.plane_shape[1], row % sizes.plane_shape[1]
                place = address_at(self.planes, sizes.plane_strides, [image, cell[1], z, y, x])
            code.prefetch(place + 2 * CLEAR_AHEAD_BYTES, write=variant.move is not Move.GATHER)
            self._move(address_at(self.cells, sizes.cells, cell), place)

        with code.loop(0, sizes.shape[2]) as z, code.loop(0, sizes.shape[3]) as y:
            if variant.channels_last:
                with code.loop(0, sizes.shape[4]) as x:
                    if variant.move is Move.ADD:
                        self._check_windows([image, first, z, y, x], channels[1])
                    with code.stoppable_loop(*channels) as channel:
                        visit([image, channel, z, y, x])
            else:
                if variant.move is Move.ADD:
                    self._check_windows([image, first, z, y, code.constant(I64, 0)], sizes.shape[4])
                with code.stoppable_loop(0, sizes.shape[4]) as x:
                    visit([image, first, z, y, x])
        if variant.move is not Move.GATHER:
            self._clear(planes, count, cleared.value, sizes.plane)
        if variant.sums_aside:
            self._round(output, sizes.plane * count)


def write_indexed_kernel(variant: IndexedVariant, code: Code, numbers: Value, *arguments: Value) -> Value:
    """Emit the kernel, whose tensors are the cells, their indices, the planes, and this thread's buffer for float32
    sums.
    """
    *tensors, start, stop = arguments
    sizes = unpack(code, numbers, IndexedSizes())
    writer = _Writer(variant, code, sizes, tensors)
    batch, channels = sizes.shape[:2]
    groups = (channels + sizes.unit_channels - 1) // sizes.unit_channels
    with code.odometer(start, stop, [batch, groups]) as (image, group):
        writer.unit(image, piece(group, sizes.unit_channels, channels))
    return writer.failed.value
