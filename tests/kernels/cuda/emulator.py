"""A stand-in for the `cupy` module that runs the real kernel text on the CPU, compiled by g++.

Everything above CuPy is the production code. The stand-in is stricter than a GPU:
- each access is checked for alignment, and against the allocation that its tensor lies in;
- signed arithmetic must not overflow;
- new memory is dirty, and blocks and threads run in another order at each launch;
- work on a stream happens only when something waits for it, so a missing wait gives a wrong answer.
"""

import contextlib
import ctypes
import fcntl
import hashlib
import itertools
import math
import mmap
import os
import subprocess
import sys
import threading
import types
import weakref
from importlib.machinery import ModuleSpec
from pathlib import Path

import numpy as np

from opserve_kernels.cuda.backend import CudaBackend
from opserve_kernels.runtime.buffers import BufferPool
from tests.programs import require

HERE = Path(__file__).parent
# Most kernels run once on a few cells, so the flags ask g++ for as little work as it can do.
COMPILE = (
    "g++ -std=c++17 -O0 -pipe -shared -fPIC -nostdlib -nostdinc -fno-exceptions -fno-gnu-unique -fvisibility=hidden "
    "-fno-asynchronous-unwind-tables -fno-use-linker-plugin -fno-weak -fsanitize=signed-integer-overflow -xc++ - -lgcc"
)
SPARSE_BYTES = 1 << 28  # larger allocations are left untouched, so they cost nothing
MAP_NORESERVE = 0x4000
HOST_TO_DEVICE, DEVICE_TO_HOST = 1, 2


class CUDARuntimeError(RuntimeError):
    def __init__(self, status):
        super().__init__(f"CUDA error {status}")
        self.status = status


class OutOfMemoryError(MemoryError):
    pass


def library_folder():
    named = os.environ.get("OPSERVE_CACHE_DIR")
    folder = (Path(named) if named and named != "off" else HERE.parents[1] / ".pytest_cache") / "emulated-kernels"
    folder.parent.mkdir(0o700, parents=True, exist_ok=True)
    folder.mkdir(0o700, exist_ok=True)
    return folder


def compile_with_gxx(source, options=(), arch=None, cache_in_memory=False):
    text = "\n".join([(HERE / "harness.hpp").read_text(), source, (HERE / "launcher.hpp").read_text()])
    library = library_folder() / f"{hashlib.sha256((COMPILE + text).encode()).hexdigest()}.so"
    with library.with_suffix(".lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)  # another process that wants this text waits, and finds it built
        if not library.exists():
            temporary = library.with_suffix(".temporary")
            built = subprocess.run([*COMPILE.split(), "-o", temporary], input=text, text=True, capture_output=True)
            assert built.returncode == 0, built.stderr
            temporary.replace(library)
    return bytes(library), None


class Memory:
    def __init__(self, size, device=None):
        self.size, self.device = size, device
        self.pages = mmap.mmap(-1, max(size, 1), mmap.MAP_PRIVATE | MAP_NORESERVE)
        self.ptr = np.frombuffer(self.pages, np.uint8).ctypes.data
        if size < SPARSE_BYTES:
            ctypes.memset(self.ptr, 0x5A, size)

    def holds(self, address, size):
        return self.ptr <= address and address + size <= self.ptr + self.size


class MemoryPointer:
    def __init__(self, memory, offset=0):
        self.mem, self.ptr = memory, memory.ptr + offset

    def __add__(self, offset):
        return MemoryPointer(self.mem, self.ptr - self.mem.ptr + offset)


class PinnedMemoryPointer(bytearray):
    """The real one is a buffer that is not an array, too."""

    def __init__(self, memory, offset):
        super().__init__(memory.size)
        self.mem, self.ptr = memory, np.frombuffer(self, np.uint8).ctypes.data
        memory.ptr = self.ptr


class Array:
    __cuda_array_interface__ = None

    def __init__(self, shape, dtype, memptr, strides):
        self.shape, self.dtype, self.data, self.strides = shape, np.dtype(dtype), memptr, strides
        self.itemsize, self.size, self.ndim = self.dtype.itemsize, math.prod(shape), len(shape)
        self.device = types.SimpleNamespace(id=memptr.mem.device)

    def peek(self):
        """The device's memory as it is now, without waiting for any stream."""
        return np.ndarray(self.shape, self.dtype, self.data.mem.pages, self.data.ptr - self.data.mem.ptr, self.strides)

    def _viewed(self, view):
        return type(self)(view.shape, view.dtype, self.data + (view.ctypes.data - self.data.ptr), view.strides)

    def transpose(self, order):
        return self._viewed(self.peek().transpose(order))

    def view(self, dtype):
        return self._viewed(self.peek().view(dtype))

    def reshape(self, shape):
        return self._viewed(self.peek().reshape(shape, copy=False))

    def __getitem__(self, key):
        return self._viewed(self.peek()[key])

    def __setitem__(self, key, value):
        self.gpu.stream.queue.append(lambda: self.peek().__setitem__(key, value.peek() if value else value))


class Stream:
    def __init__(self, gpu, non_blocking=False):
        self.gpu, self.queue, self.ptr, self.non_blocking = gpu, [], id(self), non_blocking

    def __enter__(self):
        self.gpu.thread.streams.append(self)
        return self

    def __exit__(self, *error):
        self.gpu.thread.streams.pop()

    def synchronize(self):
        queue, self.queue = self.queue, []
        for work in queue:
            self.gpu.raise_if_poisoned()
            work()
        self.gpu.raise_if_poisoned()


class ThreadState(threading.local):
    def __init__(self, gpu):
        self.streams, self.device = [Stream(gpu)], 0


class EmulatedGpu:
    """Holds the state that tests read and the faults that they inject. `module` is what the product sees."""

    def __init__(self, count=1):
        require("g++")
        self.count, self.memory_bytes, self.pinnable_bytes = count, 1 << 44, 1 << 44
        self.poison = 0  # a sticky error's number
        self.unusable, self.opened = set(), set()  # GPUs: those that refuse a context, and those that have one
        self.modules = weakref.WeakSet()  # the loaded ones
        self.select_blocks = np.arange  # of a grid this large, the ones to run
        self.launches, self.copies, self.pins, self.pool_releases = [], [], 0, 0
        self.allocations, self.pinned = weakref.WeakValueDictionary(), weakref.WeakValueDictionary()
        self.thread, self._orders, self._keys = ThreadState(self), np.random.default_rng(0), itertools.count()

        names = types.SimpleNamespace
        runtime = names(
            getDeviceCount=lambda: self.count,
            getDeviceProperties=lambda index: {"name": b"Emulated GPU", "totalGlobalMem": self.memory_bytes},
            getDevice=lambda: self.thread.device,
            setDevice=self._set_device,
            deviceSynchronize=lambda: self.stream.synchronize(),
            memcpyAsync=self._copy,
            memsetAsync=self._fill,
            memcpyHostToDevice=HOST_TO_DEVICE,
            memcpyDeviceToHost=DEVICE_TO_HOST,
            hostAllocPortable=1,
        )
        self.module = types.ModuleType("cupy")
        self.module.__spec__ = ModuleSpec("cupy", None)
        self.module.ndarray = type("ndarray", (Array,), {"gpu": self})
        self.module.get_default_memory_pool = lambda: names(total_bytes=self.used_bytes, free_all_blocks=self._release)
        self.module.cuda = names(
            runtime=runtime,
            compiler=names(compile_using_nvrtc=compile_with_gxx),
            memory=names(OutOfMemoryError=OutOfMemoryError),
            alloc=self._allocate,
            Module=lambda: Module(self),
            Stream=lambda non_blocking=False: Stream(self, non_blocking),
            get_current_stream=lambda: self.stream,
            PinnedMemory=self._pin,
            PinnedMemoryPointer=PinnedMemoryPointer,
        )

    @contextlib.contextmanager
    def installed(self):
        """Within this, `import cupy` finds the stand-in. A back end keeps the module that it was made with."""
        before = sys.modules.get("cupy")
        sys.modules["cupy"] = self.module
        try:
            yield self
        finally:
            del sys.modules["cupy"]
            if before is not None:
                sys.modules["cupy"] = before

    def backend(self, index=0, **options):
        """Even a small problem gets its tiles, and pinned memory comes from a pool of its own."""
        with self.installed():
            return CudaBackend(index, **{"least_taps": 0, "buffers": BufferPool(1 << 29)} | options)

    @property
    def stream(self):
        return self.thread.streams[-1]

    def raise_if_poisoned(self):
        if self.poison:
            raise CUDARuntimeError(self.poison)

    def _live(self, table):
        return [memory for reference in table.valuerefs() if (memory := reference()) is not None]

    def used_bytes(self):
        return sum(memory.size for memory in self._live(self.allocations))

    def pinned_bytes(self):
        return sum(memory.size for memory in self._live(self.pinned))

    def _set_device(self, index):
        if index in self.unusable:
            raise CUDARuntimeError(46)
        self.thread.device = index
        self.opened.add(index)

    def _release(self):
        self.pool_releases += 1

    def _allocate(self, size):
        self.raise_if_poisoned()
        if self.used_bytes() + size > self.memory_bytes:
            raise OutOfMemoryError(f"Out of memory allocating {size} bytes")
        memory = self.allocations[next(self._keys)] = Memory(size, self.thread.device)
        return MemoryPointer(memory)

    def _pin(self, size, flags):
        if self.pinned_bytes() + size > self.pinnable_bytes:
            raise CUDARuntimeError(2)
        self.pins += 1
        memory = self.pinned[next(self._keys)] = Memory(0)
        memory.size = size
        return memory

    def _on_device(self, address, size, stream):
        assert stream == self.stream.ptr
        (memory,) = (memory for memory in self._live(self.allocations) if memory.holds(address, size))
        return memory

    def _fill(self, address, value, size, stream):
        memory = self._on_device(address, size, stream)
        self.stream.queue.append(lambda: (memory, ctypes.memset(address, value, size)))

    def _copy(self, target, source, size, kind, stream):
        device, host = (target, source) if kind == HOST_TO_DEVICE else (source, target)
        memory = self._on_device(device, size, stream)
        pinned = any(block.holds(host, size) for block in self._live(self.pinned))
        self.copies.append(types.SimpleNamespace(kind=kind, host=host, size=size, pinned=pinned))
        self.stream.queue.append(lambda: (memory, ctypes.memmove(target, source, size)))
        if not pinned:  # the driver is done with ordinary host memory when the call returns
            self.stream.synchronize()

    def launch(self, module, grid, block, arguments):
        self.raise_if_poisoned()
        (argument,) = arguments
        assert argument.size == 1 and argument.nbytes <= 4096 and module.device == self.thread.device
        assert 0 < grid[0] < 2**31 and 0 < grid[1] < 2**16 and 0 < block[0] <= 128
        argument, live = argument.tobytes(), [m for m in self._live(self.allocations) if m.device == module.device]
        self.launches.append(types.SimpleNamespace(grid=grid, stream=self.stream.ptr))
        del self.launches[:-100], self.copies[:-100]

        loaded = weakref.ref(module)

        def run():
            module = loaded()
            assert module, "a kernel was unloaded before it ran"
            shuffle = self._orders.permutation
            blocks, threads = shuffle(self.select_blocks(grid[0] * grid[1])), shuffle(block[0])
            bounds = np.array([*((memory.ptr, memory.ptr + memory.size) for memory in live), (0, 0)], np.uint64)
            words = (len(argument), bounds.ctypes.data, grid[0], blocks.ctypes.data, len(blocks), threads.ctypes.data)
            self.poison = self.poison or module.library.launch(argument, *map(ctypes.c_uint64, words), len(threads))

        self.stream.queue.append(run)


class Module:
    def __init__(self, gpu):
        self.gpu = gpu

    def load(self, code):
        self.library, self.device = ctypes.CDLL(code.decode()), self.gpu.thread.device
        self.gpu.modules.add(self)

    def get_function(self, name):
        assert name == "run"  # which launcher.hpp calls
        return lambda grid, block, arguments: self.gpu.launch(self, grid, block, arguments)
