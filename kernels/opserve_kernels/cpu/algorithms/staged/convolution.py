"""This algorithm convolves staged cells, which are already padded and of the sums' type.

The window is read at run time.

    for each block of a few rows by a few vectors of outputs, whose sums stay in registers:
        for each staged row under the block, and each tap along it:
            load the cells once, and add them to every row of the block whose window holds them

Each sum takes its taps in the order that a tile does, so the two give the same bits.
"""

import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from opserve_core.arrays.dtypes import sum_dtype
from opserve_core.arrays.specs import Array, TensorSpec, is_channels_last
from opserve_core.operators.problem import Family, Problem
from opserve_kernels.runtime.buffers import BufferPool

from ...jit.code import Code, Operand, Value, Variable
from ...jit.compiler import BoundKernel
from ...jit.elements import Element, convolved_element
from ...jit.machine import machine
from ..costs import LOOP
from ..pieces import even_piece
from ..schedule import Blueprint, Schedule
from .layout import FEW_CHANNELS, Layout, can_stage
from .results import Lanes, Results
from .stage import Cells, Stage, each_unit
from .variants import StageVariant

BUDGET_BYTES = 256 << 10
BLOCK_ROWS = 4
MOST_SUMS = 16  # A block has this many, if the registers hold them beside a row's cells and a weight.
PRODUCT = 1.15  # A product takes this many instructions, with its share of the loads.
LEAST_SUMS = 8  # Fewer would wait for each other's multiply-adds.


class ConvolutionVariant(NamedTuple):
    stage: StageVariant
    lanes: Lanes
    vectors: int  # A block is this many vectors wide.


class _Block:
    """A block of sums starts at slice `z` and row `y` of the unit's outputs.

    A filter is its weights, and then its bias.
    """

    def __init__(self, stage: Stage, lanes: Lanes, cells: Value, z: Value, y: Value, offsets: Sequence[Value]) -> None:
        self.stage, self.lanes, self.summed = stage, lanes, Element(stage.code, sum_dtype(stage.variant.dtype))
        self.corners = [
            cells + (stage.windows_row(z, y) + offset * lanes.stride) * self.summed.size for offset in offsets
        ]
        channel = stage.plane[1] + stage.plane[2]  # One of them is always 0.
        self.filter = stage.indices_or_filters + channel * (stage.sizes.taps + 1) * self.summed.size
        bias = self._weight(stage.sizes.taps)
        self.sums = [[Variable(bias) for _ in offsets] for _ in range(stage.variant.rows_at_once)]

    def _weight(self, tap: Value) -> Value:
        return tap.code.load(self.filter + tap * self.summed.size, self.summed.working).spread(self.lanes.width)

    def add_row(self, below: Operand, rows: range) -> None:
        """Add this row of the block's first windows to those of its rows that hold it."""
        code, summed, (_, slice_step, row_step) = self.stage.code, self.summed, self.stage.sizes.staged
        depth, height, width = self.stage.sizes.axes
        with code.loop(0, depth.kernel) as behind, code.loop(0, width.kernel) as right:
            distance = slice_step * depth.dilation * behind + row_step * height.dilation * below
            distance += width.dilation * right
            vectors = [
                self.lanes.picked(code.load(corner + distance * summed.size, summed.working, self.lanes.spanned))
                for corner in self.corners
            ]
            for row in rows:
                weight = self._weight((behind * height.kernel + below - row) * width.kernel + right)
                for total, cells in zip(self.sums[row], vectors, strict=True):
                    total.value = total.value.plus_product(cells, weight)

    def add_all_rows(self) -> None:
        code, count, window_rows = self.stage.code, len(self.sums), self.stage.sizes.axes[1].kernel
        for below in range(count - 1):
            self.add_row(below, range(below + 1))
        with code.loop(count - 1, window_rows) as shared:
            code.return_if_stopped()
            self.add_row(shared, range(count))
        for past in range(count - 1):
            self.add_row(window_rows + past, range(past + 1, count))


def write_convolution_kernel(variant: ConvolutionVariant, code: Code, numbers: Value, *arguments: Value) -> None:
    element, block_rows = convolved_element(code, variant.stage.dtype), variant.stage.rows_at_once
    cell_bytes = sum_dtype(element.dtype).itemsize
    with each_unit(variant.stage, code, numbers, arguments) as stage:
        results, staged = Results(stage, variant.lanes), stage.claim(0)

        def put(cells: Cells) -> None:
            values = cells.values if element.is_real else element.widen(cells.values)
            code.store(staged + cells.offset * cell_bytes, values)

        with code.when(~results.is_direct):  # Spare lanes must not meet old bytes, as subnormals are slow.
            code.clear(staged, stage.sizes.staged[0] * cell_bytes)
        stage.fill(variant.lanes.width, put)
        with code.loop(0, stage.outputs[0]) as z, code.loop(0, stage.outputs[1], block_rows) as first_row:
            y = first_row.min(stage.outputs[1] - block_rows)
            with results.along_a_row(variant.vectors) as offsets:
                block = _Block(stage, variant.lanes, staged, z, y, offsets)
                block.add_all_rows()
                for row, sums in enumerate(block.sums):
                    for total, offset in zip(sums, offsets, strict=True):
                        stage.prefetch(z, y + row, offset, rows_ahead=stage.lengths[1])
                        results.keep([z, y + row, offset], results.element.rounded(total.value))
        results.write_the_rest()


def _instructions(layout: Layout, variant: ConvolutionVariant) -> float:
    (depth, height, width), rows, vectors = layout.axes, variant.stage.rows_at_once, variant.vectors
    blocks = layout.units * layout.sizes.unit[0] * layout.sizes.unit[1] / rows
    blocks *= math.ceil(layout.sizes.unit[2] / vectors / variant.lanes.width)
    staged_rows = depth.kernel * (height.kernel + rows - 1)
    products = max(rows * vectors, LEAST_SUMS) * layout.sizes.taps * PRODUCT
    total: float = blocks * (products + staged_rows * (3 * LOOP + width.kernel * vectors * width.stride**2))
    return total


def convolution(problem: Problem, specialise: bool) -> Schedule | None:
    if not (specialise and problem.family is Family.CONVOLUTION and can_stage(problem)):
        return None
    source, filter_count = problem.volume("input"), problem.inputs["weight"].shape[0]
    layout, summed = Layout(problem, source.dtype, joins_channels=False), sum_dtype(source.dtype)
    (_, height, width), lanes = layout.axes, layout.lanes(machine().vector_bytes // summed.itemsize)
    # Each of many adjoining channels would be gathered alone.
    has_many_adjoining_channels = is_channels_last(source) and source.shape[1] > FEW_CHANNELS
    if filter_count != source.shape[1] or has_many_adjoining_channels or not lanes.stride:
        return None
    rows = min(BLOCK_ROWS, height.kernel, height.out) if height.stride == height.dilation == 1 else 1
    most_vectors = min(MOST_SUMS, machine().registers * 3 // 4) // max(2, rows)
    vectors = even_piece(math.ceil(width.out / lanes.width), most_vectors)
    budget, columns = BUDGET_BYTES // summed.itemsize, vectors * lanes.width
    layout.cut(budget, lanes.width, row_overhead=8 * lanes.width, rows_at_once=rows, columns_at_once=columns)
    variant = ConvolutionVariant(layout.variant._replace(rows_at_once=rows), lanes, vectors)
    blueprint, scratch_bytes = Blueprint(write_convolution_kernel, variant), layout.sizes.staged[0] * summed.itemsize
    if not (staged := layout.schedule(blueprint, lanes.width, scratch_bytes, _instructions(layout, variant))):
        return None
    filters_spec = TensorSpec((filter_count, problem.taps_per_window + 1), summed)

    def run(kernels: Sequence[BoundKernel], tensors: Mapping[str, Array], buffers: BufferPool) -> None:
        filters = buffers.empty(filters_spec)
        filters[:, :-1], filters[:, -1] = tensors["weight"].reshape(filter_count, -1), tensors.get("bias", 0)
        staged.run(kernels, {**tensors, "filters": filters}, buffers)

    return staged._replace(run=run, scratch_bytes=staged.scratch_bytes + 2 * filters_spec.nbytes)
