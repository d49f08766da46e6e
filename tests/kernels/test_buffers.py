import numpy as np

from opserve_kernels import TensorSpec
from opserve_kernels.runtime.buffers import BufferPool

MIB = 1 << 20


def test_a_buffer_is_reused_only_once_its_last_view_is_gone():
    pool = BufferPool(64 * MIB)
    array = pool.empty(TensorSpec((1024, 1024)))
    address, view = array.ctypes.data, array.T[5:].T.view(np.uint8)[0].data
    del array
    other = pool.take(4 * MIB)
    assert other.ctypes.data != address
    del view
    assert pool.take(4 * MIB - 100).ctypes.data == address
    assert address % 64 == 0


def test_idle_buffers_make_way_and_expire():
    pool = BufferPool(20 * MIB)
    for size in range(2, 16):
        pool.take(size * MIB)
        assert pool.total_bytes <= 20 * MIB
    kept = pool.take(MIB)
    pool.trim(idle_seconds=0)
    assert kept.nbytes <= pool.total_bytes < 2 * MIB


def test_idle_buffers_make_way_for_memory_from_elsewhere():
    pool = BufferPool(20 * MIB)
    pool.take(16 * MIB)
    with pool.room_for(4 * MIB):
        assert pool.total_bytes == 16 * MIB
        with pool.room_for(MIB):
            assert pool.total_bytes == 0


def test_nothing_idle_is_kept_beside_a_buffer_past_the_limit():
    pool = BufferPool(20 * MIB)
    huge = pool.take(30 * MIB)
    pool.take(MIB)
    assert pool.total_bytes == 0
    del huge
    pool.take(MIB)
    assert pool.total_bytes == MIB
