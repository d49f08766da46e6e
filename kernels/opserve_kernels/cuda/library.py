"""This module loads CuPy, and reads its errors."""

import os
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from opserve_kernels.runtime.errors import NoSuchDeviceError

# The runtime and the driver number their errors alike.
OUT_OF_MEMORY = 2
STICKY_ERRORS = frozenset({214, 226, 700, 702, 709, 710, *range(714, 720), 721, 810, 911})


def status_of(error: BaseException) -> int | None:
    """Return the CUDA error number in one of CuPy's exceptions."""
    return getattr(error, "status", None)


def one_line(error: BaseException) -> str:
    return " ".join(f"{type(error).__name__}: {error}".split())


def _allow_read_only_home() -> None:
    # Importing CuPy fails unless its cache folder exists. Our kernels never use that cache, so any folder will do.
    try:
        os.makedirs(os.environ.get("CUPY_CACHE_DIR", os.path.expanduser("~/.cupy/kernel_cache")), exist_ok=True)
    except OSError:
        os.environ.update(CUPY_CACHE_DIR=str(Path(__file__).parent), CUPY_CACHE_IN_MEMORY="1")


def cupy_installed() -> bool:
    return find_spec("cupy") is not None


def import_cupy() -> Any:
    if not cupy_installed():
        raise NoSuchDeviceError("CuPy is not installed; install opserve with its cuda12 or cuda13 extra", "device")
    _allow_read_only_home()
    try:
        import cupy
    except Exception as error:
        raise NoSuchDeviceError(f"CuPy is installed but does not load: {one_line(error)}", "device") from error
    return cupy


def count_gpus(cupy: Any) -> int:
    try:
        return int(cupy.cuda.runtime.getDeviceCount())
    except Exception as error:
        raise NoSuchDeviceError(f"CUDA finds no driver or no GPU: {one_line(error)}", "device") from error


def cupy_for(index: int) -> Any:
    """Return CuPy, or raise `NoSuchDeviceError` if it cannot see GPU `index`."""
    count, reason = 0, ""
    try:
        cupy = import_cupy()
        count = count_gpus(cupy)
    except NoSuchDeviceError as error:
        reason = f" ({error})"
    if not 0 <= index < count:
        devices = ", ".join(["cpu", *(f"cuda:{known}" for known in range(count))])
        raise NoSuchDeviceError(f"there is no device cuda:{index}{reason}; the devices are: {devices}", "device")
    return cupy


def as_cupy_array(array: Any) -> Any:
    """Return a view of any library's GPU array, on its own GPU. `asarray` alone would copy it to the current one."""
    cupy = import_cupy()
    if isinstance(array, cupy.ndarray):
        return array
    address, _ = array.__cuda_array_interface__["data"]
    if not address:  # An empty array is on no particular GPU.
        return cupy.asarray(array)
    with cupy.cuda.Device(cupy.cuda.runtime.pointerGetAttributes(address).device):
        return cupy.asarray(array)
