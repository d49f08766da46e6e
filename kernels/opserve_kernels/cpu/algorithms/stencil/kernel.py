"""This module emits a stencil's kernel.

    for each unit, which is a band of whole rows:
        for each span of its columns, and then for a padded copy of each of its two edges:
            for each few rows, and each vector along them: take a step
        if the step's shortcut may have failed: do the unit again, carefully

Nothing needs a mask. A vector that would pass an end steps back, and so writes some results again. The first steps down
a span give windows that start above the band. Those are written to its first row, before that row's own results are.
"""

import functools
from collections.abc import Sequence
from typing import NamedTuple

from opserve_core.geometry.padding_modes import PaddingMode

from ...jit.code import BIT, Code, Operand, Value, Variables
from ...jit.packing import unpack
from ...statistics.base import Statistic
from ...windows import address_at, piece
from ..staged.stage import copied_cell
from .steps import Extremes, OneRank, Step
from .variants import StencilSizes, StencilVariant


class _Span(NamedTuple):
    """A span is some columns of a band. Its numbers count the elements of a row of results."""

    start: Value
    end: Value
    first: Value  # No vector starts before this, or after `last`.
    last: Value
    is_edge: Value


class _Rows(NamedTuple):
    """These say where a span starts in each source row under a step's windows, and in each row of its results."""

    sources: list[Value]
    targets: list[Value]
    touch_padding: Value


def _has_constant_padding(variant: StencilVariant) -> bool:
    return variant.padding_mode in (PaddingMode.NONE, PaddingMode.ZEROS)


def _padding(step: Step) -> Value:
    statistic = step.variant.statistic
    bare = statistic.padding if isinstance(statistic, Statistic) else step.element.highest
    return step.element.raw(bare if step.variant.padding_mode is PaddingMode.NONE else 0, step.variant.lanes)


class _Band:
    def __init__(self, step: Step, sizes: StencilSizes, tensors: Sequence[Value], place: Sequence[Value]) -> None:
        self.step, self.code, self.variant, self.sizes = step, step.code, step.variant, sizes
        source, self.scratch, target = tensors
        self.source = address_at(source, sizes.source[:2], place[:2])
        self.target = address_at(target, sizes.target[:2], place[:2])
        # Rows count from the top of the padding, so a window has the number of its first row.
        self.top, self.end = piece(place[2], sizes.band, sizes.height.out)
        self.bottom = self.end + (len(self.variant.window) - 1)
        self.size, self.left_padding = step.element.size, sizes.width.before * self.variant.channels

    def _source_at(self, row: Value, element: Operand) -> Value:
        """Return the address of an element of a source row. A row of constant padding has one address for all."""
        height = self.sizes.height
        copied = copied_cell(self.variant.padding_mode, height.size, row - height.before)
        address: Value = self.source + copied * self.sizes.source[2] + element * self.size
        if not _has_constant_padding(self.variant):
            return address
        return copied.within(height.size).select(address, self.scratch + self.sizes.padding_row)

    def _copy_at(self, row: Value, element: Operand = 0) -> Value:
        offset = (row - self.top) * self.variant.edge_pitch + element
        address: Value = self.scratch + self.sizes.edge_copy + offset * self.size
        return address

    def _copy_edge(self, start: Value) -> None:
        """Copy the cells and the padding under the edge whose results begin at `start`."""
        code, variant, stored, width = self.code, self.variant, self.step.element.stored, self.sizes.width
        lanes, channels, corner = variant.lanes, variant.channels, start - self.left_padding
        offsets = range(0, variant.edge_pitch, lanes)
        starts = [(corner + offset).max(0).min(width.size * channels - lanes) for offset in offsets]
        with code.loop(self.top, self.bottom) as row:
            first = self._source_at(row, starts[0])
            vectors = [code.load(first + (at - starts[0]) * self.size, stored, lanes) for at in starts]
            if self.step.takes_a_shortcut:
                self.step.see_cells(vectors)
            for offset in offsets if _has_constant_padding(variant) else ():
                code.store(self._copy_at(row, offset), _padding(self.step))
            for at, vector in zip(starts, vectors, strict=True):
                code.store(self._copy_at(row, at - corner), vector)
        if _has_constant_padding(variant):
            return
        is_left, padded_end = start.equals(0), width.out + (variant.columns - 1) - width.before
        with code.loop(is_left.select(0 - width.before, width.size), is_left.select(0, padded_end)) as cell:
            copied = copied_cell(variant.padding_mode, width.size, cell)
            with code.loop(self.top, self.bottom) as row:
                values = code.load(self._source_at(row, copied * channels), stored, channels)
                code.store(self._copy_at(row, cell * channels - corner), values)

    def _rows_of_step(self, span: _Span, new: Value) -> _Rows:
        code, variant, sizes, rows = self.code, self.variant, self.sizes, self.variant.rows
        height, older, first = sizes.height, len(variant.window) - 1, span.first - self.left_padding
        top, target = new - older, self.target + span.first * self.size
        in_place = self.source + first * self.size + (self.top - height.before) * sizes.source[2]
        source = span.is_edge.select(self._copy_at(self.top), in_place)
        pitch = span.is_edge.select(variant.edge_pitch * self.size, sizes.source[2])
        source += (new - self.top) * pitch
        sources = Variables(source + pitch * below for below in range(-older, rows))
        targets = Variables(target + top * sizes.target[2] + sizes.target[2] * below for below in range(rows))
        touch_padding = (top < height.before) | (new + rows > height.before + height.size)
        with code.when(touch_padding | (top < self.top), likely=False):
            listed = [(new + below).max(self.top) for below in range(-older, rows)]
            sources.values = [span.is_edge.select(self._copy_at(row), self._source_at(row, first)) for row in listed]
            targets.values = [target + row * sizes.target[2] for row in listed[:rows]]
        return _Rows(sources.values, targets.values, touch_padding)

    def _is_cell(self, new: Value, first: Value, row: int, column: int) -> Value:
        """Return whether a tap is on a cell, for the vector of results from `first` on, in the step at row `new`."""
        code, variant, height = self.code, self.variant, self.sizes.height
        if not variant.counts_cells:
            return code.constant(BIT, 1, variant.lanes)
        start = first + column * variant.channels - self.left_padding
        before_start, before_end = (
            code.first_lanes(end - start, variant.lanes) for end in (0, self.sizes.width.size * variant.channels)
        )
        has_row: Value = (new + row - height.before).within(height.size)
        return before_end & ~before_start & has_row

    def _take_step(self, span: _Span, new: Value, rows: _Rows, at: Value) -> None:
        """Take the step whose first new row is `new`, for the vector that is `at` elements into the span."""
        code, variant, step = self.code, self.variant, self.step
        skipped = (span.start - span.first + at).max(0).min(span.last - span.first)
        offset, is_cell = skipped * self.size, functools.partial(self._is_cell, new, span.first + skipped)
        handed_on = self.scratch + at * variant.handed_on_bytes

        def read(row: int, column: int) -> Value:
            address = rows.sources[row - variant.rows] + offset + column * variant.channels * self.size
            return code.load(address, step.element.stored, variant.lanes)

        def write(results_of: Step) -> None:
            results = list(results_of.results(read, handed_on, is_cell))
            for target, result in zip(rows.targets, results, strict=True):
                code.store(target + offset, result)

        if step.takes_a_shortcut:  # The edges' copies have the cells that this column never reaches.
            step.see_cells([read(row, max(variant.window, key=len)[0]) for row in range(variant.rows)])
        if step.is_careful or not variant.counts_cells:
            write(step)
            return
        assert isinstance(step, OneRank)
        with code.either(span.is_edge | rows.touch_padding, likely=False) as (at_a_border, inside):
            with at_a_border:
                write(OneRank(variant, code, is_careful=True))
                step.hand_on(read, handed_on)
            with inside:
                write(step)

    def _go_down(self, span: _Span) -> None:
        code, variant = self.code, self.variant
        steps = (self.bottom - self.top + (variant.rows - 1)) // variant.rows
        with code.loop(self.bottom - steps * variant.rows, self.bottom, variant.rows) as new:
            code.return_if_stopped()
            rows = self._rows_of_step(span, new)
            with code.loop(0, span.end - span.start, variant.lanes) as at:
                self._take_step(span, new, rows, at)

    def pool(self) -> None:
        code, variant, sizes, width = self.code, self.variant, self.sizes, self.sizes.width
        right_edge = width.out * variant.channels - variant.edge
        # The spans start where the first row's results are aligned, since other stores are slower.
        misaligned = (self.target + self.top * sizes.target[2]) // self.size & variant.lanes - 1
        inner_start = variant.edge - misaligned
        last_in_place = (width.size * variant.channels + self.left_padding - variant.reach).min(
            right_edge + variant.edge
        ) - variant.lanes
        spans = (right_edge - inner_start + sizes.span - 1) // sizes.span
        with code.loop(0, spans + 2) as number:
            is_edge = number >= spans
            start = is_edge.select((number - spans) * right_edge, inner_start + number * sizes.span)
            end = is_edge.select(start + variant.edge, (start + sizes.span).min(right_edge))
            first = is_edge.select(start, start.max(self.left_padding).min(last_in_place))
            with code.when(is_edge):
                self._copy_edge(start)
            self._go_down(_Span(start, end, first, is_edge.select(end, last_in_place), is_edge))


def write_stencil_kernel(variant: StencilVariant, code: Code, numbers: Value, *arguments: Value) -> None:
    """Emit the kernel, whose tensors are the source, this thread's scratch memory and the target."""
    *tensors, _, start, stop = arguments
    sizes = unpack(code, numbers, StencilSizes())
    kind = Extremes if isinstance(variant.statistic, Statistic) else OneRank
    if _has_constant_padding(variant):
        step = kind(variant, code, is_careful=False)
        with code.loop(sizes.padding_row, sizes.edge_copy, variant.lanes * step.element.size) as offset:
            code.store(tensors[1] + offset, _padding(step))
    with code.odometer(start, stop, sizes.grid()) as place:
        step = kind(variant, code, is_careful=False)
        _Band(step, sizes, tensors, place).pool()
        if step.takes_a_shortcut:
            with code.when(step.doubts.any(), likely=False):
                _Band(kind(variant, code, is_careful=True), sizes, tensors, place).pool()
