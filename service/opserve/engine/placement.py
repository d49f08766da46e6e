"""The devices that this server has, and which one runs a job."""

import logging
import math
import threading

import opserve_kernels
from opserve_core.devices import device_name
from opserve_core.operators.problem import Problem
from opserve_kernels import ArgumentError, DeviceLostError, NoSuchDeviceError
from opserve_kernels.api import MOST_SCANNED_TAPS, BufferPool

from ..errors import StartupError
from ..settings import Settings, flag
from .devices import Device, Gpu
from .jobs import Job
from .opening import open_cpu, open_gpus

# Round figures behind "auto".
CPU_WORK_PER_SECOND = {"llvm": 1e9, "numpy": 5e7}  # of one thread
BUS_BYTES_PER_SECOND = 20e9
GPU_ROUND_TRIP_SECONDS = 3e-4
GPU_THREAD_TAPS_PER_SECOND = 2e7

log = logging.getLogger(__name__)


def _scanned_by_one_thread(problem: Problem) -> int:
    if problem.footprint is not None:
        return problem.taps_per_window
    taps = math.prod(min(axis.most_taps, axis.size) for axis in problem.axes)
    return min(taps, MOST_SCANNED_TAPS * taps.bit_length()) if problem.is_separable else taps


def _gpu_seconds(job: Job) -> float:
    """Beside its copies a GPU's kernels are nearly free, except for what one thread does alone."""
    scanned = sum(map(_scanned_by_one_thread, job.problems))
    return GPU_ROUND_TRIP_SECONDS + job.moved_bytes / BUS_BYTES_PER_SECOND + scanned / GPU_THREAD_TAPS_PER_SECOND


class Devices:
    def __init__(self, settings: Settings, buffers: BufferPool) -> None:
        """Find and warm every device. This takes seconds."""
        try:
            self.default = device_name(settings.default_device)
            self.gpus, self.faults = open_gpus(settings, buffers)
            if self.default.startswith("cuda"):
                self._named_gpu(self.default)
        except ArgumentError as error:
            raise StartupError(f"{flag('default_device')}: {error}") from None
        self.cpu = open_cpu(settings, buffers)
        self.all = [self.cpu, *self.gpus]
        self.lost = threading.Event()
        threads = opserve_kernels.get_num_threads() if settings.cpu_backend == "llvm" else 1
        self._cpu_work_per_second = CPU_WORK_PER_SECOND[settings.cpu_backend] * threads

    def named_by(self, job: Job) -> Device | None:
        """None if the choice is left to `quickest`."""
        name = self.default if job.device == "auto" else job.device
        if name == "cpu":
            return self.cpu
        if name != "auto":
            return self._named_gpu(name)
        return None if self.gpus and not self.lost.is_set() else self.cpu

    def quickest(self, job: Job, cpu_work: int) -> Device:
        gpu = self._named_gpu("cuda")
        fits = job.moved_bytes + job.peak_bytes < gpu.memory_bytes // 2
        return gpu if fits and _gpu_seconds(job) < cpu_work / self._cpu_work_per_second else self.cpu

    def _named_gpu(self, name: str) -> Gpu:
        if matches := [gpu for gpu in self.gpus if name in ("cuda", gpu.name)]:
            return min(matches, key=lambda gpu: (gpu.active_work, gpu.active_jobs))
        present = ", ".join(["cpu", *(gpu.name for gpu in self.gpus)])
        causes = "".join(f". {fault.rstrip('.')}" for fault in self.faults)
        raise NoSuchDeviceError(f"there is no device {name}; this server has {present}{causes}", "device")

    @property
    def pins_inputs(self) -> bool:
        """A request names its device only once it is read. The CPU is as fast on pinned memory, so assume a GPU."""
        return bool(self.gpus) and self.default != "cpu" and not self.lost.is_set()

    def mark_lost(self, error: DeviceLostError) -> None:
        if not self.lost.is_set():
            log.critical("a GPU is lost to this process, which must restart: %s", error)
            self.faults.append(f"a GPU was lost: {error}")
            self.lost.set()

    def tend_gpus(self) -> None:
        """Notice one that has failed while no request was using it, and free the memory of idle ones."""
        for gpu in self.gpus:
            try:
                gpu.cuda.check()
                gpu.free_idle_memory()
            except DeviceLostError as error:
                self.mark_lost(error)
            except RuntimeError as error:
                log.warning("%s failed its check: %s", gpu.name, error)
