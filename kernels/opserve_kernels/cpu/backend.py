"""The tuned CPU back end: vector kernels compiled by LLVM, run on a thread pool."""

import functools
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np

from opserve_core.problem import Problem
from opserve_core.tensors import Array
from opserve_kernels.reference.backend import prepare_reference
from opserve_kernels.runtime.backend import HostBackend, Program
from opserve_kernels.runtime.buffers import BufferPool, host_buffers
from opserve_kernels.runtime.kernel_cache import (
    DEFAULT_MAX_KERNELS,
    LEAST_TAPS_TO_SPECIALISE,
    Kernel,
    KernelCache,
    KernelGroup,
    Variant,
)
from opserve_kernels.runtime.stopping import current_stop_flag

from .emit.filters import FilterVariant, write_filter_kernel
from .emit.indexed import IndexedVariant, write_indexed_kernel
from .emit.spread import SpreadVariant, write_spread_kernel
from .emit.sweep.kernel import write_sweep_kernel
from .emit.sweep.variants import SweepVariant
from .emit.variants import WindowVariant
from .emit.weight_gradient import write_weight_gradient
from .emit.window_kernel import write_window_kernel
from .jit.compiler import compile_kernel
from .jit.machine import machine
from .plan.operators import PLANNERS

# No memory holds a tensor past this, and below it every offset fits the kernels' 64-bit arithmetic.
_MAX_BYTES = 2**56


def _write_window_or_weight_gradient(variant: WindowVariant, *arguments: Any) -> None:
    (write_weight_gradient if variant.for_weight_gradient else write_window_kernel)(variant, *arguments)


_WRITERS: dict[type, Callable[..., Any]] = {
    FilterVariant: write_filter_kernel,
    IndexedVariant: write_indexed_kernel,
    SpreadVariant: write_spread_kernel,
    SweepVariant: write_sweep_kernel,
    WindowVariant: _write_window_or_weight_gradient,
}


class _Written(NamedTuple):
    variant: Variant

    def write(self, *arguments: Any) -> Any:
        return _WRITERS[type(self.variant)](self.variant, *arguments)


def _build(variant: Variant) -> Kernel:
    return compile_kernel(_Written(variant))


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
        group = KernelGroup(self.kernels, passes.variants)

        def run(tensors: Mapping[str, Array]) -> None:
            kernels, stop_flag = group.get(), current_stop_flag()
            calls = [functools.partial(kernel.function, stop_flag.address) for kernel in kernels]
            passes.run(calls, tensors, self.buffers)
            stop_flag.check()

        return Program(run, passes.taps or problem.taps, passes.scratch_bytes, passes.variants)
