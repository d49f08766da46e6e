"""Planning the operators that follow indices."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np

from ..blocks import copy_in_blocks
from ..buffers import CACHE_LINE, BufferPool
from ..index_check import PLANES, refuse_indices
from ..problems import Problem
from ..tensors import Array, TensorSpec, byte_strides, dense_strides, dense_volume, is_channels_last, live_strides
from .compiler import KernelCall
from .indexed_kernels import IndexedVariant, Walk
from .packing import Packed, address_of
from .routine import Routine
from .threads import get_num_threads, run_split

_CELLS = {"unpool": "input", "unpool_backward": "grad_input", "pool_backward": "grad_output"}


def _one_row(spec: TensorSpec) -> TensorSpec | None:
    """The tensor with each plane as a single row, if its strides allow."""
    lengths, strides = spec.shape[2:], spec.strides[2:]
    step = next((stride for length, stride in zip(lengths[::-1], strides[::-1], strict=True) if length > 1), 0)
    if strides != live_strides(TensorSpec(lengths, spec.dtype, [step * cells for cells in dense_strides(lengths)])):
        return None
    return TensorSpec((*spec.shape[:2], 1, 1, math.prod(lengths)), spec.dtype, (*spec.strides[:2], 0, 0, step))


def plan_indexed(problem: Problem, specialise: bool) -> Routine:
    cells_name, planes_name = _CELLS[problem.kind], PLANES[problem.kind]
    cells, indices, planes = map(problem.volume, (cells_name, "indices", planes_name))
    batch, channels, plane = *planes.shape[:2], math.prod(planes.shape[2:])
    last = is_channels_last(planes, 3)
    dense = dense_volume(planes.shape, planes.dtype, last)
    # Planes that are only read are read where they lie. A broadcast may be far larger than its data.
    scattered = dense != planes and planes_name in problem.inputs
    staged = dense != planes and not scattered
    if problem.kind == "pool_backward":
        variant = IndexedVariant(problem.kind, cells.dtype, indices.dtype, last, index_step=0, rank=3, dilated=True)
        if specialise:
            dilated = any(axis.dilation > 1 for axis in problem.axes)
            step = int(indices.strides[1 if last else 4] == 1)
            variant = replace(variant, index_step=step, rank=problem.rank, dilated=dilated, is_general=False)
    else:
        bits = np.dtype(f"i{cells.dtype.itemsize}")
        variant = IndexedVariant(problem.kind, bits, indices.dtype, last, scattered=scattered)
        if (cells_row := _one_row(cells)) and (indices_row := _one_row(indices)):
            cells, indices = cells_row, indices_row
    whole = Walk(cells.shape, byte_strides(cells), byte_strides(indices), plane, channels if last else 1, problem.axes)
    whole = replace(whole, plane_shape=planes.shape[2:], plane_strides=byte_strides(planes))
    split = whole
    if last and not variant.sums_aside:
        # With fewer images than threads, share out channels too, in runs that fill cache lines.
        split = replace(whole, group=min(channels, 2 * CACHE_LINE // cells.dtype.itemsize))
    walks = [(Packed(walk), batch * math.ceil(channels / walk.group)) for walk in (whole, split)]
    buffer_cells = plane * whole.group + CACHE_LINE if variant.sums_aside else 0
    cost_bytes = 2 * (cells.nbytes + indices.nbytes) + planes.nbytes

    def run(kernels: Sequence[KernelCall], tensors: Mapping[str, Array], buffers: BufferPool) -> None:
        target = tensors[planes_name]
        if staged:
            target = buffers.empty(dense).reshape(target.shape)
        cells_at, indices_at, planes_at = map(address_of, (tensors[cells_name], tensors["indices"], target))
        numbers, units = walks[batch < get_num_threads()]

        def task(start: int, stop: int) -> None:
            buffer = np.empty(buffer_cells, np.float32)
            if kernels[0](numbers.address, cells_at, indices_at, planes_at, address_of(buffer), start, stop):
                failures.append(start)

        failures: list[int] = []
        run_split(task, units, cost_bytes)
        if failures:
            refuse_indices(problem, tensors["indices"])
        if staged:
            copy_in_blocks(tensors[planes_name], target)

    return Routine([variant], run, staged * dense.nbytes + 4 * buffer_cells * min(walks[0][1], get_num_threads()))
