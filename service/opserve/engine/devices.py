"""A device has a back end, its workers, and the jobs that it has planned."""

import time
from collections.abc import Sequence
from typing import Any, NamedTuple

from opserve_kernels.api import (
    BYTES_PER_PASS,
    IDLE_SECONDS,
    Backend,
    CudaBackend,
    GraphProgram,
    KernelGroup,
    Program,
    SizedCache,
    prepare,
)

from .cost import (
    MOST_INLINE_WORK,
    MOST_LIGHT_WORK,
    WORK_PER_FOOTPRINT_CELL,
    WORK_TO_PLAN_A_PASS,
    Allowance,
    Cost,
    cost_of,
)
from .jobs import CACHED_JOBS_BYTES, Job
from .workers import WorkerPool


class PlannedJob(NamedTuple):
    program: GraphProgram
    cost: Cost
    kernels: KernelGroup | None  # This is None if the back end compiles nothing.

    @property
    def programs(self) -> Sequence[Program]:
        """Return the program of each step."""
        return self.program.programs


class Device:
    def __init__(self, backend: Backend, workers: int, facts: dict[str, Any]) -> None:
        self.name, self.backend, self._facts = backend.device, backend, facts
        # There are two pools, so that a light task never waits for a worker behind heavy ones.
        self._light, self._heavy = (WorkerPool(workers, f"{self.name}-{weight}") for weight in ("light", "heavy"))
        self.planned: SizedCache[PlannedJob] = SizedCache(CACHED_JOBS_BYTES)
        self.active_jobs = self.active_work = 0  # These count the jobs that are on its workers, or waiting for one.
        self.last_used = time.monotonic()

    def workers_for(self, work: int) -> WorkerPool:
        return self._light if work <= MOST_LIGHT_WORK else self._heavy

    def plan(self, job: Job, allowance: Allowance) -> PlannedJob:
        programs, passes = [], 0
        least_work = MOST_INLINE_WORK + WORK_PER_FOOTPRINT_CELL * job.footprint_cells
        for problem in job.problems:
            allowance.require(least_work + (passes + 1) * WORK_TO_PLAN_A_PASS)
            programs.append(prepare(problem, self.backend))
            passes += programs[-1].passes
        cost, cache = cost_of(job.problems, programs), self.backend.kernels
        kernels = None if cache is None else KernelGroup(cache, cost.variants)
        planned = PlannedJob(GraphProgram(job.graph, self.backend, programs), cost, kernels)
        self.planned.put(job, planned, job.cached_bytes + passes * BYTES_PER_PASS)
        return planned

    def close(self) -> None:
        self._light.close()
        self._heavy.close()

    @property
    def kernels_compiled(self) -> int:
        return 0 if self.backend.kernels is None else self.backend.kernels.compiled

    def describe(self) -> dict[str, Any]:
        kept = len(self.backend.kernels or ())
        return {"device": self.name, **self._facts, "active_requests": self.active_jobs, "compiled_kernels": kept}


class Gpu(Device):
    def __init__(self, backend: CudaBackend, index: int, name: str, memory_bytes: int) -> None:
        # Each worker has its own stream, so one request's copies overlap another's.
        super().__init__(backend, 2, {"index": index, "name": name, "backend": "cuda"})
        self.cuda, self.memory_bytes = backend, memory_bytes
        self.memory_used_bytes = backend.memory_held()  # The event loop reads this, so that it never calls the driver.

    def tend_memory(self) -> None:
        """Give the memory back if the GPU is idle, and note how much is held."""
        if not self.active_jobs and time.monotonic() - self.last_used > IDLE_SECONDS:
            self.cuda.free_idle_memory()
        self.memory_used_bytes = self.cuda.memory_held()

    def describe(self) -> dict[str, Any]:
        return super().describe() | {"memory_bytes": self.memory_bytes, "memory_used_bytes": self.memory_used_bytes}
