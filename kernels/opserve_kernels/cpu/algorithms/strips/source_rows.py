"""This module says how a tile reads.

Loads are whole vectors, and padding is put in afterwards, so no masked load is needed. The kernel makes sure that what
they read past a row's ends is still inside the tensor's storage.
"""

from opserve_kernels.runtime.buffers import CACHE_LINE

from ...jit.code import BIT, I64, Value, Variable
from .strip import Strip, Walk
from .variants import WindowVariant


def cells_read(variant: WindowVariant) -> int:
    """Return how many neighbouring elements a tile reads: of a row or, across channels, of a pixel."""
    width = variant.tiled.window[2]
    if variant.across_channels:
        return variant.lanes
    return (width.extent - 1) // width.stride * width.stride + variant.lanes * width.stride


def blank_row(walk: Walk) -> Value:
    """Return the address of a row of padding."""
    cells = cells_read(walk.variant)
    address = walk.code.stack(cells * walk.element.size)
    walk.code.store(address, walk.element.raw(walk.padding, cells))
    return address


class SourceRow:
    """A source row is one row under a strip. Its taps are loaded on demand, with padding in place."""

    def __init__(self, strip: Strip, blank: Value, z: Value, y: Value, real: Value) -> None:
        self.strip, self.blank, self.z, self.y, self.real = strip, blank, z, y, real
        walk = strip.walk
        self.width, self.address = walk.variant.tiled.window[2], strip.source_row(z, y)
        if walk.variant.across_channels:
            unseen = [self._pixel(offset) for offset in self.width.offsets[-self.width.stride :]]
        elif walk.variant.contiguous_units:
            unseen = []
        else:
            unseen = [self.address + walk.lanes * walk.element.size * at for at in range(self.width.stride)]
        for address in unseen:
            for line in range(0, walk.lanes * walk.element.size, CACHE_LINE):
                walk.code.prefetch(address + walk.sizes.prefetch_bytes[0] + line)

    def _pixel(self, offset: int) -> Value:
        columns = self.strip.columns
        column = columns.start + offset
        return self._cell_at(column) if self.width.may_pad(offset) else self.strip.address_in(self.address, column)

    def _cell_at(self, column: Value) -> Value:
        return self.strip.address_in(self.address, self.strip.walk.copied_column(column))

    def _with_copied_padding(self, cells: Value, offset: int) -> Value:
        """Load each cell of padding that this tap can lie on, and put it in the lane that has it."""
        walk, columns, width = self.strip.walk, self.strip.columns, self.width
        left = [walk.code.constant(I64, column) for column in range(offset - width.padded_before, 0)]
        right = [columns.axis.size + past for past in range(offset + width.padded_after + 1 - width.extent)]
        patched = Variable(cells)
        with walk.code.when(columns.touch_padding & int(bool(left + right)), likely=False):
            for column in left + right:
                copy = walk.element.widen(walk.code.load(self._cell_at(column), walk.element.stored))
                patched.value = (columns.starts + offset).equals(column).select(copy, patched.value)
        return patched.value

    def inside(self, offset: int) -> Value:
        """Return whether a tap is inside the row: for each lane, or for all if they are channels."""
        return self.strip.columns.inside(offset) if self.width.may_pad(offset) else self.real.code.constant(BIT, 1)

    def tap(self, offset: int) -> Value:
        walk, width = self.strip.walk, self.width
        code, element = walk.code, walk.element
        if walk.variant.across_channels:
            address = (self.real & self.inside(offset)).select(self._pixel(offset), self.blank)
            return element.widen(code.load(address, element.stored, walk.lanes))
        phase = offset % width.stride
        address = self.real.select(self.address, self.blank) + (offset - phase) * element.size
        cells = code.load(address, element.stored, walk.lanes * width.stride)
        cells = element.widen(cells.pick(range(phase, cells.lanes, width.stride)))
        if walk.variant.padding_mode:
            return self._with_copied_padding(cells, offset)
        return self.inside(offset).select(cells, walk.padding)
