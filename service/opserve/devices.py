"""The devices that this server has, their workers, and which one runs a job."""

import logging
import threading
from concurrent.futures import ThreadPoolExecutor
from typing import TYPE_CHECKING, Any

import opserve_kernels
from opserve_kernels import ArgumentError, DeviceLostError, NoSuchDeviceError
from opserve_kernels.backend import Backend
from opserve_kernels.buffers import BufferPool
from opserve_kernels.devices import device_name
from opserve_kernels.numpy_backend import NumpyBackend

from .errors import StartupError
from .jobs import Job
from .settings import Settings, flag

if TYPE_CHECKING:
    from opserve_kernels.cuda.backend import CudaBackend

# Round figures behind "auto". A GPU's kernel is nearly free beside its copies, so only those are counted.
TAPS_PER_SECOND = {"numba": 4e9, "numpy": 5e7}  # of one thread
BUS_BYTES_PER_SECOND = 20e9
GPU_ROUND_TRIP_SECONDS = 3e-4

log = logging.getLogger(__name__)


def _started_lane(workers: int, name: str) -> ThreadPoolExecutor:
    """Its threads start now: later, with memory short, starting one could fail."""
    lane, all_started = ThreadPoolExecutor(workers, name), threading.Barrier(workers)
    for _ in range(workers):
        lane.submit(all_started.wait)
    return lane


class Device:
    def __init__(self, backend: Backend, workers: int, facts: dict[str, Any]) -> None:
        self.name, self.backend, self.facts = backend.device, backend, facts
        # Two lanes, so that a light job never waits for a worker behind heavy ones.
        self._lanes = [_started_lane(workers, f"opserve-{self.name}-{kind}") for kind in ("heavy", "light")]
        self.jobs = self.work = 0  # given to it and not finished

    def lane(self, light: bool) -> ThreadPoolExecutor:
        return self._lanes[light]

    def close(self) -> None:
        for lane in self._lanes:
            lane.shutdown(wait=False, cancel_futures=True)

    @property
    def compiled(self) -> int:
        kernels = getattr(self.backend, "kernels", None)
        return 0 if kernels is None else int(kernels.compiled)

    def describe(self) -> dict[str, Any]:
        return {"device": self.name, **self.facts, "active_requests": self.jobs, "compiled_kernels": self.compiled}


class Gpu(Device):
    def __init__(self, backend: "CudaBackend", index: int, name: str, memory_bytes: int) -> None:
        # Each worker has its own stream, so one request's copies overlap another's.
        super().__init__(backend, 2, {"index": index, "name": name, "backend": "cuda"})
        self.cuda, self.memory_bytes = backend, memory_bytes

    def describe(self) -> dict[str, Any]:
        return super().describe() | {"memory_bytes": self.memory_bytes, "memory_used_bytes": self.cuda.memory_in_use()}


def _open_cpu(settings: Settings, pool: BufferPool) -> Device:
    if settings.threads:
        opserve_kernels.set_num_threads(settings.threads)
    backend: Backend = NumpyBackend(pool)
    if settings.cpu_backend == "numba":
        from opserve_kernels.cpu.backend import NumbaBackend

        backend = NumbaBackend(background=True, max_tiles=settings.max_kernels, buffers=pool)
        backend.warm()
    threads = opserve_kernels.get_num_threads()
    workers = min(max(2, threads // 2), 16)
    facts = {"index": -1, "name": "CPU", "backend": settings.cpu_backend, "threads": threads}
    return Device(backend, workers, facts)


def _open_gpus(settings: Settings) -> tuple[list[Gpu], list[str]]:
    """The GPUs that work, and why any others do not."""
    from opserve_kernels.cuda.discovery import discover

    found = discover()
    gpus, problems = [], list(found.problems)
    for gpu in found.gpus:
        try:
            from opserve_kernels.cuda.backend import CudaBackend

            backend = CudaBackend(gpu.index, background=True, max_tiles=settings.max_kernels)
            backend.warm()
            gpus.append(Gpu(backend, gpu.index, gpu.name, gpu.memory_bytes))
        except Exception as error:
            problems.append(f"cuda:{gpu.index} failed its first kernels: {type(error).__name__}: {error}")
    for problem in problems:
        log.log(logging.WARNING if found.installed else logging.INFO, "GPU not usable: %s", problem)
    return gpus, problems


class Devices:
    def __init__(self, settings: Settings, pool: BufferPool) -> None:
        """Find and warm every device. This takes seconds."""
        try:
            self.default = device_name(settings.default_device)
            self.gpus, self.problems = _open_gpus(settings)
            if self.default.startswith("cuda"):
                self._named_gpu(self.default)
        except ArgumentError as error:
            raise StartupError(f"{flag('default_device')}: {error}") from None
        self.cpu = _open_cpu(settings, pool)
        self.all = [self.cpu, *self.gpus]
        self.lost = threading.Event()
        self.pool = pool
        threads = opserve_kernels.get_num_threads() if settings.cpu_backend == "numba" else 1
        self._cpu_taps_per_second = TAPS_PER_SECOND[settings.cpu_backend] * threads

    def choose(self, job: Job) -> Device:
        name = self.default if job.device == "auto" else job.device
        if name == "cpu":
            return self.cpu
        if name != "auto":
            return self._named_gpu(name)
        if not self.gpus or self.lost.is_set():
            return self.cpu
        gpu = self._named_gpu("cuda")
        copies = GPU_ROUND_TRIP_SECONDS + job.moved_bytes / BUS_BYTES_PER_SECOND
        fits = job.moved_bytes + job.peak_bytes < gpu.memory_bytes // 2
        return gpu if fits and copies < job.work / self._cpu_taps_per_second else self.cpu

    def _named_gpu(self, name: str) -> Gpu:
        if matches := [gpu for gpu in self.gpus if name in ("cuda", gpu.name)]:
            return min(matches, key=lambda gpu: gpu.work)
        present = ", ".join(["cpu", *(gpu.name for gpu in self.gpus)])
        causes = "".join(f". {problem.rstrip('.')}" for problem in self.problems)
        raise NoSuchDeviceError(f"there is no device {name}; this server has {present}{causes}", "device")

    @property
    def pins_bodies(self) -> bool:
        """A body names its device only once it is read. The CPU is as fast on pinned memory, so assume a GPU."""
        return bool(self.gpus) and self.default != "cpu" and not self.lost.is_set()

    def mark_lost(self, error: DeviceLostError) -> None:
        if not self.lost.is_set():
            log.critical("a GPU is lost to this process, which must restart: %s", error)
            self.problems.append(f"a GPU was lost: {error}")
            self.lost.set()

    def check(self) -> None:
        """Notice a GPU that has failed while no request was using it."""
        for gpu in self.gpus:
            try:
                gpu.cuda.check()
            except DeviceLostError as error:
                self.mark_lost(error)

    def close(self) -> None:
        for device in self.all:
            device.close()
