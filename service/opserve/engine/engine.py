"""Every job takes one path: it is checked, and gets a device, kernels, room for its results and a worker."""

import asyncio
import contextlib
import functools
import logging
import sys
import threading
import time
from collections.abc import AsyncIterator, Callable
from typing import TypeVar

from opserve_kernels import DeviceLostError
from opserve_kernels.api import POOLED_BYTES, BufferPool, Bytes, Kernel

from ..settings import Settings
from .admission import Admission, Ticket
from .cost import INLINE, MOST_INLINE_WORK, MOST_LIGHT_WORK, Allowance, TooExpensive
from .devices import Device, PlannedJob
from .jobs import Arrays, Job
from .limits import check_job, cost_refusal
from .placement import Devices
from .regions import Regions
from .workers import WorkerPool

Result = TypeVar("Result")

HOUSEKEEPING_SECONDS = 1
WORK_TO_COMPILE = 1 << 25  # This only orders the compiler's queue. Compiling really takes longer.
_NO_ROOM = contextlib.nullcontext()

log = logging.getLogger(__name__)


class Engine:
    """The engine runs jobs. Use it on the event loop only. Cancelling any of its coroutines stops that work."""

    devices: Devices  # This is set by `start`.

    def __init__(self, settings: Settings) -> None:
        self.settings = settings
        # Inputs, results, scratch and pinned memory all come from this one pool.
        self.buffers = BufferPool(settings.max_inflight_bytes)
        self.admission = Admission(settings, self.buffers)
        self.regions = Regions(settings)
        self.started = self.draining = False
        self._starting = threading.Lock()

    @contextlib.asynccontextmanager
    async def running(self) -> AsyncIterator[None]:
        self.draining = False
        await self.start()
        try:
            yield
        finally:
            self.draining, self.started = True, False
            self._stopped.set()
            self.compiler.close()
            for device in self.devices.all:
                device.close()

    async def start(self) -> None:
        """Open the devices, unless they are open. Any number of requests may wait for this at once."""
        await asyncio.to_thread(self._start)

    def _start(self) -> None:
        with self._starting:
            if not self.started:
                self.regions.start()
                self.devices = Devices(self.settings, self.buffers)
                self.compiler, self._stopped = WorkerPool(1, "compiler"), threading.Event()
                threading.Thread(
                    target=self._keep_house, args=[self._stopped], name="opserve-house", daemon=True
                ).start()
                self.started = True

    def _keep_house(self, stopped: threading.Event) -> None:
        while not stopped.wait(HOUSEKEEPING_SECONDS):
            try:
                self.buffers.trim()
                self.regions.drop_abandoned()
                self.devices.tend_gpus()
            except Exception:
                log.exception("housekeeping failed")

    def recover_from(self, error: MemoryError | DeviceLostError) -> None:
        if isinstance(error, DeviceLostError):
            self.devices.mark_lost(error)
        else:
            self.buffers.trim(idle_seconds=0)

    async def input_buffer(self, nbytes: int, ticket: Ticket) -> Bytes:
        """Wait for room, and return memory for inputs that are yet to arrive."""
        await ticket.add_input(nbytes)
        if nbytes >= POOLED_BYTES and self.devices.pins_inputs:
            # Pinning a new buffer takes tens of milliseconds, so a thread does it.
            return await asyncio.to_thread(self.devices.gpus[0].cuda.host_buffer, nbytes)
        return self.buffers.take(nbytes)

    async def perform(self, task: Callable[[], Result], work: int, ticket: Ticket) -> Result:
        """Run a task on the CPU: at once if it is cheap, else on the workers for its work."""
        return task() if work <= MOST_INLINE_WORK else await self.devices.cpu.workers_for(work).run(task, work, ticket)

    async def perform_unmeasured(self, task: Callable[[Allowance], Result], ticket: Ticket) -> Result:
        """Try a task on the event loop, and again on a light or a heavy worker if it outgrows its allowance."""
        try:
            return task(INLINE)
        except TooExpensive as found:
            work = found.work
        while True:
            allowance = Allowance(MOST_LIGHT_WORK if work <= MOST_LIGHT_WORK else sys.maxsize)
            try:
                return await self.perform(functools.partial(task, allowance), work, ticket)
            except TooExpensive as found:
                work = found.work

    def check(self, job: Job) -> None:
        """Refuse a job that names a missing device or is past the limits. One check is enough: neither changes."""
        if not job.is_checked:
            self.devices.named_by(job)
            check_job(job, self.settings)
            job.is_checked = True

    async def choose_device(self, job: Job, ticket: Ticket) -> Device:
        """Return the quickest device that would take a job, which has left the choice to the server."""
        devices = self.devices
        on_cpu = devices.cpu.planned.get(job) or await self._plan(job, devices.cpu, ticket)
        if gpu := devices.gpu_worth_planning(job, on_cpu):
            on_gpu = gpu.planned.get(job) or await self._plan(job, gpu, ticket)
            if devices.is_quicker_on(gpu, job, on_gpu, on_cpu):
                return gpu
        return devices.cpu

    async def _plan(self, job: Job, device: Device, ticket: Ticket) -> PlannedJob:
        return await self.perform_unmeasured(functools.partial(device.plan, job), ticket)

    async def run(
        self, job: Job, device: Device, given: Arrays, ticket: Ticket, further_bytes: int
    ) -> tuple[Arrays, float]:
        """Run a checked job, and return its results and the seconds spent on them.

        `given` has the inputs, and an array for any output that is to be written into it. `further_bytes` is what is
        needed beside the results, to send them on.
        """
        is_cpu = device is self.devices.cpu
        if not is_cpu and self.devices.lost.is_set():
            raise DeviceLostError
        planned = device.planned.get(job) or await self._plan(job, device, ticket)
        cost = planned.cost
        if refusal := cost_refusal(job, planned, self.settings, is_gpu=not is_cpu):
            raise refusal
        kernels = await self._kernels(device, planned, ticket)
        await ticket.add_results(job.peak_bytes + further_bytes, cost.scratch_bytes, light=cost.work <= MOST_LIGHT_WORK)
        compute = functools.partial(self._compute, planned, given, kernels)
        if is_cpu and cost.work <= MOST_INLINE_WORK:
            return compute()
        device.active_jobs += 1
        device.active_work += cost.work
        try:
            return await device.workers_for(cost.work).run(compute, cost.work, ticket)
        finally:
            device.active_jobs -= 1
            device.active_work -= cost.work
            device.last_used = time.monotonic()

    async def _kernels(self, device: Device, planned: PlannedJob, ticket: Ticket) -> list[Kernel]:
        """Return a job's kernels, after compiling those that are missing.

        The job queues for the compiler with one kernel at a time, behind jobs that need fewer, and holds no worker.
        """
        cache, group = device.backend.kernels, planned.kernels
        if cache is None or group is None:
            return []
        if kernels := group.find():
            return kernels
        found = {variant: cache.find(variant) for variant in planned.cost.variants}
        missing = [variant for variant, kernel in found.items() if kernel is None]
        kernels = [kernel for kernel in found.values() if kernel is not None]
        waited_seconds = ticket.waited_seconds
        for variant in missing:
            compile = functools.partial(cache.get, variant)
            kernels.append(await self.compiler.run(compile, len(missing) * WORK_TO_COMPILE, ticket))
            ticket.waited_seconds = waited_seconds  # The job is making progress, so each kernel may wait afresh.
        return group.remember(kernels)

    def _compute(self, planned: PlannedJob, given: Arrays, _: list[Kernel]) -> tuple[Arrays, float]:
        """Run the job. Holding its kernels keeps them from being freed, and then compiled again on a worker."""
        began, scratch_bytes = time.perf_counter(), planned.cost.scratch_bytes
        # Not all scratch comes from the pool, whose idle buffers must make way for it all the same.
        with self.buffers.room_for(scratch_bytes) if scratch_bytes >= POOLED_BYTES else _NO_ROOM:
            results = planned.program.run_from_host(given)
        return results, time.perf_counter() - began
