"""This module says where one strip's lanes lie in the source and the target.

A strip is one vector of outputs, walked down some rows. Its lanes are neighbouring columns or, in channels-last memory,
neighbouring channels. A unit, the piece of work that threads share out, is the strips of a box of outputs:

    +--------- unit ---------+
    | [ lanes ][ lanes ] ... |   and the same for each of the unit's channels
    |     |        |         |
    |     v        v         |
    +------------------------+
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from opserve_core.arrays.dtypes import Dtype
from opserve_core.geometry.padding_modes import PaddingMode
from opserve_kernels.runtime.buffers import CACHE_LINE

from ...jit.code import BIT, I32, I64, Code, Operand, Value, Variable
from ...jit.elements import Element, convolved_element
from ...jit.machine import machine
from ...windows import address_at, window_start
from .streaming import Stream
from .variants import PaddingRule, WindowSizes, WindowVariant


class StripOutput:
    """This writes a strip's results to the target, or to the indices."""

    def __init__(
        self, walk: "Walk", base: Value, dtype: Dtype, strides: Sequence[Value], spacing: int, prefetch_bytes: Value
    ) -> None:
        self.base, self.strides, self.spacing, self.prefetch_bytes = base, strides, spacing, prefetch_bytes
        self.element = Element(walk.code, dtype)
        self.pitch = strides[1] * walk.sizes.multiplier if walk.variant.across_channels else strides[4]
        self.stream = Stream(walk.code) if walk.variant.can_stream else None

    def address(self, cell: Sequence[Value]) -> Value:
        return address_at(self.base, self.strides, cell)

    def write(self, cell: Sequence[Value], live: Value, stored: Value) -> None:
        address, nbytes = self.address(cell), self.spacing * live.lanes * self.element.size
        if self.stream:
            address += self.stream.shift
        for line in range(0, nbytes, CACHE_LINE):
            self.element.code.prefetch(address + self.prefetch_bytes + line, write=True)
        self.element.write(address, live, self.spacing, self.pitch, stored)
        if self.stream:
            self.stream.send_some(nbytes)


class Walk:
    """A walk goes over a kernel's tensors, and holds what all of its strips share."""

    def __init__(self, code: Code, variant: WindowVariant, sizes: WindowSizes, tensors: Sequence[Value]) -> None:
        self.code, self.variant, self.sizes = code, variant, sizes
        self.source, self.filters, target, indices = tensors
        self.bias = indices  # A convolution has no indices.
        self.element = (convolved_element if variant.is_weighted else Element)(code, variant.dtype)
        self.lanes = variant.lanes
        self.position_type = I64 if variant.long_positions else I32
        self.lane = code.vector(self.position_type, range(self.lanes))
        self.padding = variant.statistic.padding if variant.statistic else 0
        self.strip_channels, self.strip_columns = (self.lanes, 1) if variant.across_channels else (1, self.lanes)
        self.source_pitch = sizes.source[1] if variant.across_channels else sizes.source[4] * sizes.axes[2].stride
        self.cursor = Variable(self.source)  # A tile with `contiguous_units` prefetches from here.
        spacings, ahead = variant.spacings, sizes.prefetch_bytes
        self.outputs = [StripOutput(self, target, variant.result_dtype, sizes.target, spacings.target, ahead[1])]
        if variant.index_dtype:
            self.outputs.append(
                StripOutput(self, indices, variant.index_dtype, sizes.indices, spacings.indices, ahead[2])
            )

    @contextmanager
    def units(self, start: Value, stop: Value) -> Iterator[list[Value]]:
        """Yield each unit's place in `WindowSizes.grid`."""
        # A channels-last slice outgrows the cache. Where windows share slices, a band goes through all of them first.
        window = self.variant.tile and self.variant.tile.window
        shared = self.variant.across_channels and window and window[0].extent > window[0].stride
        order = [0, 1, 3, 4, 2, 5] if shared else list(range(6))
        grid = self.sizes.grid()
        with self.code.odometer(start, stop, [grid[at] for at in order]) as digits:
            yield [digits[order.index(at)] for at in range(6)]

    @property
    def taps(self) -> Value:
        depth, height, width = self.sizes.axes
        count: Value = depth.kernel * height.kernel * width.kernel
        return count

    def filter_address(self, channel: Value, copy: Value, tap: Operand) -> Value:
        """Return the address of a weight.

        Filters lie as (block of channels, copy, tap, lane), and packed ones have the bias after the last tap.
        """
        entries, lanes = self.taps + int(not self.variant.weights_in_place), self.variant.filter_lanes
        offset: Value = (channel * self.sizes.multiplier + copy * lanes) * entries + tap * lanes
        return self.filters + offset * self.variant.filter_dtype.itemsize

    def row_position(self, z: Value, y: Value) -> Value:
        """Return the flat position, in its plane, of a source row's first cell."""
        _, height, width = self.sizes.axes
        position: Value = (z * height.size + y) * width.size
        return position

    def has_cell(self, axis: Any, position: Value) -> Value:
        """Return whether a position along an axis reads a cell. Every one does where the padding holds copies."""
        if self.variant.padding_mode:
            return self.code.constant(BIT, 1, position.lanes)
        return position.within(axis.size)

    def copied_cell(self, size: Value, position: Value) -> Value:
        """Return the cell that a position holds, for padding that `copies_once`.

        Spare rows and lanes get some real cell.
        """
        mode, last = self.variant.padding_mode, size - 1
        if mode is PaddingMode.REFLECT:
            position = position.max(0 - position).min(2 * last - position)
        elif mode is PaddingMode.SYMMETRIC:
            position = position.max(-1 - position).min(2 * last + 1 - position)
        elif mode is PaddingMode.CIRCULAR:
            position = (position < 0).select(position + size, (position > last).select(position - size, position))
        return position.min(last).max(0) if mode else position

    def copied_column(self, column: Value) -> Value:
        """Return the `copied_cell` along a row, whose columns may be interleaved channels."""
        channels, width = self.variant.interleaved, self.sizes.axes[2]
        if channels == 1 or not self.variant.padding_mode:
            return self.copied_cell(width.size, column)
        in_padded_row: Value = column + width.before
        pixel = in_padded_row // channels - width.before // channels
        return self.copied_cell(width.size // channels, pixel) * channels + in_padded_row % channels

    def zeros(self) -> Value:
        return self.code.constant(self.element.working, 0, self.lanes)


class Columns:
    """These are the output columns from `first` on, and the source columns under them."""

    def __init__(self, walk: Walk, first: Value) -> None:
        self.walk, self.first = walk, first
        self.axis: Any = walk.sizes.axes[2]
        self.start = window_start(self.axis, first)
        # When the lanes are channels, they all share one column.
        self.outputs = first if walk.variant.across_channels else walk.lane + first
        self.starts = self.start if walk.variant.across_channels else walk.lane * self.axis.stride + self.start
        self.last = (first + walk.strip_columns).min(self.axis.out) - 1
        self.touch_padding = (self.start < 0) | (window_start(self.axis, self.last) + self.axis.extent > self.axis.size)

    def inside(self, offset: Operand) -> Value:
        return self.walk.has_cell(self.axis, self.starts + offset)


@dataclass
class Strip:
    walk: Walk
    columns: Columns
    image: Value
    channel: Value
    copy: Value
    depth: Value
    rows: tuple[Value, Value]

    def __post_init__(self) -> None:
        walk, sizes = self.walk, self.walk.sizes
        across_channels = walk.variant.across_channels
        left = sizes.channels - self.channel if across_channels else self.columns.axis.out - self.columns.first
        fills_lanes = walk.variant.tile and walk.variant.tile.fills_lanes
        self.live: Value = walk.code.constant(BIT, 1, walk.lanes) if fills_lanes else walk.lane < left.min(walk.lanes)
        self._padding_rule: Value = self._checked_padding_rule() if walk.variant.checks_weights else sizes.padding_rule
        # This is the offset of the first lane's window, in row and slice 0 of its plane.
        self.offset: Value = (
            self.image * sizes.source[0] + self.channel * sizes.source[1] + self.columns.start * sizes.source[4]
        )

    def source_row(self, z: Value, y: Value) -> Value:
        strides: Sequence[Value] = self.walk.sizes.source
        depth, height, _ = self.walk.sizes.axes
        z, y = self.walk.copied_cell(depth.size, z), self.walk.copied_cell(height.size, y)
        return self.walk.source + self.offset + z * strides[2] + y * strides[3]

    def address_in(self, row: Value, column: Value) -> Value:
        """Return the address of any column of a source row, or of one for each lane."""
        stride: Value = self.walk.sizes.source[4]
        return row + (column.resized(I64) - self.columns.start) * stride

    def read_columns(self, row: Value, column: Value, mask: Value) -> Value:
        """Read one tap as `read` does, where each lane may have any column."""
        walk, address = self.walk, self.address_in(row, column)
        if column.lanes:
            return walk.element.gather(address, mask, walk.padding)
        return walk.element.read(address, mask, walk.variant.spacings.source, walk.source_pitch, walk.padding)

    def read(self, row: Value, offset: Value, mask: Value) -> Value:
        """Read one tap, for any strides, and touch no memory outside `mask`."""
        walk, columns = self.walk, self.columns
        if not walk.variant.padding_mode:
            return self.read_columns(row, columns.start + offset, mask)
        value = Variable(walk.zeros())
        rightmost = window_start(columns.axis, columns.last) + offset
        with walk.code.either((columns.start + offset >= 0) & (rightmost < columns.axis.size)) as (inner, edge):
            with inner:
                value.value = self.read_columns(row, columns.start + offset, mask)
            with edge:
                value.value = self.read_columns(row, walk.copied_column(columns.starts + offset), mask)
        return value.value

    def cell(self, row: Value) -> tuple[Value, ...]:
        """Return the first lane's place in an output."""
        return self.image, self.channel * self.walk.sizes.multiplier + self.copy, self.depth, row, self.columns.first

    def write(self, row: Value, *results: Value) -> None:
        """Write one row of results, as they are in memory, and then any indices."""
        for output, result in zip(self.walk.outputs, results, strict=False):
            stored = result.resized(output.element.stored)
            if machine().masks_are_free or self.walk.variant.across_channels or output.spacing != 1:
                output.write(self.cell(row), self.live, stored)
                continue
            with self.walk.code.either(row < self._end_of_unmasked_rows(output), likely=True) as (whole, masked):
                with whole:
                    output.write(self.cell(row), self.walk.code.constant(BIT, 1, self.walk.lanes), stored)
                with masked:
                    output.write(self.cell(row), self.live, stored)

    def _end_of_unmasked_rows(self, output: StripOutput) -> Value:
        """Return the row before which the strip may store all of its lanes.

        In a narrow and dense output, the spare lanes fall on the strip's next row, which is written later.
        """
        width, lanes = self.columns.axis.out, self.walk.lanes
        is_dense = output.strides[3].equals(width * output.element.size)
        spills_into_one_row = self.columns.first.equals(0) & is_dense & (2 * width >= lanes)
        is_whole: Value = self.columns.first + lanes <= width
        return is_whole.select(self.rows[1], spills_into_one_row.select(self.rows[1] - 1, 0))

    def write_sums(self, row: Value, sums: Value) -> None:
        """Round a convolution's sums to the result's type, and write them."""
        self.write(row, self.walk.outputs[0].element.rounded(sums))

    def weight(self, tap: Operand) -> Value:
        """Return one tap of each lane's filter."""
        walk, variant = self.walk, self.walk.variant
        # Interleaved channels have a block of filters for each channel that a strip can start with.
        channel = self.columns.first % variant.interleaved * walk.lanes if variant.interleaved > 1 else self.channel
        lanes = walk.lanes if variant.filter_lanes > 1 else 0
        address = walk.filter_address(channel, self.copy, tap)
        return walk.code.load(address, walk.element.working, lanes).spread(walk.lanes)

    def bias(self) -> Value:
        walk = self.walk
        if not walk.variant.weights_in_place:
            return self.weight(walk.taps)
        address = walk.bias + (self.channel * walk.sizes.multiplier + self.copy) * walk.sizes.bias_stride
        return walk.code.load(address, walk.element.working).spread(walk.lanes)

    def _checked_padding_rule(self) -> Value:
        walk, code = self.walk, self.walk.code
        differences = Variable(walk.zeros())
        with code.loop(0, walk.taps, walk.lanes) as tap:
            address = walk.filter_address(self.channel, self.copy, tap)
            weights = code.load_masked(address, walk.lane < (walk.taps - tap).min(walk.lanes), walk.zeros())
            differences.value += weights - weights
        has_nan = differences.value.either_nan(differences.value).any()
        return has_nan.select(code.constant(I64, int(PaddingRule.MULTIPLIES_ZERO)), int(PaddingRule.EITHER))

    def padding_rule_is(self, rule: PaddingRule) -> Value:
        return self._padding_rule.equals(int(rule))
