"""The parts of the real CuPy that work with no driver, to keep the emulator honest."""

import types

import numpy as np
import pytest

from opserve_core.arrays.dtypes import ALL_DTYPES
from opserve_kernels import TensorSpec
from opserve_kernels.cuda.library import status_of
from opserve_kernels.cuda.memory import DeviceMemory
from opserve_kernels.runtime.buffers import BufferPool
from tests.kernels.cuda.requirements import real_cupy


def test_cupy_has_everything_that_the_emulator_stands_in_for(emulated):
    def names(stand_in, path=()):
        for name, value in vars(stand_in).items():
            if not name.startswith("_"):
                yield (*path, name)
                if isinstance(value, types.SimpleNamespace):
                    yield from names(value, (*path, name))

    cupy = real_cupy()
    for path in names(emulated.module):
        real, stand_in = cupy, emulated.module
        for name in path:
            real, stand_in = getattr(real, name), getattr(stand_in, name)
        assert real == stand_in if isinstance(stand_in, int) else callable(real) == callable(stand_in), path


@pytest.mark.parametrize("dtype", ALL_DTYPES, ids=str)
@pytest.mark.parametrize(("strides", "below"), [((12, 1, 3), 0), ((0, -9, 2), 18)])
def test_cupy_arrays_take_every_dtype_and_stride(monkeypatch, dtype, strides, below):
    cuda, spec = real_cupy().cuda, TensorSpec((2, 3, 4), dtype, strides)
    monkeypatch.setattr(cuda, "alloc", lambda size: cuda.MemoryPointer(cuda.UnownedMemory(4096, size, None, 0), 0))
    array = DeviceMemory(real_cupy(), BufferPool(0), release=lambda *_: None).empty(spec)
    assert (TensorSpec.of(array), array.data.ptr) == (spec, 4096 + below * dtype.itemsize)


def test_cupy_pinned_pointers_can_be_lent_and_reused():
    backing, pins = np.zeros(1 << 20, np.uint8), []

    def pin(size):
        pins.append(size)
        return real_cupy().cuda.PinnedMemoryPointer(types.SimpleNamespace(ptr=backing.ctypes.data, size=size), 0)

    pool = BufferPool(backing.size)
    for value in (1, 2):
        pool.take(backing.size, pin)[1:][:] = value
    assert (backing[-1], pins) == (2, [backing.size])


def test_cupy_errors_carry_their_number():
    assert status_of(real_cupy().cuda.runtime.CUDARuntimeError(700)) == 700
