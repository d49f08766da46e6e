"""This module finds the devices, and compiles their commonest kernels before the first request."""

import asyncio
import logging
from collections.abc import Callable

import opserve_kernels
from opserve_core.arrays.specs import TensorSpec
from opserve_core.operators.depthwise_conv import DepthwiseConv
from opserve_core.operators.extremes import MaxPool
from opserve_core.operators.max_unpool import MaxUnpool
from opserve_core.operators.problem import Problem
from opserve_kernels.api import Backend, BufferPool, CudaBackend, NumpyBackend, cpu_backend, discover

from ..settings import Settings
from .devices import Device, Gpu

log = logging.getLogger(__name__)


def _common_problems(side: int) -> list[Problem]:
    images, weight = TensorSpec((2, 2, side, side)), TensorSpec((2, 1, 3, 3))
    calls = [
        *(MaxPool(images, 3, 2, 1, return_indices=wanted) for wanted in (False, True)),
        *(MaxPool(images, 2, return_indices=wanted) for wanted in (False, True)),
        MaxUnpool(images, TensorSpec(images.shape, "int64"), 2),
        DepthwiseConv(images, weight, padding=1),
    ]
    return [call.problem(rank=2) for call in calls]


def _warm(backend: Backend) -> None:
    if backend.kernels is not None:
        # The small problems need general kernels, and the large ones tiles.
        for problem in (*_common_problems(side=4), *_common_problems(side=112)):
            for variant in backend.prepare(problem).variants:
                backend.kernels.get(variant)


def off_the_event_loop(free: Callable[[], None]) -> None:
    """Call a function that may wait for a GPU: at once, unless this thread runs the event loop."""
    try:
        loop = asyncio.get_running_loop()
    except RuntimeError:
        free()
    else:  # A finalizer may interrupt anything, so it must not take the executor's lock itself.
        loop.call_soon_threadsafe(loop.run_in_executor, None, free)


def open_cpu(settings: Settings, buffers: BufferPool) -> Device:
    if settings.threads:
        opserve_kernels.set_num_threads(settings.threads)
    backend: Backend = NumpyBackend(buffers)
    if settings.cpu_backend == "llvm":
        backend = cpu_backend(max_kernels=settings.max_kernels, buffers=buffers)
    _warm(backend)
    threads = opserve_kernels.get_num_threads()
    workers = min(max(2, threads // 2), 16)
    return Device(backend, workers, {"index": -1, "name": "CPU", "backend": settings.cpu_backend, "threads": threads})


def open_gpus(settings: Settings, buffers: BufferPool) -> tuple[list[Gpu], list[str]]:
    """Return the GPUs that work, and the reasons why any others do not."""
    found = discover()
    gpus, faults = [], list(found.problems)
    for gpu in found.gpus:
        try:
            backend = CudaBackend(
                gpu.index,
                owns_threads=True,
                max_kernels=settings.max_kernels,
                buffers=buffers,
                release=off_the_event_loop,
            )
            _warm(backend)
            gpus.append(Gpu(backend, gpu.index, gpu.name, gpu.memory_bytes))
        except Exception as error:
            faults.append(f"cuda:{gpu.index} failed its first kernels: {type(error).__name__}: {error}")
    for fault in faults:
        log.log(logging.WARNING if found.installed else logging.INFO, "GPU not usable: %s", fault)
    return gpus, faults
