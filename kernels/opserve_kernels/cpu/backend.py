"""The tuned CPU back end: vector kernels compiled by LLVM, run on a thread pool."""

import functools
from collections.abc import Mapping

from opserve_core.arrays.specs import Array
from opserve_core.operators.problem import Problem
from opserve_kernels.reference.backend import prepare_reference
from opserve_kernels.runtime.backend import HostBackend, Program
from opserve_kernels.runtime.buffers import BufferPool, host_buffers
from opserve_kernels.runtime.kernel_cache import DEFAULT_MAX_KERNELS, LEAST_TAPS_TO_SPECIALISE, KernelCache, KernelGroup
from opserve_kernels.runtime.stopping import current_stop_flag

from .choose import choose
from .jit.compiler import compile_kernel

REFERENCE_TAP_NANOSECONDS = 50


def _counted(cost: float, problem: Problem) -> int:
    """A limit on work promises to let through any call on PyTorch's own operators that has no more taps."""
    is_extended = problem.pooled_statistic and (
        problem.padding_mode or problem.missing or problem.footprint is not None
    )
    needs_whole_windows = problem.pooled_statistic and not problem.is_separable
    return int(cost) if is_extended or needs_whole_windows else min(int(cost), problem.taps)


class CpuBackend(HostBackend):
    kernels: KernelCache

    def __init__(
        self,
        *,
        max_kernels: int = DEFAULT_MAX_KERNELS,
        least_taps: int = LEAST_TAPS_TO_SPECIALISE,
        buffers: BufferPool = host_buffers,
        algorithm: str | None = None,
    ) -> None:
        """`algorithm` is taken wherever it applies, for tests and benchmarks."""
        super().__init__(buffers)
        self.kernels, self.algorithm = KernelCache(compile_kernel, max_kernels, least_taps), algorithm

    def prepare(self, problem: Problem) -> Program:
        if not (schedule := choose(problem, self.kernels.specialises(problem.taps), self.algorithm)):
            return prepare_reference(problem)._replace(cost=_counted(REFERENCE_TAP_NANOSECONDS * problem.taps, problem))
        group = KernelGroup(self.kernels, schedule.blueprints)

        def run(tensors: Mapping[str, Array]) -> None:
            kernels, stop_flag = group.get(), current_stop_flag()
            calls = [functools.partial(kernel.function, stop_flag.address) for kernel in kernels]
            schedule.run(calls, tensors, self.buffers)
            stop_flag.check()

        return Program(run, _counted(schedule.cost, problem), schedule.scratch_bytes, schedule.blueprints)
