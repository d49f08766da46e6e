"""This algorithm does a step of arithmetic in one pass. `lowering/axes.py` has put the axes in the output's order.

for each unit, which is a block of rows and columns:
    for each vector of each row: read the operands, compute, round or saturate, and write

A number is read as a tensor whose strides are all 0, so one kernel serves every value.
"""

import math
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from opserve_core.arrays.dtypes import Dtype
from opserve_core.arrays.specs import Array, TensorSpec
from opserve_core.operators.operands import Operation
from opserve_core.operators.problem import Problem
from opserve_kernels.reference.arithmetic import refuse_nan
from opserve_kernels.runtime.buffers import BufferPool
from opserve_kernels.runtime.threads import run_split

from ..jit.code import BIT, I32, Code, Value, Variable
from ..jit.compiler import BoundKernel
from ..jit.elements import Element
from ..jit.machine import machine
from ..jit.operations import computed, instructions_for
from ..jit.packing import Packed, address_of, unpack
from ..windows import address_at, piece
from .costs import COPY, LOOP, access, nanoseconds
from .schedule import Blueprint, Schedule

UNIT_CELLS = 1 << 14
LEAST_ROW = 8  # A shorter axis is walked by vectors only if every axis is that short.
# Where an operand lies in another order than the output, a unit has this many columns, so its lines stay in the cache.
TRANSPOSED_COLUMNS = 64
CACHE_LINE_COST = 40  # A cell that has a cache line to itself takes about as long as this many instructions.
MOST_OPERANDS = 3
DENSE, STRIDED, REPEATED = 1, 0, -1  # These say how a tensor's cells lie along a row. Two are `Element`'s spacings.


class ArithmeticVariant(NamedTuple):
    operation: Operation
    float_dtype: Dtype | None
    dtypes: tuple[Dtype, ...]  # These are the operands' types, and last the output's.
    spacings: tuple[int, ...]
    refuses_nan: bool

    @property
    def lanes(self) -> int:
        """Return enough lanes to fill a register with the narrowest type, and at least two with the widest."""
        sizes = [dtype.itemsize for dtype in (*self.dtypes, self.float_dtype) if dtype is not None]
        vector_bytes = machine().vector_bytes
        if STRIDED in self.spacings:
            return max(LEAST_ROW, vector_bytes // max(2, *sizes))
        return min(64, max(vector_bytes // min(sizes), 2 * vector_bytes // max(sizes)), 4 * vector_bytes // max(sizes))


class ArithmeticSizes(NamedTuple):
    """These are integers when planned, and run-time values inside the kernel. The last axis is a row."""

    lengths: tuple[Any, ...] = (0,) * 5
    strides: tuple[tuple[Any, ...], ...] = ((0,) * 5,) * (MOST_OPERANDS + 1)  # They count bytes. The output is last.
    unit_rows: Any = 1
    unit_columns: Any = 1

    def grid(self) -> list[Any]:
        *planes, rows, columns = self.lengths
        blocks = (rows + self.unit_rows - 1) // self.unit_rows, (columns + self.unit_columns - 1) // self.unit_columns
        return [*planes, *blocks]


def _read(source: Element, address: Value, mask: Value, spacing: int, pitch: Value) -> Value:
    """Read as `Element` does, but take a whole vector of strided cells lane by lane, with no loop and no gather."""
    if spacing == DENSE or not mask.is_all_true:
        return source.read(address, mask, spacing, pitch)
    code, cells = source.code, source.raw(0, mask.lanes)
    for lane in range(mask.lanes):
        cells = code.emit("insert_element", cells, code.load(address + lane * pitch, source.stored), I32(lane))
    return source.widen(cells)


def _write(target: Element, address: Value, mask: Value, spacing: int, pitch: Value, cells: Value) -> None:
    if spacing == DENSE or not mask.is_all_true:
        target.write(address, mask, spacing, pitch, cells)
        return
    for lane in range(mask.lanes):
        target.code.store(address + lane * pitch, target.code.emit("extract_element", cells, I32(lane)))


def write_arithmetic_kernel(variant: ArithmeticVariant, code: Code, numbers: Value, *arguments: Value) -> Value:
    """Emit the kernel, whose tensors are up to three operands and the output. It returns whether it refused a NaN."""
    *bases, start, stop = arguments
    sizes, lanes = unpack(code, numbers, ArithmeticSizes()), variant.lanes
    *sources, target = (Element(code, dtype) for dtype in variant.dtypes)
    met_nan = Variable(code.constant(BIT, 0, lanes))

    def write_row(cell: list[Value], count: Value) -> None:
        rows = [address_at(base, strides, cell) for base, strides in zip(bases, sizes.strides, strict=True)]
        repeated = {
            at: source.widen(code.load(rows[at], source.stored).spread(lanes))
            for at, source in enumerate(sources)
            if variant.spacings[at] == REPEATED
        }

        def visit(offset: Value, mask: Value) -> None:
            def place(at: int, element: Element) -> tuple[Value, Value, int, Value]:
                spacing, pitch = variant.spacings[at], sizes.strides[at][-1]
                return rows[at] + offset * (element.size if spacing == DENSE else pitch), mask, spacing, pitch

            cells = [
                repeated[at] if at in repeated else _read(each, *place(at, each)) for at, each in enumerate(sources)
            ]
            if variant.refuses_nan:
                met_nan.value |= cells[0].either_nan(cells[0])
            results = computed(variant.operation, variant.float_dtype, sources, cells, target)
            _write(target, *place(-1, target), results)

        code.each_vector(count, lanes, visit)

    with code.odometer(start, stop, sizes.grid()) as (*plane, row_block, column_block):
        code.return_if_stopped()
        first, end = piece(column_block, sizes.unit_columns, sizes.lengths[-1])
        with code.loop(*piece(row_block, sizes.unit_rows, sizes.lengths[-2])) as row:
            write_row([*plane, row, first], end - first)
    return met_nan.value.any()


def _fastest_axis(spec: TensorSpec) -> int | None:
    return min((at for at in range(5) if spec.strides[at]), key=lambda at: abs(spec.strides[at]), default=None)


def _walk(tensors: Sequence[TensorSpec]) -> tuple[list[int], bool]:
    """Return the order in which to walk the axes, and whether some tensor lies across the rows."""
    shape, order = tensors[-1].shape, list(range(5))
    long_axes = [at for at in order if shape[at] >= LEAST_ROW] or [max(reversed(order), key=shape.__getitem__)]
    along = long_axes[-1]
    across = [at for spec in tensors if (at := _fastest_axis(spec)) not in (None, along) and spec.strides[along]]
    last = [*across[-1:], along]
    return [at for at in order if at not in last] + [at for at in last if at is not None], bool(across)


def _spacing(stride: int) -> int:
    return {1: DENSE, 0: REPEATED}.get(stride, STRIDED)


def _cost(variant: ArithmeticVariant, sizes: ArithmeticSizes, tensors: Sequence[TensorSpec]) -> float:
    lanes, (*outer, columns) = variant.lanes, sizes.lengths
    for_a_vector = instructions_for(variant.operation, variant.float_dtype, variant.dtypes, lanes)
    for spec, spacing in zip(tensors, variant.spacings, strict=True):
        for_a_vector += 0 if spacing == REPEATED else access(spec.dtype, lanes, spacing)
        # A tensor whose cells all lie far apart brings in a cache line for each.
        nearest = min(filter(None, map(abs, spec.byte_strides)), default=0)
        for_a_vector += lanes * CACHE_LINE_COST * min(1, nearest / 64) * (spacing == STRIDED)
    for_a_row = math.ceil(columns / lanes) * for_a_vector + 2 * LOOP * sizes.grid()[-1]
    for_a_row += COPY * len(tensors) * (columns % lanes > 0)
    return nanoseconds(math.prod(outer) * for_a_row, [spec for spec in tensors if any(spec.strides)])


def arithmetic(problem: Problem, specialise: bool) -> Schedule | None:
    # There are too many pairs of types for general kernels, so a tiny step is left to the reference.
    if problem.arithmetic is None or not specialise:
        return None
    operation, numbers, float_dtype = problem.arithmetic
    held, output = {role: np.array(number) for role, number in numbers.items()}, problem.volume("output")
    tensors = [
        TensorSpec(output.shape, held[role].dtype, (0,) * 5) if role in held else problem.volume(role)
        for role in operation.operands
    ] + [output]
    order, is_transposed = _walk(tensors)
    spacings = (*(_spacing(spec.strides[order[-1]]) for spec in tensors[:-1]), int(output.strides[order[-1]] in (0, 1)))
    dtypes, unused = tuple(spec.dtype for spec in tensors), MOST_OPERANDS - len(operation.operands)
    variant = ArithmeticVariant(operation, float_dtype, dtypes, spacings, problem.refuses_nan)
    strides = [tuple(spec.byte_strides[at] for at in order) for spec in tensors]
    lengths = tuple(output.shape[at] for at in order)
    most_columns = max(TRANSPOSED_COLUMNS, UNIT_CELLS // 4 // lengths[-2] // 64 * 64) if is_transposed else UNIT_CELLS
    columns = min(lengths[-1], most_columns)
    sizes = ArithmeticSizes(lengths, (*strides[:-1], *[(0,) * 5] * unused, strides[-1]), UNIT_CELLS // columns, columns)
    packed, units, cost = Packed(sizes), math.prod(sizes.grid()), _cost(variant, sizes, tensors)

    def run(kernels: Sequence[BoundKernel], arrays: Mapping[str, Array], buffers: BufferPool) -> None:
        operands = [address_of(held[role] if role in held else arrays[role]) for role in operation.operands]
        input, other, condition = operands + [0] * unused
        task = partial(kernels[0], packed.address, input, other, condition, address_of(arrays["output"]))
        refusals: list[int] = []
        run_split(
            (lambda start, stop: refusals.append(task(start, stop))) if variant.refuses_nan else task, units, cost
        )
        if any(refusals):
            refuse_nan(problem)

    return Schedule([Blueprint(write_arithmetic_kernel, variant)], run, cost)
