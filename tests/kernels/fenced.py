"""Host memory flush against unreadable pages and full of poison, so that a stray or early read fails the test."""

import ctypes
import itertools
import mmap

import numpy as np

from opserve_core.arrays.specs import reach
from opserve_kernels import TensorSpec
from opserve_kernels.cpu.backend import CpuBackend
from opserve_kernels.reference.backend import NumpyBackend
from opserve_kernels.runtime.buffers import BufferPool

POISON = 0x7E  # as a number of any type it is large, so it wins a window that reads it
protect = ctypes.CDLL(None).mprotect
protect.argtypes = [ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int]


class FencedPool(BufferPool):
    def __init__(self):
        super().__init__(limit=0)
        self.at_the_end = itertools.cycle([True, False, False, True, True, False, True])

    def take(self, nbytes, pin=None):
        return self.empty(TensorSpec([nbytes], "uint8"))

    def empty(self, spec):
        if not spec.size:
            return super().empty(spec)
        low, high = (offset * spec.dtype.itemsize for offset in reach(spec))
        span = high - low + spec.dtype.itemsize
        room = -(-span // mmap.PAGESIZE) * mmap.PAGESIZE
        pages = np.frombuffer(mmap.mmap(-1, room + 2 * mmap.PAGESIZE), np.uint8)
        for fence in (0, mmap.PAGESIZE + room):
            assert protect(pages.ctypes.data + fence, mmap.PAGESIZE, 0) == 0
        pages[mmap.PAGESIZE : -mmap.PAGESIZE] = POISON
        start = mmap.PAGESIZE + (room - span if next(self.at_the_end) else 0)
        return np.ndarray(spec.shape, spec.dtype, pages, start - low, spec.byte_strides)


class Fenced:
    """Makes a host back end keep its inputs, outputs and temporary tensors in such memory."""

    def __init__(self, **options):
        super().__init__(buffers=FencedPool(), **options)

    def upload(self, array):
        fenced = self.empty(TensorSpec.of(array))
        fenced[...] = array
        return fenced

    def download(self, array):
        result = array.copy(order="K")
        if array.size:
            array[...] = np.full(array.itemsize, POISON, np.uint8).view(array.dtype)
            assert (array.base[mmap.PAGESIZE : -mmap.PAGESIZE] == POISON).all(), "written outside the tensor's cells"
        return result


class FencedNumpyBackend(Fenced, NumpyBackend):
    pass


class FencedCpuBackend(Fenced, CpuBackend):
    pass
