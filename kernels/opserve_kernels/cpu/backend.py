"""The tuned CPU back end: kernels compiled by Numba, run on a thread pool."""

import functools
from collections.abc import Mapping

import numpy as np

from .. import problems
from ..backend import Launch
from ..buffers import BufferPool, host_buffers
from ..compiler import KernelCache
from ..numpy_backend import NumpyBackend
from ..problems import Problem
from ..tensors import Array, TensorSpec
from .code import Kernel, compile_kernel
from .conv_backward import plan_conv_backward
from .forward import plan_conv, plan_pool
from .indexed import plan_indexed
from .indexed_kernels import IndexedVariant, write_indexed_kernel
from .machine import machine
from .routine import AnyVariant, Routine
from .weight_gradient import write_weight_gradient
from .window_kernels import write_window_kernel

_PLANNERS = {"pool": plan_pool, "conv": plan_conv, "conv_backward": plan_conv_backward}
# No memory holds a tensor past this, and below it every offset fits the kernels' 64-bit arithmetic.
_MAX_BYTES = 2**56


def _build(variant: AnyVariant) -> Kernel:
    if isinstance(variant, IndexedVariant):
        return compile_kernel(functools.partial(write_indexed_kernel, variant))
    write = write_weight_gradient if variant.job == "weight_gradient" else write_window_kernel
    return compile_kernel(functools.partial(write, variant))


@functools.lru_cache(16)
def _routine(problem: Problem) -> Routine | None:
    specs = [*problem.inputs.values(), *problem.outputs.values()]
    if not specs[0].size or max(spec.nbytes for spec in specs) > _MAX_BYTES:
        return None
    if specs[0].dtype == np.float16 and not machine().converts_float16:
        return None
    return _PLANNERS.get(problem.kind, plan_indexed)(problem)


def _common_problems() -> list[Problem]:
    images, weight = TensorSpec((2, 2, 112, 112)), TensorSpec((2, 1, 3, 3))
    return [
        problems.max_pool(2, images, 3, 2, 1, return_indices=True),
        problems.max_pool(2, images, 3, 2, 1),
        problems.max_pool(2, images, 2, return_indices=True),
        problems.max_pool(2, images, 2),
        problems.max_unpool(2, images, TensorSpec(images.shape, "int64"), 2),
        problems.depthwise_conv(2, images, weight, padding=1),
    ]


class NumbaBackend(NumpyBackend):
    """With `background`, no launch waits for the compiler: a general kernel or NumPy answers until it is done."""

    def __init__(self, *, background: bool = False, max_tiles: int = 1024, buffers: BufferPool = host_buffers) -> None:
        super().__init__(buffers)
        self._wait = not background
        self.kernels: KernelCache[AnyVariant, Kernel] = KernelCache(_build, max_tiles)

    def warm(self) -> None:
        """Compile the commonest float32 kernels now."""
        for routine in filter(None, map(_routine, _common_problems())):
            for tile, general in routine.needs:
                self.kernels.choose(tile, general, wait=True)

    def prepare(self, problem: Problem) -> Launch:
        routine, definition = _routine(problem), super().prepare(problem)
        if routine is None:
            return definition
        settled: list[Kernel] = []

        def launch(tensors: Mapping[str, Array]) -> None:
            kernels = settled
            if not kernels:
                final = all(self.kernels.has(tile or general) for tile, general in routine.needs)
                chosen = [self.kernels.choose(tile, general, wait=self._wait) for tile, general in routine.needs]
                kernels = [kernel for kernel in chosen if kernel]
                if len(kernels) < len(chosen):
                    return definition(tensors)
                if final:
                    settled[:] = kernels
            return routine.run(kernels, tensors, self.buffers)

        return launch

    def scratch_bytes(self, problem: Problem) -> int:
        routine = _routine(problem)
        return super().scratch_bytes(problem) + (routine.scratch_bytes if routine else 0)
