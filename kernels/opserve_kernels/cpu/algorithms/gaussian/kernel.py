"""This module emits the kernel that filters along rows and then down columns, with both in the cache.

    for each strip of columns, and each group of rows in it:
        for each source row that is new under the group:
            copy it, with its padding, as the type of the sums
            filter along that copy, into a ring that holds the latest rows
        for each block of the group: filter down the ring, round, and write

The two taps at each distance have one weight, so their cells are added first. That halves the products.
"""

from collections.abc import Callable, Sequence

from opserve_kernels.runtime.buffers import CACHE_LINE

from ...jit.code import I32, Code, Operand, Value, Variable, Variables
from ...jit.elements import Element
from ...jit.packing import unpack
from ...windows import address_at, piece
from .variants import GaussianSizes, GaussianVariant

# Floats are halved as they are copied, so that the sum of two cannot overflow. The weights down the ring undo that.
FLOAT_SCALE = 0.5
COPIED_VECTORS = 2  # A row is copied this many vectors at a time.


def scratch_layout(sizes: GaussianSizes, variant: GaussianVariant) -> list[Operand]:
    """Return the bytes of the scratch memory's parts: the ring, the copy's left padding, its rest, and the table."""
    halo = (sizes.cells.radius * sizes.channels * variant.summed.itemsize + CACHE_LINE - 1) & -CACHE_LINE
    spare = 2 * COPIED_VECTORS * CACHE_LINE
    return [sizes.ring_rows * sizes.pitch, halo, sizes.pitch + halo + spare, 2 * 8 * sizes.ring_rows]


class _Scratch:
    """This is one thread's scratch memory. Its table lists the ring's rows twice, so any window's are neighbours."""

    def __init__(self, start: Value, sizes: GaussianSizes, variant: GaussianVariant) -> None:
        code, (ring_bytes, left_bytes, rest_bytes, _) = start.code, scratch_layout(sizes, variant)
        self.copy = start + ring_bytes + left_bytes  # This is where the strip's first cell goes.
        self._table = self.copy + rest_bytes
        # Spare lanes must not meet old bytes, as subnormals are slow.
        code.clear(start + ring_bytes, self._table - start - ring_bytes)
        with code.loop(0, sizes.ring_rows) as slot:
            for entry in (slot, slot + sizes.ring_rows):
                code.store(self._table + 8 * entry, start + slot * sizes.pitch)

    def ring_row(self, slot: Value) -> Value:
        return slot.code.load(self._table + 8 * slot)


class _Strip:
    """A strip is some columns of one plane. Offsets into it count elements."""

    def __init__(
        self,
        variant: GaussianVariant,
        sizes: GaussianSizes,
        scratch: _Scratch,
        tensors: Sequence[Value],
        place: Sequence[Value],
    ) -> None:
        source, target, self._weights_down = tensors
        *plane, number = place
        self.code = code = number.code
        self.variant, self.sizes, self.scratch = variant, sizes, scratch
        self.source, self.summed, self.target = (Element(code, dtype) for dtype in variant[:3])
        self._source = address_at(source, [walk.source_stride for walk in sizes.planes], plane)
        self._target = address_at(target, [walk.target_stride for walk in sizes.planes], plane)
        self._source_step = code.integer(self.source.size) if variant.source_adjoins else sizes.cells.source_stride
        self._target_step = code.integer(self.target.size) if variant.target_adjoins else sizes.cells.target_stride
        self._weights_along = self._weights_down + (sizes.rows.radius + 1) * self.summed.size
        self.first, self.end = piece(number, sizes.strip, sizes.cells.length)
        self.elements: Value = (self.end - self.first) * sizes.channels

    def _as_summed(self, cells: Value) -> Value:
        if self.source.is_real:
            return cells.resized(self.summed.working) * FLOAT_SCALE
        if self.source.size <= 2:
            return self.source.extended(cells, I32).cast("sitofp", self.summed.working)
        return cells.cast("uitofp" if self.source.is_unsigned else "sitofp", self.summed.working)

    def _copy_row(self, row: Value) -> None:
        """Copy the cells under the strip's windows, from a row at this address."""
        code, cells, channels, step = self.code, self.sizes.cells, self.sizes.channels, self._source_step
        low, high = self.first - cells.radius, self.end + cells.radius
        real_low, real_high = low.max(0), high.min(cells.length)
        origin = self.scratch.copy - self.first * channels * self.summed.size

        def copy_vector(offset: Value, mask: Value) -> None:
            at = real_low * channels + offset
            values = self.source.read(row + at * step, mask, int(self.variant.source_adjoins), step)
            code.store(origin + at * self.summed.size, self._as_summed(values))

        code.each_vector((real_high - real_low) * channels, COPIED_VECTORS * self.variant.lanes, copy_vector)
        for side in ((low, real_low), (real_high, high)):
            with code.loop(0, channels) as channel, code.loop(*side) as position:
                cell = cells.edges.cell_at(position, cells.length)
                stored = code.load(row + (cell.max(0) * channels + channel) * step, self.source.stored, 1)
                value = (cell < 0).select(0, self._as_summed(self.source.widen(stored)))
                code.store(origin + (position * channels + channel) * self.summed.size, value)

    def _filtered(self, weights: Value, radius: Value, block_at: Callable[[Value], Value]) -> list[Value]:
        """Return a block of sums. `block_at` gives the address of the block at a distance from the middle."""
        code, lanes, summed = self.code, self.variant.lanes, self.summed

        def weight(distance: Operand) -> Value:
            return code.load(weights + distance * summed.size, summed.working).spread(lanes)

        def block(distance: Value) -> list[Value]:
            start, vectors = block_at(distance), range(self.variant.vectors)
            return [code.load(start + vector * lanes * summed.size, summed.working, lanes) for vector in vectors]

        sums = Variables(cells * weight(0) for cells in block(code.integer(0)))
        with code.loop(1, radius + 1) as distance:
            shared, taps = weight(distance), zip(sums.values, block(0 - distance), block(distance), strict=True)
            sums.values = [total.plus_product(before + after, shared) for total, before, after in taps]
        return sums.values

    def filter_along(self, position: Value, slot: Value) -> None:
        """Filter the source row at this position, which may lie in the padding, into a row of the ring."""
        code, rows, size, block = self.code, self.sizes.rows, self.summed.size, self.variant.block
        code.return_if_stopped()
        row, ring_row = rows.edges.cell_at(position, rows.length), self.scratch.ring_row(slot)
        with code.either(row >= 0, likely=True) as (has_cells, has_zeros):
            with has_cells:
                self._copy_row(start := self._source + row * rows.source_stride)
                # A single row's strips follow each other.
                next_row = (rows.length > 1).select(rows.source_stride, self.elements * self._source_step)
                upcoming = start + next_row + self.first * self.sizes.channels * self._source_step
                with code.loop(0, self.elements, block) as offset:
                    for line in range(0, block * self.source.size, CACHE_LINE):
                        code.prefetch(upcoming + offset * self._source_step + line)
                    sums = self._filtered(
                        self._weights_along,
                        self.sizes.cells.radius,
                        lambda distance: self.scratch.copy + (offset + distance * self.sizes.channels) * size,
                    )
                    for vector, total in enumerate(sums):
                        code.store(ring_row + (offset + vector * self.variant.lanes) * size, total)
            with has_zeros:
                code.clear(ring_row, self.sizes.pitch)

    def _rounded(self, sums: Value) -> Value:
        target = self.target
        if self.source.is_real or target.is_real or max(self.source.size, target.size) > 2:
            return target.rounded(sums)
        # A mean of small integers is small and no NaN, so it can saturate as an integer, which takes no instruction.
        return sums.rounded().max(target.lowest).min(target.highest).resized(target.stored)

    def filter_down(self, row: Value, top_slot: Value, offset: Value) -> None:
        """Write one block of an output row, whose window starts at this slot of the ring."""
        code, rows, (lanes, block) = self.code, self.sizes.rows, (self.variant.lanes, self.variant.block)
        sums = self._filtered(
            self._weights_down,
            rows.radius,
            lambda distance: self.scratch.ring_row(top_slot + rows.radius + distance) + offset * self.summed.size,
        )
        results = self._rounded(Value.joined(*sums))
        step, count = self._target_step, (self.elements - offset).min(block)
        address = self._target + row * rows.target_stride + (self.first * self.sizes.channels + offset) * step
        with code.either(count.equals(block) & int(self.variant.target_adjoins), likely=True) as (whole, partial):
            with whole:
                code.store(address, results)
                for line in range(0, block * self.target.size, CACHE_LINE):
                    code.prefetch(address + self.sizes.group * rows.target_stride + line, write=True)
            with partial:
                code.store(kept := code.stack(block * self.target.size), results)
                with code.loop(0, count, lanes) as at:
                    vector = code.load(kept + at * self.target.size, self.target.stored, lanes)
                    mask = code.first_lanes(count - at, lanes)
                    self.target.write(address + at * step, mask, int(self.variant.target_adjoins), step, vector)

    def filter_rows(self, first_row: Value, end_row: Value) -> None:
        code, sizes = self.code, self.sizes

        def wrapped(slot: Value) -> Value:
            return slot.unsigned_min(slot - sizes.ring_rows)

        unread, free_slot, top_slot = map(Variable, (first_row - sizes.rows.radius, code.integer(0), code.integer(0)))
        with code.loop(first_row, end_row, sizes.group) as top:
            count = (end_row - top).min(sizes.group)
            with code.loop(unread.value, top + count + sizes.rows.radius) as position:
                self.filter_along(position, free_slot.value)
                unread.value, free_slot.value = position + 1, wrapped(free_slot.value + 1)
            with code.loop(0, self.elements, self.variant.block) as offset, code.loop(0, count) as below:
                self.filter_down(top + below, top_slot.value + below, offset)
            top_slot.value = wrapped(top_slot.value + count)


def write_gaussian_kernel(variant: GaussianVariant, code: Code, numbers: Value, *arguments: Value) -> None:
    """Emit the kernel, whose tensors are the source, this thread's scratch memory, the target and the weights."""
    source, memory, target, weights, start, stop = arguments
    sizes, units_left = unpack(code, numbers, GaussianSizes()), Variable(stop - start)
    scratch = _Scratch(memory, sizes, variant)
    with code.odometer(start, stop, sizes.grid()) as (*place, band):
        # A strip's bands are done in one go, as far as this call has them, so that the ring is filled only once.
        with code.when(band.equals(0) | units_left.value.equals(stop - start)):
            end_row = ((band + units_left.value) * sizes.band).min(sizes.rows.length)
            _Strip(variant, sizes, scratch, (source, target, weights), place).filter_rows(band * sizes.band, end_row)
        units_left.value -= 1
