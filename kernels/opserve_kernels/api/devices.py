"""This module says where an array lives, and keeps a back end for each device that in-process calls use."""

import functools
from collections.abc import Callable
from typing import Any

from opserve_core.arrays.specs import Array
from opserve_core.devices import Device, device_name
from opserve_kernels.cuda.backend import CudaBackend
from opserve_kernels.runtime.backend import Backend
from opserve_kernels.runtime.forks import compiling


def home_of(array: Array) -> str:
    """Return the device on which an array lives."""
    return f"cuda:{array.device.id}" if hasattr(array, "__cuda_array_interface__") else "cpu"


def resolve(device: Device, home: str) -> str:
    """Return the device that runs a call whose arrays live on `home`."""
    name = "auto" if device is None else device_name(device)
    if name == "auto" or (name == "cuda" and home != "cpu"):
        return home
    return "cuda:0" if name == "cuda" else name


def cpu_backend(**options: Any) -> Backend:
    # It is imported on demand, because LLVM is slow to load. A fork in mid-import would hang the child.
    with compiling:
        from opserve_kernels.cpu.backend import CpuBackend

    return CpuBackend(**options)


def compile_native(write: Callable[..., None], argument_count: int) -> tuple[int, Callable[[], None]]:
    """Compile `write(code, *integers)`, in the kernels' language. Return its address, and what frees it."""
    with compiling:
        from opserve_kernels.cpu.jit.compiler import compile_function

        return compile_function(write, argument_count)


@functools.cache
def backend_for(name: str) -> Backend:
    with compiling:
        return cpu_backend() if name == "cpu" else CudaBackend(int(name.removeprefix("cuda:")))
