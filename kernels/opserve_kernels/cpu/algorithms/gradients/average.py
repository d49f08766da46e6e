"""This module runs an average's gradient as a pooling, by whichever algorithm suits that."""

from collections.abc import Callable, Mapping, Sequence

import numpy as np

from opserve_core.arrays.specs import Array
from opserve_core.operators.problem import Problem
from opserve_kernels.lowering.average_gradient import gradient_as_pooling
from opserve_kernels.reference.statistics.mean import divisors_at
from opserve_kernels.runtime.blocks import COPIED_CELLS, blocks, copy_in_blocks
from opserve_kernels.runtime.buffers import BufferPool

from ...jit.compiler import BoundKernel
from ..schedule import Schedule


def through_pooling(problem: Problem, choose: Callable[[Problem], Schedule | None]) -> Schedule | None:
    pooling, reads_shares = gradient_as_pooling(problem)
    if not (sums := choose(pooling)):
        return None
    shares, wide = pooling.inputs["input"], pooling.outputs["output"]
    writes_copy = wide.dtype != problem.outputs["grad_input"].dtype

    def run(kernels: Sequence[BoundKernel], tensors: Mapping[str, Array], buffers: BufferPool) -> None:
        gradient, result = (problem.data_format.view(tensors[name]) for name in ("grad_output", "grad_input"))
        source = buffers.empty(shares) if reads_shares else gradient
        target = buffers.empty(wide) if writes_copy else result
        with np.errstate(all="ignore"):
            for box in blocks(gradient.shape, COPIED_CELLS) if reads_shares else ():
                divisors = divisors_at(problem, np.ogrid[box[2:]]).astype(source.dtype)
                np.divide(gradient[box], divisors, out=source[box], dtype=source.dtype)
            sums.run(kernels, {"input": source, "output": target}, buffers)
            if writes_copy:
                copy_in_blocks(result, target)

    scratch_bytes = sums.scratch_bytes + reads_shares * shares.nbytes + writes_copy * wide.nbytes
    return sums._replace(run=run, scratch_bytes=scratch_bytes)
