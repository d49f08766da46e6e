"""This module holds the server's devices, and decides which one runs a job."""

import logging
import math
import threading

import opserve_kernels
from opserve_core.devices import device_name
from opserve_kernels import ArgumentError, DeviceLostError, NoSuchDeviceError
from opserve_kernels.api import BufferPool

from ..errors import StartupError
from ..settings import Settings, flag
from .cost import GPU_WORK_PER_SECOND
from .devices import Device, Gpu, PlannedJob
from .jobs import Job
from .limits import cost_refusal
from .opening import open_cpu, open_gpus

# These round figures are the estimates by which "auto" chooses. Those for a GPU have not been measured.
CPU_WORK_PER_SECOND = {"llvm": 1e9, "numpy": 5e7}  # This is for one thread.
BUS_BYTES_PER_SECOND = 20e9
GPU_ROUND_TRIP_SECONDS = 3e-4  # This is for each step.

log = logging.getLogger(__name__)


def _transfer_seconds(job: Job) -> float:
    """Estimate what a job takes on a GPU beside its kernels."""
    return GPU_ROUND_TRIP_SECONDS * len(job.steps) + job.moved_bytes / BUS_BYTES_PER_SECOND


def _kernel_work(planned: PlannedJob) -> int:
    return sum(program.cost for program in planned.programs)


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
        self._settings = settings
        self.lost = threading.Event()
        threads = opserve_kernels.get_num_threads() if settings.cpu_backend == "llvm" else 1
        self._cpu_work_per_second = CPU_WORK_PER_SECOND[settings.cpu_backend] * threads

    def named_by(self, job: Job) -> Device | None:
        """Return the device that a job asks for, or None if the server is to choose between the CPU and a GPU."""
        name = self.default if job.device == "auto" else job.device
        if name == "cpu":
            return self.cpu
        if name != "auto":
            return self._named_gpu(name)
        return None if self.gpus and not self.lost.is_set() else self.cpu

    def gpu_worth_planning(self, job: Job, on_cpu: PlannedJob) -> Gpu | None:
        """Return the least busy GPU, unless the CPU would be done before the tensors had been copied."""
        return self._named_gpu("cuda") if _transfer_seconds(job) < self._cpu_seconds(job, on_cpu) else None

    def is_quicker_on(self, gpu: Gpu, job: Job, on_gpu: PlannedJob, on_cpu: PlannedJob) -> bool:
        """Return whether a GPU would take the job, and would finish it before the CPU."""
        fits = job.moved_bytes + job.peak_bytes + on_gpu.cost.scratch_bytes < gpu.memory_bytes // 2
        has_kernels = all(program.variants for program in on_gpu.programs)
        if not (fits and has_kernels) or cost_refusal(job, on_gpu, self._settings, is_gpu=True):
            return False
        return _transfer_seconds(job) + _kernel_work(on_gpu) / GPU_WORK_PER_SECOND < self._cpu_seconds(job, on_cpu)

    def _cpu_seconds(self, job: Job, on_cpu: PlannedJob) -> float:
        """Estimate a job's time on the CPU, which is infinite if the CPU would refuse it."""
        if cost_refusal(job, on_cpu, self._settings, is_gpu=False):
            return math.inf
        return _kernel_work(on_cpu) / self._cpu_work_per_second

    def _named_gpu(self, name: str) -> Gpu:
        if matches := [gpu for gpu in self.gpus if name in ("cuda", gpu.name)]:
            return min(matches, key=lambda gpu: (gpu.active_work, gpu.active_jobs))
        present = ", ".join(["cpu", *(gpu.name for gpu in self.gpus)])
        causes = "".join(f". {fault.rstrip('.')}" for fault in self.faults)
        raise NoSuchDeviceError(f"there is no device {name}; this server has {present}{causes}", "device")

    @property
    def pins_inputs(self) -> bool:
        """Return whether bodies go into pinned memory.

        A request names its device only once it is read. The CPU is as fast on pinned memory, so a GPU is assumed.
        """
        return bool(self.gpus) and self.default != "cpu" and not self.lost.is_set()

    def mark_lost(self, error: DeviceLostError) -> None:
        if not self.lost.is_set():
            log.critical("a GPU is lost to this process, which must restart: %s", error)
            self.faults.append(f"a GPU was lost: {error}")
            self.lost.set()

    def tend_gpus(self) -> None:
        """Notice a GPU that has failed while no request was using it, and free the memory of idle ones."""
        for gpu in self.gpus:
            try:
                gpu.cuda.check()
                gpu.tend_memory()
            except DeviceLostError as error:
                self.mark_lost(error)
            except RuntimeError as error:
                log.warning("%s failed its check: %s", gpu.name, error)
