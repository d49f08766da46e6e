"""This module plans a Gaussian's passes, in the order of the input's memory, whatever its axes are called.

A pass filters along its rows and down them. A picture takes one pass, and a volume two. Many channels side by side
are the rows themselves, and then each axis takes a pass.
"""

import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from opserve_core.arrays.dtypes import FLOAT_DTYPES, Dtype
from opserve_core.arrays.specs import Array, TensorSpec, as_volume
from opserve_core.operators.problem import Family, Problem
from opserve_kernels.lowering.gaussian_weights import AxisFilter, filters_of, gaussian_sum_dtype, weights_cost
from opserve_kernels.runtime.buffers import CACHE_LINE, BufferPool
from opserve_kernels.runtime.threads import get_num_threads, run_split

from ...jit.compiler import BoundKernel
from ...jit.packing import Packed, address_of, aligned_address_of
from ..costs import LOOP, access, nanoseconds
from ..pieces import even_piece
from ..schedule import Blueprint, Schedule
from .kernel import FLOAT_SCALE, scratch_layout, write_gaussian_kernel
from .variants import Edges, GaussianSizes, GaussianVariant, Walk

MOST_CHANNELS = 64  # Up to this many that lie side by side are filtered as a part of a row.
LEAST_ROW = 16  # A shorter axis that is not filtered is a row only if it has to be.
# Eight sums hide the latency of two multiply-add units. A short row would leave most of them idle.
WIDE_BLOCK, NARROW_BLOCK = 8, 2
RING_BYTES = 256 << 10  # The ring is to stay in the second-level cache.
STRIP_BYTES = 16 << 10  # A row of the ring is no longer, so that it and the row's copy stay in the first-level cache.
GROUP_ROWS = 4
LEAST_BAND = 32
BAND_RADII = 8  # A band is this many radii high, since a thread filters the rows above and below its own again.
KEPT_WEIGHTS = 256  # More are made again for each call, so that a cached plan stays small.
# These costs count instructions.
ROW = 150  # A row finds its place, and ends its loops.
PAIR = 3  # A vector takes this many for the two taps at one distance.
PADDING = 12  # An element of a row's padding is copied alone.
CALL = 15_000  # A call takes scratch memory, in Python.


class _Dimension(NamedTuple):
    length: int
    strides: tuple[int, int]  # These are the source's and the target's, in elements.
    filter: AxisFilter | None = None
    axis: int = 0  # This is its place in a volume.

    def is_dense_over(self, inner: "_Dimension") -> bool:
        return self.strides == tuple(stride * inner.length for stride in inner.strides)

    @property
    def radius(self) -> int:
        return self.filter.radius if self.filter else 0

    def walk(self, source: Dtype, target: Dtype) -> Walk:
        edges = Edges.of(self.filter.padding_mode, self.length) if self.filter else Edges()
        strides = self.strides[0] * source.itemsize, self.strides[1] * target.itemsize
        return Walk(self.length, *strides, self.radius, edges)


_UNIT = _Dimension(1, (1, 1))


class _Arrangement(NamedTuple):
    planes: list[_Dimension]
    rows: _Dimension
    cells: _Dimension  # Its strides are those between a row's elements.
    channels: int

    @property
    def filtered_axes(self) -> set[int]:
        return {dimension.axis for dimension in (self.rows, self.cells) if dimension.filter}


def _memory_order(volume: TensorSpec) -> list[int]:
    """Return a volume's axes from the outermost to the innermost."""
    return sorted(range(5), key=lambda axis: -(abs(volume.strides[axis]) or math.inf))


def _dense_like(volume: TensorSpec, dtype: Dtype) -> TensorSpec:
    order = _memory_order(volume)
    strides = [math.prod(volume.shape[inner] for inner in order[order.index(axis) + 1 :]) for axis in range(5)]
    return as_volume(volume.shape, dtype, strides)


def _arranged(source: TensorSpec, target: TensorSpec, filters: Mapping[int, AxisFilter]) -> _Arrangement:
    """Choose the dimensions of a pass. It takes the innermost of the filters, which are listed by their axes."""
    dimensions: list[_Dimension] = []
    for axis in _memory_order(source):
        inner = _Dimension(source.shape[axis], (source.strides[axis], target.strides[axis]), filters.get(axis), axis)
        if dimensions and not (inner.filter or dimensions[-1].filter) and dimensions[-1].is_dense_over(inner):
            inner = inner._replace(length=inner.length * dimensions.pop().length)
        if inner.length > 1 or inner.filter:
            dimensions.append(inner)
    cells, channels = dimensions.pop() if dimensions else _UNIT, 1
    if dimensions and not cells.filter and cells.length <= MOST_CHANNELS and (outer := dimensions[-1]).filter:
        if outer.is_dense_over(cells):
            cells, channels = dimensions.pop()._replace(strides=cells.strides), cells.length
        elif cells.length < LEAST_ROW < outer.length:
            cells, dimensions[-1] = outer, cells
    filtered = [at for at, dimension in enumerate(dimensions) if dimension.filter]
    rows = dimensions.pop(filtered[-1] if filtered else -1) if dimensions else _UNIT
    return _Arrangement([_UNIT] * (3 - len(dimensions)) + dimensions, rows, cells, channels)


class _Pass:
    """A pass filters the rows and the cells of its arrangement, from one volume to another."""

    def __init__(self, source: TensorSpec, target: TensorSpec, summed: Dtype, arrangement: _Arrangement) -> None:
        planes, rows, cells, channels = arrangement
        self.target, self._filters = target, (rows.filter, cells.filter)
        adjoin = [stride == 1 or cells.length * channels == 1 for stride in cells.strides]
        variant = GaussianVariant(source.dtype, summed, target.dtype, adjoin[0], adjoin[1], WIDE_BLOCK)
        if 2 * cells.length * channels <= variant.block:
            variant = variant._replace(vectors=NARROW_BLOCK)
        walks = [dimension.walk(source.dtype, target.dtype) for dimension in (*planes, rows, cells)]
        sizes = _with_units(GaussianSizes(tuple(walks[:3]), walks[3], walks[4], channels), variant)
        self.variant, self._numbers, self.units = variant, Packed(sizes), math.prod(sizes.grid())
        self.scratch_bytes: int = sum(scratch_layout(sizes, variant)) + CACHE_LINE  # type: ignore[assignment]
        self.cost = nanoseconds(_instructions(sizes, variant), [source, target])
        has_few_weights = all(filter.whole_radius <= KEPT_WEIGHTS for filter in self._filters if filter)
        self._kept_weights = self._weights() if has_few_weights else None

    def _weights(self) -> NDArray[Any]:
        """Return the weights by their distance from the middle: first those down the rows, then those along them."""
        down, along = (filter.half_weights() if filter else np.ones(1) for filter in self._filters)
        scale = FLOAT_SCALE if self.variant.source in FLOAT_DTYPES else 1
        return np.concatenate([down / scale, along], dtype=self.variant.summed)

    def run(self, kernel: BoundKernel, source: Array, target: Array, buffers: BufferPool) -> None:
        weights = self._weights() if self._kept_weights is None else self._kept_weights

        def task(start: int, stop: int) -> None:
            scratch = buffers.take(self.scratch_bytes)
            tensors = address_of(source), aligned_address_of(scratch), address_of(target), address_of(weights)
            kernel(self._numbers.address, *tensors, start, stop)

        run_split(task, self.units, self.cost)


def _with_units(sizes: GaussianSizes, variant: GaussianVariant) -> GaussianSizes:
    rows, cells, size = sizes.rows, sizes.cells, variant.summed.itemsize
    sizes = sizes._replace(group=GROUP_ROWS if rows.radius else 1)
    least_cells = variant.block // math.gcd(variant.block, sizes.channels)  # These make whole blocks.
    most_cells = min(STRIP_BYTES, RING_BYTES // sizes.ring_rows) / (size * sizes.channels)
    strip = least_cells * even_piece(math.ceil(cells.length / least_cells), most_cells / least_cells)
    blocks = math.ceil(min(strip, cells.length) * sizes.channels / variant.block)
    lines = math.ceil(variant.block * size / CACHE_LINE)
    band = even_piece(rows.length, max(LEAST_BAND, BAND_RADII * rows.radius))
    # An odd number of blocks spreads the ring's rows over the cache's sets.
    return sizes._replace(strip=strip, band=band, pitch=(blocks | 1) * lines * CACHE_LINE)


def _instructions(sizes: GaussianSizes, variant: GaussianVariant) -> float:
    *planes, strips, _ = sizes.grid()
    rows, cells, lanes = sizes.rows, sizes.cells, variant.lanes
    blocks = math.ceil(cells.length * sizes.channels / variant.block)

    def filtering(radius: int) -> float:
        return float(blocks * (2 * LOOP + max(variant.vectors, WIDE_BLOCK / 2) * (2 + PAIR * radius)))

    halo = 2 * cells.radius * sizes.channels
    copied_vectors = (cells.length * sizes.channels + (strips - 1) * halo) / lanes
    along = strips * ROW + halo * PADDING + filtering(cells.radius)
    along += copied_vectors * (3 + access(variant.source, lanes, int(variant.source_adjoins)))
    down = filtering(rows.radius)
    down += blocks * variant.vectors * (3 + access(variant.target, lanes, int(variant.target_adjoins)))
    return float(CALL + math.prod(planes) * ((rows.length + 2 * rows.radius) * along + rows.length * down))


def _passes(problem: Problem) -> list[_Pass]:
    source, output, summed = problem.volume("input"), problem.volume("output"), gaussian_sum_dtype(problem)
    filters = {axis: filter for axis, filter in enumerate(filters_of(problem), start=2) if filter.radius}
    between, passes = _dense_like(source, summed), []
    # Only a pass that takes all the filters that are left writes the output.
    while (last := _arranged(source, output, filters)).filtered_axes != filters.keys():
        arrangement = _arranged(source, between, filters)
        passes.append(_Pass(source, between, summed, arrangement))
        source, filters = between, {axis: filters[axis] for axis in filters.keys() - arrangement.filtered_axes}
    return [*passes, _Pass(source, output, summed, last)]


def gaussian(problem: Problem, specialise: bool) -> Schedule | None:
    if problem.family is not Family.GAUSSIAN:
        return None
    passes = _passes(problem)

    def run(kernels: Sequence[BoundKernel], tensors: Mapping[str, Array], buffers: BufferPool) -> None:
        source = tensors["input"]
        for kernel, one_pass in zip(kernels, passes, strict=True):
            target = tensors["output"] if one_pass is passes[-1] else buffers.empty(one_pass.target)
            one_pass.run(kernel, source, target, buffers)
            source = target

    scratch_bytes = max(each.scratch_bytes * min(each.units, get_num_threads()) for each in passes)
    scratch_bytes += sum(each.target.nbytes for each in passes[:-1])
    cost = sum(each.cost for each in passes) + weights_cost(problem)
    blueprints = [Blueprint(write_gaussian_kernel, each.variant, is_general=not specialise) for each in passes]
    return Schedule(blueprints, run, cost, scratch_bytes)
