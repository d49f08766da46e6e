"""The tuned CPU back end: vector kernels compiled by LLVM, run on a thread pool."""

import functools
from collections.abc import Mapping

import numpy as np

from opserve_core.problem import Problem
from opserve_core.tensors import Array

from ..backend import HostBackend, Program
from ..buffers import BufferPool, host_buffers
from ..kernel_cache import DEFAULT_MAX_KERNELS, LEAST_TAPS_TO_SPECIALISE, Kernel, KernelCache
from ..reference.backend import prepare_reference
from ..stopping import current_stop_flag
from .emit.indexed import IndexedVariant, write_indexed_kernel
from .emit.spread import SpreadVariant, write_spread_kernel
from .emit.variants import WindowVariant
from .emit.weight_gradient import write_weight_gradient
from .emit.window_kernel import write_window_kernel
from .jit.compiler import compile_kernel
from .jit.machine import machine
from .plan.operators import PLANNERS

# No memory holds a tensor past this, and below it every offset fits the kernels' 64-bit arithmetic.
_MAX_BYTES = 2**56


def _build(variant: WindowVariant | IndexedVariant | SpreadVariant) -> Kernel:
    if isinstance(variant, IndexedVariant):
        return compile_kernel(functools.partial(write_indexed_kernel, variant))
    if isinstance(variant, SpreadVariant):
        return compile_kernel(functools.partial(write_spread_kernel, variant))
    write = write_weight_gradient if variant.for_weight_gradient else write_window_kernel
    return compile_kernel(functools.partial(write, variant))


def has_kernels(problem: Problem) -> bool:
    """What has none runs on the reference."""
    specs = [*problem.inputs.values(), *problem.outputs.values()]
    if specs[0].dtype == np.float16 and not machine().converts_float16:
        return False
    return problem.definition in PLANNERS and max(spec.nbytes for spec in specs) <= _MAX_BYTES


class CpuBackend(HostBackend):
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

    def prepare(self, problem: Problem) -> Program:
        if not has_kernels(problem):
            return prepare_reference(problem)
        passes = PLANNERS[problem.definition](problem, self.kernels.specialises(problem.taps))

        def run(tensors: Mapping[str, Array]) -> None:
            kernels, stop_flag = list(map(self.kernels.get, passes.variants)), current_stop_flag()
            calls = [functools.partial(kernel.function, stop_flag.address) for kernel in kernels]
            passes.run(calls, tensors, self.buffers)
            stop_flag.check()

        return Program(run, passes.scratch_bytes, passes.variants)
