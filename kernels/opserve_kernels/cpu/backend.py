"""The tuned CPU back end compiles vector kernels with LLVM, and runs them on a thread pool."""

import functools
import math
from collections.abc import Mapping

from opserve_core.arrays.specs import Array
from opserve_core.operators.problem import Problem
from opserve_core.statistics.deviation import Deviation
from opserve_kernels.reference.backend import prepare_reference
from opserve_kernels.reference.windows import most_visited
from opserve_kernels.runtime.backend import HostBackend, Program
from opserve_kernels.runtime.buffers import BufferPool, host_buffers
from opserve_kernels.runtime.kernel_cache import DEFAULT_MAX_KERNELS, LEAST_TAPS_TO_SPECIALISE, KernelCache, KernelGroup
from opserve_kernels.runtime.stopping import current_stop_flag

from .choose import choose
from .jit.compiler import compile_kernel

REFERENCE_TAP_NANOSECONDS = 50
REFERENCE_SORT_NANOSECONDS = 12  # It is for each tap, and each doubling of the window.


def _counted(cost: float, problem: Problem) -> int:
    """Return the cost that admission counts.

    For PyTorch's own operators it is at most the taps, as a limit on work promises to admit any call with no more.
    """
    is_extended = problem.pooled_statistic and (
        problem.padding_mode or problem.missing or problem.footprint is not None
    )
    needs_whole_windows = problem.pooled_statistic and not problem.is_separable
    is_our_own = is_extended or needs_whole_windows or problem.arithmetic or problem.sigmas
    return int(cost) if is_our_own or isinstance(problem.statistic, Deviation) else min(int(cost), problem.taps)


def _reference_cost(problem: Problem) -> float:
    """Return about the nanoseconds that the reference takes. Sorting a large window takes longer for each tap."""
    sorts = problem.pooled_statistic and not problem.is_separable
    sorting = REFERENCE_SORT_NANOSECONDS * math.log2(most_visited(problem)) if sorts else 0
    return problem.taps * max(REFERENCE_TAP_NANOSECONDS, sorting)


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
        """Tests and benchmarks may name an `algorithm`, which is then taken wherever it applies."""
        super().__init__(buffers)
        self.kernels, self.algorithm = KernelCache(compile_kernel, max_kernels, least_taps), algorithm

    def prepare(self, problem: Problem) -> Program:
        if not (schedule := choose(problem, self.kernels.specialises(problem.taps), self.algorithm)):
            return prepare_reference(problem)._replace(cost=_counted(_reference_cost(problem), problem))
        group = KernelGroup(self.kernels, schedule.blueprints)

        def run(tensors: Mapping[str, Array]) -> None:
            kernels, stop_flag = group.get(), current_stop_flag()
            calls = [functools.partial(kernel.function, stop_flag.address) for kernel in kernels]
            schedule.run(calls, tensors, self.buffers)
            stop_flag.check()

        return Program(run, _counted(schedule.cost, problem), schedule.scratch_bytes, schedule.blueprints)
