"""This module views other libraries' arrays where they lie, through DLPack."""

import ctypes
from typing import Any

import numpy as np

from opserve_core.arrays.dtypes import BFLOAT16
from opserve_core.arrays.specs import Array
from opserve_kernels.cuda.library import import_cupy

_CUDA_DEVICE_TYPES = (2, 13)  # These are device memory and managed memory.
_UNSIGNED, _BFLOAT = 1, 4
# This is where the dtype's code lies in the structure behind each kind of capsule.
_CODE_OFFSETS = {b"dltensor": 20, b"dltensor_versioned": 52}

_name_of = ctypes.PYFUNCTYPE(ctypes.c_char_p, ctypes.py_object)(("PyCapsule_GetName", ctypes.pythonapi))
_address_in = ctypes.PYFUNCTYPE(ctypes.c_size_t, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


class _BfloatAsBits:
    """This wrapper exports an array with bfloat16 relabelled as uint16, since NumPy imports no bfloat16."""

    def __init__(self, array: Any) -> None:
        self._array, self.was_bfloat = array, False
        self.__dlpack_device__ = array.__dlpack_device__

    def __dlpack__(self, **options: Any) -> Any:
        capsule = self._array.__dlpack__(**options)
        name = _name_of(capsule)
        code = ctypes.c_uint8.from_address(_address_in(capsule, name) + _CODE_OFFSETS[name])
        if code.value == _BFLOAT:
            code.value, self.was_bfloat = _UNSIGNED, True
        return capsule


def is_on_gpu(array: Any) -> bool:
    return array.__dlpack_device__()[0] in _CUDA_DEVICE_TYPES


def view_of(array: Any) -> Array:
    """Return a NumPy array, or a CuPy one that is ready for work on CuPy's current stream."""
    if hasattr(array, "is_neg") and array.is_neg():  # PyTorch would export the values without their sign
        raise BufferError("it is lazily negated; call resolve_neg()")
    if hasattr(array, "untyped_storage") and array.numel() and not array.untyped_storage().data_ptr():
        raise BufferError("it has no memory of its own")  # PyTorch would export a null pointer
    exporter = _BfloatAsBits(array)
    if is_on_gpu(array):
        cupy = import_cupy()
        with cupy.cuda.Device(array.__dlpack_device__()[1]):
            view = cupy.from_dlpack(exporter)
    else:
        view = np.from_dlpack(exporter)
    return view.view(BFLOAT16) if exporter.was_bfloat else view
