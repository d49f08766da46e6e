"""Device names, and the back end behind each one for calls made in process."""

import functools
import numbers
import re
from typing import TypeAlias

from .backend import Backend
from .errors import ArgumentError, shown
from .forks import compiling
from .tensors import Array

Device: TypeAlias = int | str | None


def device_name(device: object) -> str:
    """One spelling for a device: "auto", "cpu", "cuda" or "cuda:N". Says nothing of whether it exists."""
    if isinstance(device, float) and device.is_integer():
        device = int(device)
    text = "auto" if device is None else ""
    if isinstance(device, str | numbers.Integral):
        text = str(device).strip().lower()
    if text in ("auto", "cpu", "cuda"):
        return text
    if text == "-1":
        return "cpu"
    if index := re.fullmatch(r"(?:cuda:)?([0-9]{1,18})", text):
        return f"cuda:{int(index[1])}"
    rule = 'use a GPU\'s index, -1, "cpu", "cuda", "cuda:N" or "auto"'
    raise ArgumentError(f"device {shown(device)} is not a device name; {rule}", "device")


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
