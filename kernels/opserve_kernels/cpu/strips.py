"""Where one strip's lanes lie in the source and the target."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from ..buffers import CACHE_LINE
from ..tensors import sum_dtype
from .code import I32, I64, Code, Operand, Value
from .elements import Element
from .sweep import Sweep, Variant


class Frame:
    """What all strips of a kernel share."""

    def __init__(self, code: Code, variant: Variant, sweep: Sweep, tensors: Sequence[Value]) -> None:
        self.code, self.variant, self.sweep = code, variant, sweep
        self.source, self.filters, self.target, self.indices = tensors
        self.element = Element(code, variant.dtype)
        self.lanes = variant.lanes
        self.position = I64 if variant.wide else I32
        self.lane = code.vector(self.position, range(self.lanes))
        self.fill = self.element.lowest if variant.job == "pool" else 0
        self.channel_step, self.column_step = (self.lanes, 1) if variant.across_channels else (1, self.lanes)
        self.source_pitch = sweep.source[1] if variant.across_channels else sweep.source[4] * sweep.axes[2].stride

    def output_pitch(self, strides: Sequence[Value]) -> Value:
        multiplier: Value = self.sweep.multiplier
        return strides[1] * multiplier if self.variant.across_channels else strides[4]

    def filter_address(self, channel: Value, copy: Value, tap: Operand) -> Value:
        strides: Sequence[Value] = self.sweep.filters
        return self.filters + channel * strides[0] + copy * strides[1] + strides[2] * tap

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

    def output_row(self, base: Value, strides: Sequence[Value], row: Value) -> Value:
        channel = self.channel * self.frame.sweep.multiplier + self.copy
        for at, stride in zip(
            (self.image, channel, self.depth, self.columns.first), (*strides[:3], strides[4]), strict=True
        ):
            base += at * stride
        return base + row * strides[3]

    def write(self, row: Value, stored: Value) -> None:
        frame = self.frame
        self._put(frame.element, frame.target, frame.sweep.target, frame.variant.target_step, 1, row, stored)

    def write_indices(self, row: Value, flat: Value) -> None:
        frame = self.frame
        element = Element(frame.code, np.dtype(frame.variant.index_dtype))
        self._put(
            element, frame.indices, frame.sweep.indices, frame.variant.index_step, 2, row, flat.resized(element.stored)
        )

    def _put(
        self, element: Element, base: Value, strides: Sequence[Value], step: int, which: int, row: Value, stored: Value
    ) -> None:
        frame = self.frame
        address = self.output_row(base, strides, row)
        for line in range(0, step * frame.lanes * element.size, CACHE_LINE):
            frame.code.prefetch(address + frame.sweep.ahead[which] + line, write=True)
        element.write(address, self.live, step, frame.output_pitch(strides), stored)

    def weight(self, tap: Operand) -> Value:
        """One tap of each lane's filter. Filters are packed so that a channel's taps, or a tap's channels, adjoin."""
        frame = self.frame
        if frame.variant.across_channels:
            return frame.code.load(
                frame.filter_address(self.channel, self.copy, tap), frame.element.working, frame.lanes
            )
        address = frame.filter_address(self.channel, self.copy, 0) + tap * sum_dtype(frame.variant.dtype).itemsize
        return frame.code.load(address, frame.element.working).spread(frame.lanes)


def piece(number: Value, length: Value, whole: Value) -> tuple[Value, Value]:
    """The start and end of one of the pieces of `length` into which `whole` is cut."""
    return number * length, ((number + 1) * length).min(whole)
