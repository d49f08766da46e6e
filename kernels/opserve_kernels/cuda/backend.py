"""The GPU back end: CUDA C++ kernels, compiled by NVRTC and launched through CuPy."""

import math
import threading
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, nullcontext
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from .. import problems
from ..backend import Launch
from ..compiler import KernelCache
from ..errors import DeviceLostError
from ..index_check import refuse_indices
from ..problems import Problem
from ..tensors import Array, TensorSpec
from .calls import THREADS, KernelCall
from .library import OUT_OF_MEMORY, STICKY_ERRORS, cupy_for, status_of
from .memory import DeviceMemory
from .schedules import FLAG, Schedule
from .source import Variant, compile_variant
from .tiles import ACCESS_BYTES


class Kernel(NamedTuple):
    variant: Variant
    function: Any

    def launch(self, call: KernelCall, addresses: Mapping[str, int]) -> None:
        self.function(call.blocks, (THREADS,), (call.argument(addresses),))


def _aligned_schedule(problem: Problem) -> Schedule:
    return Schedule(problem, dict.fromkeys([*problem.inputs, *problem.outputs], ACCESS_BYTES))


class CudaBackend:
    """One GPU. With `background`, as in a service, each thread has its own stream and never waits for a tile to
    compile. Without it, work joins the caller's current stream, as CuPy's own does.
    """

    def __init__(self, index: int, *, background: bool = False, max_tiles: int = 1024) -> None:
        self.device = f"cuda:{index}"
        self.kernels: KernelCache[Variant, Kernel] = KernelCache(self._build, max_tiles)
        self._cupy, self._index, self._background = cupy_for(index), index, background
        self._memory = DeviceMemory(self._cupy, index)
        self._streams = threading.local()
        self._lost: str | None = None

    @contextmanager
    def activate(self) -> Iterator[None]:
        with self._on_device(), self._stream("work") if self._background else nullcontext():
            yield

    def check(self) -> None:
        """Raise `DeviceLostError` if the context is poisoned. It does not wait for running work."""
        with self._on_device():
            self._stream("idle").synchronize()

    def warm(self) -> None:
        """Compile the commonest float32 kernels now, and the general ones behind them."""
        input, weight = TensorSpec((2, 2, 16, 16)), TensorSpec((2, 1, 3, 3))
        common = [problems.max_unpool(2, input, TensorSpec(input.shape, "int64"), 2)]
        for indices in (False, True):
            common += [problems.max_pool(2, input, k, 2, (k - 1) // 2, return_indices=indices) for k in (2, 3)]
        common += [problems.depthwise_conv(2, input, weight, None, stride, 1) for stride in (1, 2)]
        for schedule in map(_aligned_schedule, common):
            for general, tile in schedule.steps:
                self.kernels.choose(None, general.variant, wait=True)
                if fast := tile or next(iter(schedule.shortcuts), None):
                    self.kernels.choose(fast.variant, general.variant, wait=True)

    def prepare(self, problem: Problem) -> Launch:
        return _Launch(self, problem)

    def scratch_bytes(self, problem: Problem) -> int:
        # Indices come to the host when a refusal has to be worded.
        indices = problem.inputs["indices"].nbytes if "indices" in problem.inputs else 0
        return indices + sum(spec.nbytes for spec in _aligned_schedule(problem).scratch.values())

    def memory_in_use(self) -> int:
        """Bytes of live arrays on the device."""
        with self._cupy.cuda.Device(self._index):
            return int(self._cupy.get_default_memory_pool().used_bytes())

    def host_buffer(self, nbytes: int) -> NDArray[np.uint8]:
        """Host memory that `upload` sends without a staging copy, while the pinned pool has room."""
        with self._on_device():
            return self._memory.pinned.take(nbytes)

    def empty(self, spec: TensorSpec) -> Array:
        return self._memory.empty(spec)

    def zeros(self, spec: TensorSpec) -> Array:
        return self._memory.zeros(spec)

    def upload(self, array: NDArray[Any]) -> Array:
        return self._memory.upload(array)

    def download(self, array: Array) -> NDArray[Any]:
        return self._memory.download(array)

    def kernel_for(self, tile: KernelCall | None, general: KernelCall) -> Kernel:
        """The tile's kernel if it can be had, else the general one, which is waited for if need be."""
        kernel = self.kernels.choose(tile.variant if tile else None, general.variant, wait=not self._background)
        kernel = kernel or self.kernels.choose(None, general.variant, wait=True)
        assert kernel is not None
        return kernel

    def _build(self, variant: Variant) -> Kernel:
        with self._on_device():
            module = self._cupy.cuda.Module()
            module.load(compile_variant(self._cupy, variant))
            return Kernel(variant, module.get_function("run"))

    def _stream(self, purpose: str) -> Any:
        # Long-lived, because CuPy's pool keeps a free list for each stream.
        streams = vars(self._streams)
        if purpose not in streams:
            streams[purpose] = self._cupy.cuda.Stream(non_blocking=True)
        return streams[purpose]

    @contextmanager
    def _on_device(self) -> Iterator[None]:
        if self._lost:
            raise DeviceLostError(self._lost)
        try:
            with self._cupy.cuda.Device(self._index):
                yield
        except (self._cupy.cuda.memory.OutOfMemoryError, RuntimeError) as error:
            if status_of(error) in STICKY_ERRORS:
                self._lost = f"{self.device} is lost until the process restarts: {error}"
                raise DeviceLostError(self._lost) from error
            if isinstance(error, RuntimeError) and status_of(error) != OUT_OF_MEMORY:
                raise
            with self._cupy.cuda.Device(self._index):
                self._cupy.get_default_memory_pool().free_all_blocks()
            raise MemoryError(f"{self.device} is out of memory: {error}") from None


class _Launch:
    def __init__(self, backend: CudaBackend, problem: Problem) -> None:
        self._backend, self._problem = backend, problem
        self._names = (*problem.inputs, *problem.outputs)
        self._schedules = {(ACCESS_BYTES,) * len(self._names): _aligned_schedule(problem)}
        self._first_shortcut = 0  # the one that last worked; it changes the speed, never the result

    def __call__(self, tensors: Mapping[str, Array]) -> None:
        addresses = {name: tensors[name].data.ptr for name in self._names}
        alignments = tuple(math.gcd(address, ACCESS_BYTES) for address in addresses.values())
        if alignments not in self._schedules:
            self._schedules[alignments] = Schedule(self._problem, dict(zip(self._names, alignments, strict=True)))
        schedule = self._schedules[alignments]
        if "indices" not in self._problem.inputs:
            self._run_steps(schedule, addresses)
        elif not self._take_shortcut(schedule, addresses):
            flag = self._backend.zeros(FLAG.spec)
            self._run_steps(schedule, addresses | {FLAG.name: flag.data.ptr})
            if self._backend.download(flag).item():
                refuse_indices(self._problem, self._backend.download(tensors["indices"]))

    def _take_shortcut(self, schedule: Schedule, addresses: dict[str, int]) -> bool:
        for at in range(self._first_shortcut, len(schedule.shortcuts)):
            call = schedule.shortcuts[at]
            kernel = self._backend.kernel_for(call, schedule.steps[0].general)
            if kernel.variant != call.variant:
                return False
            flag = self._backend.zeros(FLAG.spec)
            kernel.launch(call, addresses | {FLAG.name: flag.data.ptr})
            if not self._backend.download(flag).item():
                self._first_shortcut = at
                return True
        return False

    def _run_steps(self, schedule: Schedule, addresses: dict[str, int]) -> None:
        # Scratch may be dropped while kernels still use it: the pool hands it only to later work on this stream.
        scratch = {
            name: self._backend.zeros(spec) if name in schedule.zeroed else self._backend.empty(spec)
            for name, spec in schedule.scratch.items()
        }
        addresses = addresses | {name: array.data.ptr for name, array in scratch.items()}
        for general, tile in schedule.steps:
            kernel = self._backend.kernel_for(tile, general)
            kernel.launch(tile if tile and kernel.variant == tile.variant else general, addresses)
