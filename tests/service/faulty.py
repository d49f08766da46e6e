"""`opserve` with fake GPUs and faults that a test switches on: `python -m tests.service.faulty serve`.

A fault is on while a file of its name is in the folder $FAULTS. Each use of a fake GPU is a line of `events` there.
"""

import contextlib
import os
import sys
import threading
import time
from pathlib import Path
from types import SimpleNamespace

import numpy as np

from opserve.cli import main
from opserve.engine import opening
from opserve_kernels import DeviceLostError
from opserve_kernels.cuda import discovery
from opserve_kernels.cuda.choose import choose
from opserve_kernels.cuda.cost import nanoseconds
from opserve_kernels.cuda.variants import CudaVariant
from opserve_kernels.reference.backend import NumpyBackend
from opserve_kernels.runtime.backend import Program
from opserve_kernels.runtime.kernel_cache import Kernel, KernelCache
from opserve_kernels.runtime.stopping import current_stop_flag

FOLDER = Path(os.environ["FAULTS"])
HELD_WORK = 10_000  # `hold` stops only launches with more work than this
prepare_on_host = NumpyBackend.prepare


def is_on(fault):
    return (FOLDER / fault).exists()


def record(event):
    with (FOLDER / "events").open("a") as events:
        events.write(f"{event}\n")


def prepare_with_faults(self, problem):
    launch = prepare_on_host(self, problem)

    def faulty_run(tensors):
        record(f"{self.device} launch {problem.name} {','.join(problem.outputs)}")
        while (is_on("hold") and problem.taps > HELD_WORK) or is_on(f"hold-{problem.name}"):
            current_stop_flag().check()
            time.sleep(0.01)
        if is_on("bug"):
            raise ZeroDivisionError("an injected bug")
        launch.run(tensors)

    return launch._replace(run=faulty_run)


class FakeGpu:
    """Its arrays are opaque and it works only inside `activate`, so a service that skips the protocol fails."""

    def __init__(self, index, **options):
        self.device, self._thread = f"cuda:{index}", threading.local()
        self.kernels = KernelCache(self._build, max_kernels=8)

    def _build(self, variant):
        if is_on(f"broken-{self.device}"):
            raise RuntimeError("NVRTC is missing")
        record(f"{self.device} compile {dict(variant.macros)['KW']}")
        while is_on("hold-compiler"):
            time.sleep(0.01)
        return Kernel(print, free=list)

    def free_idle_memory(self):
        pass

    def check(self):
        if is_on("lost-while-idle"):
            raise DeviceLostError("cudaErrorECCUncorrectable")

    def memory_held(self):
        assert threading.current_thread() is not threading.main_thread()
        return 4096

    def host_buffer(self, nbytes):
        record(f"{self.device} pin")
        return np.empty(nbytes, np.uint8)

    @contextlib.contextmanager
    def activate(self):
        if is_on("lost"):
            raise DeviceLostError("cudaErrorIllegalAddress")
        self._thread.active = True
        try:
            yield
        finally:
            self._thread.active = False

    def _wrap(self, array):
        assert self._thread.active and threading.current_thread() is not threading.main_thread()
        if is_on("out-of-memory"):
            raise MemoryError
        return SimpleNamespace(device=self.device, array=array)

    def empty(self, spec):
        return self._wrap(NumpyBackend().empty(spec))

    def upload(self, array):
        record(f"{self.device} upload")
        return self._wrap(array)

    def download(self, tensor):
        record(f"{self.device} download")
        return self._wrap(tensor.array).array

    def prepare(self, problem):
        launch = prepare_with_faults(self, problem)
        return Program(
            lambda tensors: launch.run({name: t.array for name, t in tensors.items() if t.device == self.device}),
            cost=nanoseconds(choose(problem, dict.fromkeys([*problem.inputs, *problem.outputs], 16), specialise=True)),
            scratch_bytes=1 << 40 if is_on("scratch") else 0,
            variants=[CudaVariant("fake", (("TILED", 1), ("KW", problem.axes[2].kernel)))],
        )


def discover():
    if is_on("no-driver"):
        return discovery.Discovery(problems=("the driver is too old",))
    return discovery.Discovery(tuple(discovery.DiscoveredGpu(index, "Fake GPU", 1 << 30) for index in range(2)))


def refuse_writes(event, arguments):
    writes = (
        event == "open" and isinstance(arguments[0], str | bytes | Path) and arguments[2] & (os.O_WRONLY | os.O_RDWR)
    )
    if (writes and arguments[0] != os.devnull) or event in ("os.mkdir", "os.rename"):
        raise OSError(30, "Read-only file system")


if __name__ == "__main__":
    if is_on("read-only"):
        sys.addaudithook(refuse_writes)
    else:
        opening.CudaBackend, opening.discover, NumpyBackend.prepare = FakeGpu, discover, prepare_with_faults
    main()
