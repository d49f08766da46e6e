"""Where an array lives, and the back end behind each device for calls made in process."""

import functools

from opserve_core.devices import Device, device_name
from opserve_core.tensors import Array

from .backend import Backend
from .forks import compiling


def home_of(array: Array) -> str:
    """The device on which an array lives."""
    return f"cuda:{array.device.id}" if hasattr(array, "__cuda_array_interface__") else "cpu"


def resolve(device: Device, home: str) -> str:
    """The device that runs a call whose arrays live on `home`."""
    name = "auto" if device is None else device_name(device)
    if name == "auto" or (name == "cuda" and home != "cpu"):
        return home
    return "cuda:0" if name == "cuda" else name


@functools.cache
def backend_for(name: str) -> Backend:
    # Imported on demand, as LLVM and CuPy are slow to load. A fork in mid-import would hang the child.
    with compiling:
        if name == "cpu":
            from .cpu.backend import CpuBackend

            return CpuBackend()
        from .cuda.backend import CudaBackend

        return CudaBackend(int(name.removeprefix("cuda:")))
