"""This algorithm finds holes or marks them, cell by cell. `lowering/options.py` says what needs that.

for each unit, which is a piece of one row:
    compare a vector of the input with its nodata, and write the output's vector
"""

import math
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from opserve_core.arrays.dtypes import Dtype
from opserve_core.arrays.specs import Array, TensorSpec
from opserve_core.operators.problem import Family, Problem
from opserve_kernels.runtime.buffers import BufferPool
from opserve_kernels.runtime.threads import run_split

from ..jit.code import I8, Code, Value
from ..jit.compiler import BoundKernel
from ..jit.elements import Element, Spacings
from ..jit.machine import machine
from ..jit.packing import Packed, address_of, unpack
from ..windows import address_at, piece
from .costs import LOOP, access, nanoseconds
from .schedule import Blueprint, Schedule

UNIT_CELLS = 1 << 14
DIMENSIONS = 6  # These are a volume's five axes, and the filters of each channel.
LEAST_ROW = 8  # A shorter axis is walked by vectors only if every axis is that short.


class HolesVariant(NamedTuple):
    dtypes: tuple[Dtype, ...]  # These are the types of the input, the output and any indices.
    spacings: Spacings
    finds: bool
    keeps_holes: bool


class HolesSizes(NamedTuple):
    """These are integers when planned, and run-time values inside the kernel. The last dimension is a row."""

    lengths: tuple[Any, ...] = (0,) * DIMENSIONS
    strides: tuple[tuple[Any, ...], ...] = ((0,) * DIMENSIONS,) * 3  # Each tensor's strides count bytes.
    nodata_bits: Any = 0
    result_nodata_bits: Any = 0
    neighbour_bits: Any = 0

    def grid(self) -> list[Any]:
        return [*self.lengths[:-1], (self.lengths[-1] + UNIT_CELLS - 1) // UNIT_CELLS]


class _Dimension(NamedTuple):
    length: int
    strides: tuple[int, ...]  # There is one for each tensor, in elements.


def _lanes(variant: HolesVariant) -> int:
    return machine().vector_bytes // min(2, max(dtype.itemsize for dtype in variant.dtypes))


def _from_bits(bits: Value, element: Element, lanes: int) -> Value:
    """Return a run-time constant in every lane, as it is in memory."""
    narrow = bits.resized(Element(bits.code, np.dtype(f"i{element.size}")).stored)
    return narrow.cast("bitcast", element.stored).spread(lanes)


def _equals(cells: Value, nodata: Value) -> Value:
    if not cells.is_real:
        return cells.equals(nodata)
    return cells.equals(nodata) | (cells.either_nan(cells) & nodata.either_nan(nodata))


def write_holes_kernel(variant: HolesVariant, code: Code, numbers: Value, *arguments: Value) -> None:
    """Emit the kernel, whose tensors are the input, one that is unused, the output and the indices."""
    input, _, output, indices, start, stop = arguments
    sizes, lanes = unpack(code, numbers, HolesSizes()), _lanes(variant)
    source, target, *index = (Element(code, dtype) for dtype in variant.dtypes)
    # Results are moved as their bits, since widening a half type and narrowing it again takes time.
    target_bits = Element(code, np.dtype(f"i{target.size}")) if target.is_half else target
    nodata = source.widen(_from_bits(sizes.nodata_bits, source, lanes))
    hole, neighbour = (_from_bits(bits, target, lanes) for bits in (sizes.result_nodata_bits, sizes.neighbour_bits))
    with code.odometer(start, stop, sizes.grid()) as (*row, span):
        code.return_if_stopped()
        first, end = piece(span, code.integer(UNIT_CELLS), sizes.lengths[-1])

        def visit(offset: Value, mask: Value) -> None:
            in_input, in_output, in_indices = (
                (address_at(base, strides, [*row, first + offset]), mask, spacing, strides[-1])
                for base, strides, spacing in zip(
                    (input, output, indices), sizes.strides, variant.spacings, strict=True
                )
            )
            is_hole = _equals(source.read(*in_input), nodata)
            if variant.finds:
                target.write(*in_output, is_hole.cast("zext", I8))
                return
            results = target_bits.read(*in_output)
            if not variant.keeps_holes:
                results = target.widen(results).equals(target.widen(hole)).select(neighbour, results)
            target_bits.write(*in_output, is_hole.select(hole, results))
            for element in index:
                element.write(*in_indices, is_hole.select(-1, element.read(*in_indices)))

        code.each_vector(end - first, lanes, visit)


def _dimensions(tensors: Sequence[TensorSpec]) -> list[_Dimension]:
    """Return the axes in the output's order in memory, with neighbours joined wherever every tensor allows it."""
    source, *outputs = tensors
    multiplier = outputs[0].shape[1] // source.shape[1]
    found = [_Dimension(multiplier, (0, *(spec.strides[1] for spec in outputs)))]
    for at, length in enumerate(source.shape):
        step = multiplier if at == 1 else 1
        found.append(_Dimension(length, (source.strides[at], *(spec.strides[at] * step for spec in outputs))))
    joined: list[_Dimension] = []
    for inner in sorted((each for each in found if each.length > 1), key=lambda each: -abs(each.strides[1])):
        if joined and joined[-1].strides == tuple(stride * inner.length for stride in inner.strides):
            inner = inner._replace(length=inner.length * joined.pop().length)
        joined.append(inner)
    if long_ones := [at for at, each in enumerate(joined) if each.length >= LEAST_ROW]:
        joined.append(joined.pop(long_ones[-1]))
    return [_Dimension(1, (1,) * len(tensors))] * (DIMENSIONS - len(joined)) + joined


def _bits(number: Any, dtype: Dtype) -> int:
    return int(np.array(number, dtype).view(f"i{dtype.itemsize}"))


def holes(problem: Problem, specialise: bool) -> Schedule | None:
    if problem.family not in (Family.HOLE_FINDING, Family.HOLE_MARKING):
        return None
    assert problem.missing
    tensors = list(map(problem.volume, ("input", *problem.outputs)))
    dtypes, dimensions = tuple(spec.dtype for spec in tensors), _dimensions(tensors)
    spacings = [int(stride == 1) for stride in dimensions[-1].strides]
    finds, in_result = problem.family is Family.HOLE_FINDING, problem.missing.in_result
    variant = HolesVariant(dtypes, Spacings(spacings[0], spacings[1], spacings[-1]), finds, in_result.keeps_holes)
    strides = [tuple(each.strides[at] * dtype.itemsize for each in dimensions) for at, dtype in enumerate(dtypes)]
    sizes = HolesSizes(
        lengths=tuple(each.length for each in dimensions),
        strides=(*strides[:2], strides[-1]),
        nodata_bits=_bits(problem.missing.nodata, dtypes[0]),
        result_nodata_bits=_bits(in_result.nodata, dtypes[1]),
        neighbour_bits=_bits(in_result.neighbour(dtypes[1]), dtypes[1]),
    )
    numbers, units, lanes = Packed(sizes), math.prod(sizes.grid()), _lanes(variant)
    for_a_vector = sum(2 * access(dtype, lanes, spacing) for dtype, spacing in zip(dtypes, spacings, strict=True))
    cost = nanoseconds(4 * LOOP * units + tensors[1].size / lanes * for_a_vector, tensors)

    def run(kernels: Sequence[BoundKernel], tensors: Mapping[str, Array], buffers: BufferPool) -> None:
        source, target = address_of(tensors["input"]), address_of(tensors["output"])
        indices = address_of(tensors["indices"]) if "indices" in problem.outputs else 0
        run_split(partial(kernels[0], numbers.address, source, 0, target, indices), units, cost)

    return Schedule([Blueprint(write_holes_kernel, variant, is_general=not specialise)], run, cost)
