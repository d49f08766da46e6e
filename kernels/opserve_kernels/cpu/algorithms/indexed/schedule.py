"""This module schedules the operators that follow indices."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np

from opserve_core.arrays.dtypes import bits_dtype
from opserve_core.arrays.specs import Array, TensorSpec, dense_strides, dense_volume, is_channels_last, live_strides
from opserve_core.operators.problem import Problem
from opserve_kernels.reference.index_check import refuse_indices
from opserve_kernels.runtime.blocks import copy_in_blocks
from opserve_kernels.runtime.buffers import CACHE_LINE, BufferPool
from opserve_kernels.runtime.threads import get_num_threads, run_split

from ...jit.compiler import BoundKernel
from ...jit.packing import Packed, address_of
from ..costs import nanoseconds
from ..schedule import Blueprint, Schedule
from .kernel import IndexedSizes, IndexedVariant, Move, write_indexed_kernel

INSTRUCTIONS_A_CELL = 6


def _one_row(spec: TensorSpec) -> TensorSpec | None:
    """Return the tensor with each plane as a single row, if its strides allow."""
    lengths, strides = spec.shape[2:], spec.strides[2:]
    step = next((stride for length, stride in zip(lengths[::-1], strides[::-1], strict=True) if length > 1), 0)
    if strides != live_strides(TensorSpec(lengths, spec.dtype, [step * cells for cells in dense_strides(lengths)])):
        return None
    return TensorSpec((*spec.shape[:2], 1, 1, math.prod(lengths)), spec.dtype, (*spec.strides[:2], 0, 0, step))


def indexed(problem: Problem, specialise: bool) -> Schedule | None:
    if not (planes_name := problem.family.indices_point_into):
        return None
    move = {"output": Move.SCATTER, "grad_output": Move.GATHER, "grad_input": Move.ADD}[planes_name]
    [cells_name] = {*problem.inputs, *problem.outputs} - {planes_name, "indices"}
    cells, indices, planes = map(problem.volume, (cells_name, "indices", planes_name))
    batch, channels, plane = *planes.shape[:2], math.prod(planes.shape[2:])
    channels_last = is_channels_last(planes)
    dense = dense_volume(planes.shape, planes.dtype, channels_last)
    # Planes that are only read are read where they lie. A broadcast may be far larger than its data.
    scattered = dense != planes and planes_name in problem.inputs
    staged = dense != planes and not scattered
    variant = IndexedVariant(move=move, dtype=cells.dtype, index_dtype=indices.dtype, channels_last=channels_last)
    if move is not Move.ADD:
        # Only bits are moved, so types of one size share a kernel.
        variant = replace(variant, dtype=bits_dtype(cells.dtype), scattered=scattered)
        if (cells_row := _one_row(cells)) and (indices_row := _one_row(indices)):
            cells, indices = cells_row, indices_row
    elif specialise:
        dilated = any(axis.dilation > 1 for axis in problem.axes)
        spacing = int(indices.strides[1 if channels_last else 4] == 1)
        variant = replace(variant, index_spacing=spacing, rank=problem.rank, dilated=dilated)
    else:
        variant = replace(variant, rank=3, dilated=True)
    whole = split = IndexedSizes(
        shape=cells.shape,
        cells=cells.byte_strides,
        indices=indices.byte_strides,
        plane=plane,
        unit_channels=channels if channels_last else 1,
        axes=problem.axes,
        plane_shape=planes.shape[2:],
        plane_strides=planes.byte_strides,
    )
    if channels_last and not variant.sums_aside:
        # With fewer images than threads, share out channels too, in runs that fill cache lines.
        split = replace(whole, unit_channels=min(channels, 2 * CACHE_LINE // cells.dtype.itemsize))
    choices = [(Packed(sizes), batch * math.ceil(channels / sizes.unit_channels)) for sizes in (whole, split)]
    buffer_cells = plane * whole.unit_channels + CACHE_LINE if variant.sums_aside else 0
    cost = nanoseconds(INSTRUCTIONS_A_CELL * cells.size, [cells, indices, planes])

    def run(kernels: Sequence[BoundKernel], tensors: Mapping[str, Array], buffers: BufferPool) -> None:
        target = buffers.empty(dense) if staged else tensors[planes_name]
        cells_at, indices_at, planes_at = map(address_of, (tensors[cells_name], tensors["indices"], target))
        numbers, units = choices[batch < get_num_threads()]

        def task(start: int, stop: int) -> None:
            buffer = np.empty(buffer_cells, np.float32)
            if kernels[0](numbers.address, cells_at, indices_at, planes_at, address_of(buffer), start, stop):
                failures.append(start)

        failures: list[int] = []
        run_split(task, units, cost)
        if failures:
            refuse_indices(problem, tensors["indices"])
        if staged:
            copy_in_blocks(problem.data_format.view(tensors[planes_name]), target)

    blueprint = Blueprint(write_indexed_kernel, variant, is_general=move is not Move.ADD or not specialise)
    scratch_bytes = staged * dense.nbytes + 4 * buffer_cells * min(choices[0][1], get_num_threads())
    return Schedule([blueprint], run, cost, scratch_bytes)
