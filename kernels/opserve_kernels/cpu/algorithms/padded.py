"""This module gives a padding mode to the algorithms that have none, by first copying the input with its padding."""

from collections.abc import Callable, Mapping, Sequence

from opserve_core.arrays.specs import Array
from opserve_core.operators.problem import Family, Problem
from opserve_kernels.lowering.padding import over_padded_copy, write_padded_copy, write_real_indices
from opserve_kernels.runtime.buffers import BufferPool

from ..jit.compiler import BoundKernel
from .costs import nanoseconds
from .schedule import Schedule

ORDINARY_COPY_BYTES = 64 << 20
PYTHON_NANOSECONDS = 60_000
COPYING = 3  # NumPy's time for a row and its ends, over a kernel's
INDEX_NANOSECONDS = 20


def through_padded_copy(problem: Problem, choose: Callable[[Problem], Schedule | None]) -> Schedule | None:
    strips_can_pad = not problem.pooled_statistic and problem.padding_mode.copies_once(problem.axes)
    if not problem.padding_mode or problem.family not in (Family.POOLING, Family.CONVOLUTION) or strips_can_pad:
        return None
    lowered, source = over_padded_copy(problem), problem.inputs["input"]
    copy, padded_indices = lowered.inputs["input"], lowered.outputs.get("indices")
    # A wide stride can step over nearly all of a wide padding.
    if copy.nbytes > max(ORDINARY_COPY_BYTES, 32 * (source.nbytes + problem.output_bytes)) or not (
        inner := choose(lowered)
    ):
        return None

    def run(kernels: Sequence[BoundKernel], tensors: Mapping[str, Array], buffers: BufferPool) -> None:
        volumes = problem.volumes(tensors)
        held = {"input": buffers.empty(copy)} | ({"indices": buffers.empty(padded_indices)} if padded_indices else {})
        write_padded_copy(held["input"], volumes["input"], problem.axes, problem.padding_mode)
        inner.run(kernels, volumes | held, buffers)
        if padded_indices:
            write_real_indices(volumes["indices"], held["indices"], problem.axes, problem.padding_mode)

    cost = inner.cost + PYTHON_NANOSECONDS + COPYING * nanoseconds(0, [source, copy])
    scratch_bytes = inner.scratch_bytes + copy.nbytes
    if padded_indices:
        cost, scratch_bytes = cost + INDEX_NANOSECONDS * padded_indices.size, scratch_bytes + padded_indices.nbytes
    return Schedule(inner.blueprints, run, cost, scratch_bytes)
