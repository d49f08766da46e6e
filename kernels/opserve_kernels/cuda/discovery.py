"""This module finds out which GPUs work, and why the others do not."""

import contextlib
from dataclasses import dataclass
from typing import Any

import numpy as np

from opserve_core.arrays.specs import TensorSpec
from opserve_core.operators.extremes import MaxPool
from opserve_kernels.runtime.errors import NoSuchDeviceError

from .backend import CudaBackend
from .library import count_gpus, cupy_installed, import_cupy, one_line


@dataclass(frozen=True)
class DiscoveredGpu:
    index: int
    name: str
    memory_bytes: int


@dataclass(frozen=True)
class Discovery:
    gpus: tuple[DiscoveredGpu, ...] = ()
    problems: tuple[str, ...] = ()  # These say why CuPy, the driver or a GPU is unusable.
    installed: bool = True  # This says whether CuPy is there at all.


def _prove(cupy: Any, index: int) -> DiscoveredGpu:
    """Run a trial kernel. Only a real launch shows that the compiler, the driver and the device work together."""
    backend = CudaBackend(index, owns_threads=True)
    subnormals = np.array([[1, 2, 4, 3]], np.uint32).view(np.float32)
    problem = MaxPool(TensorSpec.of(subnormals), 2).problem(rank=1)
    with backend.activate():
        output = backend.empty(problem.outputs["output"])
        backend.prepare(problem).run({"input": backend.upload(subnormals), "output": output})
        answer = backend.download(output).view(np.uint32).tolist()
    if answer != [[2, 4]]:
        raise RuntimeError(f"a trial pooling gave the bits {answer}, not [[2, 4]]")
    properties = cupy.cuda.runtime.getDeviceProperties(index)
    return DiscoveredGpu(index, properties["name"].decode(), properties["totalGlobalMem"])


def _advice(cupy: Any, index: int) -> str:
    with contextlib.suppress(Exception):  # A broken installation may fail these calls too.
        properties = cupy.cuda.runtime.getDeviceProperties(index)
        if cupy.cuda.nvrtc.getVersion() >= (13, 0) and (properties["major"], properties["minor"]) < (7, 5):
            return "; CUDA 13 needs compute capability 7.5, so install the cuda12 extra for this GPU"
    return ""


def discover() -> Discovery:
    try:
        cupy = import_cupy()
        count = count_gpus(cupy)
    except NoSuchDeviceError as error:
        return Discovery(problems=(str(error),), installed=cupy_installed())
    gpus, faults = [], []
    for index in range(count):
        try:
            gpus.append(_prove(cupy, index))
        except Exception as error:
            faults.append(f"cuda:{index} cannot run a kernel: {one_line(error)}{_advice(cupy, index)}")
    return Discovery(tuple(gpus), tuple(faults))
