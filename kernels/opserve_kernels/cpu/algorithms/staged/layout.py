"""This module says how a staged pass sees its tensors, how it cuts them into units, and how it runs."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from opserve_core.arrays.dtypes import Dtype
from opserve_core.arrays.specs import Array
from opserve_core.geometry.windows import Axis, is_uneven, kept_axis
from opserve_core.operators.problem import Problem
from opserve_kernels.runtime.buffers import CACHE_LINE, BufferPool
from opserve_kernels.runtime.threads import get_num_threads, run_split

from ...jit.compiler import BoundKernel
from ...jit.elements import Spacings
from ...jit.packing import Packed, address_of
from ...statistics.base import MOST_SHORT_POSITIONS
from ...windows import Parameters
from ..costs import access, nanoseconds
from ..pieces import even_piece
from ..schedule import Blueprint, Schedule
from .results import Lanes
from .variants import MOST_TABLES, StageSizes, StageVariant, Table

FEW_CHANNELS = 8
MOST_SHUFFLED_STRIDE = 16
MOST_STAGED = 1 << 27  # A unit has at most this many elements.
MOST_WINDOW_ROWS = 1 << 20
KEPT_TABLE_BYTES = 8 << 10  # Larger ones are made again for each call, so that a cached plan stays small.
# Whole vectors are read and written past a row's end, into this many spare elements.
SPARE = 4 * CACHE_LINE * MOST_SHUFFLED_STRIDE
# A unit outgrows its budget while it stages more than this many cells for each new one, along each axis that overlaps.
MOST_REREADS = 1.6
ROW = 60  # It takes this many instructions to find a row.
PADDING = 15  # It takes this many instructions to stage an element of padding.
SCATTERING = 1.8  # Reading and writing take turns.


def can_stage(problem: Problem) -> bool:
    cells = math.prod(axis.extent for axis in problem.axes)
    farthest = max(axis.before + axis.size + axis.overhang for axis in problem.axes)
    rows = problem.axes[0].kernel * problem.axes[1].kernel
    fits = cells <= MOST_STAGED // 4 and rows <= MOST_WINDOW_ROWS
    return fits and farthest < 2 * MOST_SHORT_POSITIONS and not is_uneven(problem.axes)


def _spanned(axis: Axis, outputs: int) -> int:
    return (outputs - 1) * axis.stride + axis.extent


def _rounded_up(number: int, step: int) -> int:
    return -(-number // step) * step


class Layout:
    """A layout plans a staged pass. With `joins_channels`, channels that lie side by side become part of a row."""

    def __init__(self, problem: Problem, dtype: Dtype, *, joins_channels: bool) -> None:
        self._problem = problem
        self._tensors = tensors = list(map(problem.volume, ("input", *problem.outputs)))
        (batch, count), axes = tensors[0].shape[:2], [axis.simplified() for axis in problem.axes]
        depth, height, width = axes
        self.footprint, positions = problem.footprint, (height.size * width.size, width.size, 1)
        adjoin = count > 1 and all(spec.strides[1] == 1 for spec in tensors)
        are_dense = adjoin and all(spec.strides[4] in (count, 0) for spec in tensors) and tensors[0].strides[4]
        # `order` gives the volume's axis for each of the planes and axes here.
        channels, planes, order = 1, (batch, 1, count) if adjoin else (batch, count, 1), (0, 1, 1, 2, 3, 4)
        if joins_channels and adjoin and count > FEW_CHANNELS and depth == Axis():
            planes, order = (batch, 1, 1), (0, 1, 1, 3, 4, 1)
            axes, positions = [height, width, kept_axis(count)], (width.size, 1, 0)
            self.footprint = None if problem.footprint is None else problem.footprint[0, :, :, None]
        elif joins_channels and are_dense and (count <= FEW_CHANNELS or (width.stride == 1 and count <= 256)):
            planes, channels = (batch, 1, 1), count
        strides = [tuple(spec.strides[at] for at in order) for spec in tensors]
        spacings = [
            int(channels > 1 or steps[5] == 1 or spec.shape[order[5]] == 1)
            for steps, spec in zip(strides, tensors, strict=True)
        ]
        indices = problem.outputs.get("indices")
        self.axes, self.channels, self.outputs = axes, channels, tensors[1].size
        self.variant = StageVariant(
            dtype,
            indices.dtype if indices else None,
            channels,
            Spacings(spacings[0], spacings[1], spacings[-1]),
            problem.padding_mode,
            converts_to=problem.converts_to,
        )
        self.sizes = StageSizes(
            planes,
            tuple(axes),
            Parameters.of(problem),
            strides[0],
            strides[1],
            strides[-1],
            positions,
            taps=problem.taps_per_window,
        )

    @property
    def has_bare_padding(self) -> bool:
        """Return whether some window reaches past the cells, and those that the padding holds."""
        if self._problem.padding_mode:
            return any(axis.overhang > axis.after for axis in self.axes)
        return any(axis.before or axis.overhang for axis in self.axes)

    @property
    def has_gaps(self) -> bool:
        """Return whether some window may have a tap that does not count."""
        return self.has_bare_padding or bool(self._problem.missing)

    def lanes(self, count: int) -> Lanes:
        stride = self.axes[2].stride
        return Lanes(
            max(count, 1 << (self.channels - 1).bit_length()) if stride > 1 else count,
            self.channels,
            stride if stride <= MOST_SHUFFLED_STRIDE else 0,
        )

    def cut(
        self, budget: int, lanes: int, *, row_overhead: int, rows_at_once: int = 1, columns_at_once: int = 1
    ) -> None:
        """Choose a unit of about `budget` staged elements. Starting a row costs as much as `row_overhead` more."""
        steps = (1, rows_at_once, columns_at_once)

        def staged(unit: Sequence[int], overhead: int = 0) -> int:
            slices, rows, cells = map(_spanned, self.axes, unit)
            return slices * rows * (cells * self.channels + overhead)

        def grown(at: int) -> list[int]:
            length = min(self.axes[at].out, _rounded_up(unit[at] * 3 // 2 + 1, steps[at]))
            return [*unit[:at], length, *unit[at + 1 :]]

        unit = [min(step, axis.out) for step, axis in zip(steps, self.axes, strict=True)]
        rereads = MOST_REREADS ** sum(axis.extent > axis.stride and axis.out > 1 for axis in self.axes)
        new_cells = self.channels * math.prod(axis.stride if axis.out > 1 else axis.extent for axis in self.axes)
        while larger := [grown(at) for at in (2, 1, 0) if unit[at] < self.axes[at].out]:
            best = min(larger, key=lambda unit: staged(unit, row_overhead) / math.prod(unit))
            if staged(best) > (budget if staged(unit) <= rereads * new_cells * math.prod(unit) else MOST_STAGED // 4):
                break
            unit = best
        evened = (even_piece(axis.out, length) for axis, length in zip(self.axes, unit, strict=True))
        unit = list(map(_rounded_up, evened, steps))
        slices, rows, cells = map(_spanned, self.axes, [*unit[:2], min(unit[2], self.axes[2].out)])
        pitch = _rounded_up(cells * self.channels, lanes)
        results_pitch = _rounded_up(unit[2] * self.channels + 4 * lanes, lanes)
        self.sizes = replace(
            self.sizes,
            unit=tuple(unit),
            staged=(_rounded_up(slices * rows * pitch + SPARE, CACHE_LINE), rows * pitch, pitch),
            results=(
                _rounded_up(unit[0] * unit[1] * results_pitch, CACHE_LINE),
                unit[1] * results_pitch,
                results_pitch,
            ),
        )
        self.units: int = math.prod(self.sizes.grid())
        self.staged_rows = self.units * slices * min(rows, _spanned(self.axes[1], self.axes[1].out))
        self.staged_elements: int = self.staged_rows * cells * self.channels

    def offsets(self, taps: NDArray[Any]) -> NDArray[np.int64]:
        """Return the staged elements from a window's corner to each of these taps, which are rows of (z, y, x)."""
        steps = np.array([*self.sizes.staged[1:], self.channels]) * [axis.dilation for axis in self.axes]
        return np.asarray(taps @ steps, np.int64)

    def _cost(self, lanes: int, own_instructions: float) -> float:
        dtype, spacings, width = self.variant.dtype, self.variant.spacings, self.axes[2]
        padding = (width.before + width.overhang) * self.channels * self.sizes.unit[2] / width.out
        way_in = self.staged_rows * (ROW + PADDING * padding)
        way_in += self.staged_elements / lanes * (6 + access(dtype, lanes, spacings.source))
        way_out = self.outputs / lanes * (4 + access(dtype, lanes, spacings.target))
        rereads = max(1, self.staged_elements / self._tensors[0].size)
        return nanoseconds(own_instructions + way_in + way_out, self._tensors, SCATTERING * rereads)

    def schedule(
        self,
        blueprint: Blueprint,
        lanes: int,
        scratch_bytes: int,
        instructions: float,
        make_tables: Callable[[], Sequence[NDArray[Any]]] = list,
    ) -> Schedule | None:
        """Return the pass's schedule.

        `scratch_bytes` and `instructions` are the algorithm's own, beside those of staging the cells and writing the
        results.
        """
        if self.sizes.staged[0] > MOST_STAGED:
            return None
        sizes, units, cost = self.sizes, self.units, self._cost(lanes, instructions)
        scratch_bytes += 2 * sizes.results[0] * sum(spec.dtype.itemsize for spec in self._tensors[1:]) + 16 * CACHE_LINE

        def pack() -> tuple[Packed, list[NDArray[np.int64]]]:
            tables = [np.ascontiguousarray(table, np.int64) for table in make_tables()]
            listed = [Table(address_of(table), table.size) for table in tables] + [Table()] * MOST_TABLES
            return Packed(replace(sizes, tables=tuple(listed[:MOST_TABLES]))), tables

        first = pack()
        table_bytes = sum(table.nbytes for table in first[1])
        kept = first if table_bytes <= KEPT_TABLE_BYTES else None

        def run(kernels: Sequence[BoundKernel], tensors: Mapping[str, Array], buffers: BufferPool) -> None:
            numbers, _held_tables = kept or pack()
            source, target = address_of(tensors["input"]), address_of(tensors["output"])
            other = tensors.get("indices", tensors.get("filters"))
            other_address = 0 if other is None else address_of(other)

            def task(start: int, stop: int) -> None:
                _held, scratch = buffers.scratch(scratch_bytes)
                kernels[0](numbers.address, source, scratch, target, other_address, start, stop)

            run_split(task, units, cost)

        return Schedule([blueprint], run, cost, scratch_bytes * min(units, get_num_threads()) + table_bytes)
