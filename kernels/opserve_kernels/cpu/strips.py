"""Where one strip's lanes lie in the source and the target."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import numpy as np

from ..buffers import CACHE_LINE
from .code import I32, I64, Code, Operand, Value, Variable
from .elements import Element
from .streaming import Stream
from .sweep import Sweep, Variant


def address_at(base: Value, strides: Sequence[Value], cell: Sequence[Value]) -> Value:
    return sum((at * stride for at, stride in zip(cell, strides, strict=True)), base)


@dataclass
class Output:
    """The target or the indices."""

    element: Element
    base: Value
    strides: Sequence[Value]
    step: int
    pitch: Value
    ahead: Value
    stream: Stream | None

    def address(self, cell: Sequence[Value]) -> Value:
        return address_at(self.base, self.strides, cell)

    def write(self, cell: Sequence[Value], live: Value, stored: Value) -> None:
        address, nbytes = self.address(cell), self.step * live.lanes * self.element.size
        if self.stream:
            address += self.stream.shift
        for line in range(0, nbytes, CACHE_LINE):
            self.element.code.prefetch(address + self.ahead + line, write=True)
        self.element.write(address, live, self.step, self.pitch, stored)
        if self.stream:
            self.stream.send_some(nbytes)


class Frame:
    """What all strips of a kernel share."""

    def __init__(self, code: Code, variant: Variant, sweep: Sweep, tensors: Sequence[Value]) -> None:
        self.code, self.variant, self.sweep = code, variant, sweep
        self.source, self.filters, target, indices = tensors
        self.element = Element(code, variant.dtype)
        self.padding_rule = indices  # a convolution has no indices
        self.lanes = variant.lanes
        self.position = I64 if variant.wide else I32
        self.lane = code.vector(self.position, range(self.lanes))
        self.fill = self.element.lowest if variant.job == "pool" else 0
        self.channel_step, self.column_step = (self.lanes, 1) if variant.across_channels else (1, self.lanes)
        self.source_pitch = sweep.source[1] if variant.across_channels else sweep.source[4] * sweep.axes[2].stride
        self.cursor = Variable(self.source)  # of an `ordered` tile's prefetches
        self.outputs = [self._output(target, variant.dtype, sweep.target, variant.target_step, sweep.ahead[1])]
        if variant.index_dtype:
            dtype = np.dtype(variant.index_dtype)
            self.outputs.append(self._output(indices, dtype, sweep.indices, variant.index_step, sweep.ahead[2]))

    def _output(self, base: Value, dtype: np.dtype[Any], strides: Sequence[Value], step: int, ahead: Value) -> Output:
        pitch = strides[1] * self.sweep.multiplier if self.variant.across_channels else strides[4]
        stream = Stream(self.code) if self.variant.can_stream else None
        return Output(Element(self.code, dtype), base, strides, step, pitch, ahead, stream)

    @contextmanager
    def units(self, start: Value, stop: Value) -> Iterator[list[Value]]:
        """Each unit's place in `Sweep.grid`."""
        # A channels-last slice outgrows the cache. Where windows share slices, a band goes through all of them first.
        window = self.variant.window
        shared = self.variant.across_channels and window and window[0].extent > window[0].stride
        order = [0, 1, 3, 4, 2, 5] if shared else list(range(6))
        grid = self.sweep.grid()
        with self.code.odometer(start, stop, [grid[at] for at in order]) as digits:
            yield [digits[order.index(at)] for at in range(6)]

    def filter_address(self, channel: Value, copy: Value, tap: Operand) -> Value:
        """Filters lie as (block of channels, copy, tap, lane), with the bias after the last tap."""
        depth, height, width = self.sweep.axes
        entries: Value = depth.kernel * height.kernel * width.kernel + 1
        offset: Value = (channel * self.sweep.multiplier + copy * self.channel_step) * entries + tap * self.channel_step
        return self.filters + offset * self.variant.filter_dtype.itemsize

    def zeros(self) -> Value:
        return self.code.constant(self.element.working, 0, self.lanes)


def window_start(axis: Any, cell: Operand) -> Value:
    start: Value = axis.stride * cell - axis.before
    return start


class Columns:
    """The output columns from `first` on, and the source columns under them."""

    def __init__(self, frame: Frame, first: Value) -> None:
        self.frame, self.first = frame, first
        self.axis: Any = frame.sweep.axes[2]
        self.start = window_start(self.axis, first)
        # One position for all lanes when they are channels.
        self.starts = self.start if frame.variant.across_channels else frame.lane * self.axis.stride + self.start
        self.last = (first + frame.column_step).min(self.axis.out) - 1

    def inside(self, offset: Operand) -> Value:
        return (self.starts + offset).within(self.axis.size)


@dataclass
class Strip:
    frame: Frame
    columns: Columns
    image: Value
    channel: Value
    copy: Value
    depth: Value
    rows: tuple[Value, Value]

    def __post_init__(self) -> None:
        frame, sweep = self.frame, self.frame.sweep
        across_channels = frame.variant.across_channels
        left = sweep.channels - self.channel if across_channels else self.columns.axis.out - self.columns.first
        self.live: Value = frame.lane < left.min(frame.lanes)
        # Of the first lane's window, in row and slice 0 of its plane.
        self.offset: Value = (
            self.image * sweep.source[0] + self.channel * sweep.source[1] + self.columns.start * sweep.source[4]
        )

    def source_row(self, z: Value, y: Value) -> Value:
        strides: Sequence[Value] = self.frame.sweep.source
        return self.frame.source + self.offset + z * strides[2] + y * strides[3]

    def read(self, row: Value, offset: Value, mask: Value) -> Value:
        """One tap, for any strides, touching no memory outside `mask`."""
        frame = self.frame
        address = row + offset * frame.sweep.source[4]
        return frame.element.read(address, mask, frame.variant.source_step, frame.source_pitch, frame.fill)

    def cell(self, row: Value) -> tuple[Value, ...]:
        """The first lane's place in an output."""
        return self.image, self.channel * self.frame.sweep.multiplier + self.copy, self.depth, row, self.columns.first

    def write(self, row: Value, stored: Value) -> None:
        self.frame.outputs[0].write(self.cell(row), self.live, stored)

    def write_indices(self, row: Value, flat: Value) -> None:
        indices = self.frame.outputs[1]
        indices.write(self.cell(row), self.live, flat.resized(indices.element.stored))

    def weight(self, tap: Operand) -> Value:
        """One tap of each lane's filter."""
        frame = self.frame
        address = frame.filter_address(self.channel, self.copy, tap)
        lanes = frame.lanes if frame.variant.across_channels else 0
        return frame.code.load(address, frame.element.working, lanes).spread(frame.lanes)


def piece(number: Value, length: Value, whole: Value) -> tuple[Value, Value]:
    """The start and end of one of the pieces of `length` into which `whole` is cut."""
    return number * length, ((number + 1) * length).min(whole)
