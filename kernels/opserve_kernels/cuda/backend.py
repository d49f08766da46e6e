"""This is the GPU back end. Its kernels are CUDA C++, compiled by NVRTC and launched through CuPy."""

import contextlib
import math
import operator
import threading
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from opserve_core.arrays.specs import Array
from opserve_core.operators.problem import Family, Problem
from opserve_kernels.lowering.gaussians import prepare_as_convolutions
from opserve_kernels.reference.arithmetic import refuse_nan
from opserve_kernels.reference.backend import prepare_reference
from opserve_kernels.reference.index_check import refuse_indices
from opserve_kernels.runtime.backend import Program
from opserve_kernels.runtime.buffers import BufferPool, host_buffers
from opserve_kernels.runtime.errors import DeviceLostError
from opserve_kernels.runtime.kernel_cache import DEFAULT_MAX_KERNELS, LEAST_TAPS_TO_SPECIALISE, Kernel, KernelCache

from .choose import choose, has_kernels
from .cost import nanoseconds
from .launches import BLOCK_THREADS, Launch
from .library import OUT_OF_MEMORY, STICKY_ERRORS, cupy_for, one_line, status_of
from .memory import DeviceMemory, Release
from .schedule import FLAG, LaunchSchedule
from .source import compile_variant
from .tiles import ACCESS_BYTES
from .variants import CudaVariant

# CUDA's list of fatal errors grows, so a device that fails this many checks running is lost whatever the error.
MOST_FAILED_CHECKS = 3


class CudaBackend(DeviceMemory):
    """This back end runs problems on one GPU.

    With `owns_threads`, as in a service, each thread gets a stream of its own and stays on this GPU afterwards.
    Without it, work joins the caller's current stream, as CuPy's own does, and the caller's device is restored.
    `release` is given each function that frees pinned memory, which may wait for the GPU, and decides where it runs.
    Tests name an `algorithm`, which then runs wherever it applies.
    """

    def __init__(
        self,
        index: int,
        *,
        owns_threads: bool = False,
        max_kernels: int = DEFAULT_MAX_KERNELS,
        least_taps: int = LEAST_TAPS_TO_SPECIALISE,
        buffers: BufferPool = host_buffers,
        algorithm: str | None = None,
        release: Release = operator.call,
    ) -> None:
        super().__init__(cupy_for(index), buffers, release)
        self.device, self.algorithm = f"cuda:{index}", algorithm
        self.kernels = KernelCache(self._build, max_kernels, least_taps)
        self._index, self._owns_threads = index, owns_threads
        self._streams = threading.local()
        self._lost: str | None = None
        self._failed_checks = 0

    @contextlib.contextmanager
    def activate(self) -> Iterator[None]:
        with self._on_device(), self._stream("work") if self._owns_threads else contextlib.nullcontext():
            yield

    def check(self) -> None:
        """Raise `DeviceLostError` if the context is poisoned. It does not wait for running work."""
        try:
            with self._on_device():
                self._stream("idle").synchronize()
            self._failed_checks = 0
        except RuntimeError as error:
            self._failed_checks += 1
            if self._lost or self._failed_checks < MOST_FAILED_CHECKS:
                raise
            raise self._lose(error) from error

    def finish_launches(self) -> None:
        """In a service, wait for this thread's kernels. Otherwise all of a job would be queued before it could stop."""
        if self._owns_threads:
            self._cupy.cuda.get_current_stream().synchronize()

    def prepare(self, problem: Problem) -> Program:
        if problem.family is Family.GAUSSIAN:
            return prepare_as_convolutions(problem, self)
        if not has_kernels(problem):
            return self._prepare_on_host(problem)
        runner = _Runner(self, problem)
        schedule = runner.aligned_schedule
        # Indices come to the host when a refusal has to be worded.
        indices = problem.inputs["indices"].nbytes if "indices" in problem.inputs else 0
        scratch_bytes = indices + sum(spec.nbytes for spec in schedule.scratch.values())
        return Program(runner, nanoseconds(schedule), scratch_bytes, [launch.variant for launch in schedule.launches])

    def _prepare_on_host(self, problem: Problem) -> Program:
        """Return a program that runs the reference on the host, for an operator that has no CUDA kernels."""
        reference = prepare_reference(problem)

        def run(tensors: Mapping[str, Array]) -> None:
            inputs = {name: self.download(tensors[name]) for name in problem.inputs}
            results = {name: np.empty(spec.shape, spec.dtype) for name, spec in problem.outputs.items()}
            reference.run(inputs | results)
            for name, result in results.items():
                tensors[name][...] = self.upload(result)

        copied_bytes = sum(spec.nbytes for spec in problem.inputs.values()) + problem.output_bytes
        return Program(run, reference.cost, reference.scratch_bytes + copied_bytes)

    def memory_held(self) -> int:
        """Return the bytes of the live arrays on the device, and of the blocks that CuPy keeps for reuse."""
        with self._as_current_device():
            return int(self._cupy.get_default_memory_pool().total_bytes())

    def free_idle_memory(self) -> None:
        with self._as_current_device():
            self._cupy.get_default_memory_pool().free_all_blocks()

    def host_buffer(self, nbytes: int) -> NDArray[np.uint8]:
        """Return host memory that `upload` sends without a staging copy, while the pool has room."""
        with self._on_device():
            return self.pinned(nbytes)

    def _build(self, variant: CudaVariant) -> Kernel:
        with self._on_device():
            modules = [self._cupy.cuda.Module()]
            modules[0].load(compile_variant(self._cupy, variant))
            function = modules[0].get_function("run")

        def free() -> None:
            with self._on_device():
                self._cupy.cuda.runtime.deviceSynchronize()  # A launch outlasts the call that made it.
                modules.clear()  # CuPy unloads a module with its last reference.

        return Kernel(function, free)

    def _stream(self, purpose: str) -> Any:
        # Streams are kept, because CuPy's pool has a free list for each one.
        streams = vars(self._streams)
        if purpose not in streams:
            streams[purpose] = self._cupy.cuda.Stream(non_blocking=True)
        return streams[purpose]

    @contextlib.contextmanager
    def _as_current_device(self) -> Iterator[None]:
        # CuPy's `with Device` would go back to a thread's default of GPU 0, which opens a context there or fails.
        runtime = self._cupy.cuda.runtime
        callers = self._index if self._owns_threads else runtime.getDevice()
        runtime.setDevice(self._index)
        try:
            yield
        finally:
            if callers != self._index:
                with contextlib.suppress(RuntimeError):  # A fault of the caller's GPU must not fail this call.
                    runtime.setDevice(callers)

    @contextlib.contextmanager
    def _on_device(self) -> Iterator[None]:
        if self._lost:
            raise DeviceLostError(self._lost)
        try:
            with self._as_current_device():
                yield
        except (self._cupy.cuda.memory.OutOfMemoryError, RuntimeError) as error:
            if status_of(error) in STICKY_ERRORS:
                raise self._lose(error) from error
            if isinstance(error, RuntimeError) and status_of(error) != OUT_OF_MEMORY:
                raise
            self.free_idle_memory()
            raise MemoryError(f"{self.device} is out of memory: {error}") from None

    def _lose(self, cause: Exception) -> DeviceLostError:
        self._lost = f"{self.device} is lost until the process restarts: {one_line(cause)}"
        return DeviceLostError(self._lost)


class _Runner:
    def __init__(self, backend: CudaBackend, problem: Problem) -> None:
        self._backend, self._problem = backend, problem
        self._names = (*problem.inputs, *problem.outputs)
        self._schedules: dict[tuple[int, ...], LaunchSchedule] = {}
        self.aligned_schedule = self._schedule_for((ACCESS_BYTES,) * len(self._names))
        self._first_shortcut = 0  # This is the shortcut that last worked. It changes the speed, never the result.

    def __call__(self, tensors: Mapping[str, Array]) -> None:
        schedule = self._schedule_for(tuple(math.gcd(tensors[name].data.ptr, ACCESS_BYTES) for name in self._names))
        for at in range(self._first_shortcut, len(schedule.shortcuts)):
            if self._run([schedule.shortcuts[at]], tensors):
                self._first_shortcut = at
                return
        # Scratch may be dropped while kernels still use it: the pool hands it only to later work on this stream.
        scratch = {
            name: self._backend.zeros(spec) if name in schedule.zeroed else self._backend.empty(spec)
            for name, spec in schedule.scratch.items()
        }
        scratch |= {name: self._backend.upload(table) for name, table in schedule.tables.items()}
        if not self._run(schedule.steps, {**tensors, **scratch}):
            if self._problem.refuses_nan:
                refuse_nan(self._problem)
            refuse_indices(self._problem, self._backend.download(tensors["indices"]))

    def _schedule_for(self, alignments: tuple[int, ...]) -> LaunchSchedule:
        if alignments not in self._schedules:
            specialise = self._backend.kernels.specialises(self._problem.taps)
            named = dict(zip(self._names, alignments, strict=True))
            self._schedules[alignments] = choose(self._problem, named, specialise, self._backend.algorithm)
        return self._schedules[alignments]

    def _run(self, launches: Sequence[Launch], tensors: Mapping[str, Array]) -> bool:
        """Launch the kernels, and return whether every index found its place and no NaN was refused."""
        may_refuse = "indices" in self._problem.inputs or self._problem.refuses_nan
        flags = {FLAG.name: self._backend.zeros(FLAG.spec)} if may_refuse else {}
        addresses = {name: array.data.ptr for name, array in {**tensors, **flags}.items()}
        for launch in launches:
            kernel = self._backend.kernels.get(launch.variant)
            kernel.function(launch.blocks, (BLOCK_THREADS,), (launch.argument(addresses),))
        self._backend.finish_launches()
        return not flags or not self._backend.download(flags[FLAG.name]).item()
