import numpy as np

from opserve_client import Client


def test_a_large_replys_memory_is_reused_only_once_no_view_of_it_is_left(server_url):
    x = np.ones((1, 1, 1024, 1024), np.float32)
    with Client(server_url) as ops:
        corner = ops.max_pool2d(x, 1)[0, 0, :2, :2]
        address = corner.ctypes.data
        second = ops.max_pool2d(x * 2, 1)
        assert (corner == 1).all()
        del corner
        third = ops.max_pool2d(x * 3, 1)
        assert third.ctypes.data == address
        assert (second == 2).all() and (third == 3).all()
        assert third.flags.writeable and third.flags.aligned
