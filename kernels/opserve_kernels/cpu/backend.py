"""The tuned CPU back end: vector kernels compiled by LLVM, run on a thread pool."""

import functools
from collections.abc import Mapping

import numpy as np

from ..backend import Launch
from ..buffers import BufferPool, host_buffers
from ..kernel_cache import DEFAULT_MAX_KERNELS, LEAST_TAPS_TO_SPECIALISE, Kernel, KernelCache
from ..numpy_backend import NumpyBackend
from ..problems import Problem
from ..stopping import current_stop_flag
from ..tensors import Array
from .compiler import compile_kernel
from .conv_backward import plan_conv_backward
from .forward import plan_conv, plan_pool
from .indexed import plan_indexed
from .indexed_kernels import IndexedVariant, write_indexed_kernel
from .machine import machine
from .spread import SpreadVariant, write_spread_kernel
from .sweep import Variant
from .weight_gradient import write_weight_gradient
from .window_kernels import write_window_kernel

_PLANNERS = {"pool": plan_pool, "conv": plan_conv, "conv_backward": plan_conv_backward}
# No memory holds a tensor past this, and below it every offset fits the kernels' 64-bit arithmetic.
_MAX_BYTES = 2**56


def _build(variant: Variant | IndexedVariant | SpreadVariant) -> Kernel:
    if isinstance(variant, IndexedVariant):
        return compile_kernel(functools.partial(write_indexed_kernel, variant))
    if isinstance(variant, SpreadVariant):
        return compile_kernel(functools.partial(write_spread_kernel, variant))
    write = write_weight_gradient if variant.job == "weight_gradient" else write_window_kernel
    return compile_kernel(functools.partial(write, variant))


def _can_compile(problem: Problem) -> bool:
    specs = [*problem.inputs.values(), *problem.outputs.values()]
    if specs[0].dtype == np.float16 and not machine().converts_float16:
        return False
    return max(spec.nbytes for spec in specs) <= _MAX_BYTES


class CpuBackend(NumpyBackend):
    kernels: KernelCache

    def __init__(
        self,
        *,
        max_kernels: int = DEFAULT_MAX_KERNELS,
        least_taps: int = LEAST_TAPS_TO_SPECIALISE,
        buffers: BufferPool = host_buffers,
    ) -> None:
        super().__init__(buffers)
        self.kernels = KernelCache(_build, max_kernels, least_taps)

    def prepare(self, problem: Problem) -> Launch:
        if not _can_compile(problem):
            return super().prepare(problem)
        routine = _PLANNERS.get(problem.kind, plan_indexed)(problem, self.kernels.specialises(problem.work))

        def run(tensors: Mapping[str, Array]) -> None:
            kernels, stop_flag = list(map(self.kernels.get, routine.variants)), current_stop_flag()
            calls = [functools.partial(kernel.function, stop_flag.address) for kernel in kernels]
            routine.run(calls, tensors, self.buffers)
            stop_flag.check()

        return Launch(run, routine.scratch_bytes, routine.variants)
