"""The whole way from the SDK to a GPU and back, through a real server."""

import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from harness.server import OPSERVE, running_server
from opserve_client import Client, OpserveError
from tests.compare import assert_identical
from tests.kernels.cuda.requirements import real_gpu

ON_THE_EMULATOR = """if True:
    from opserve.cli import main
    from tests.kernels.cuda.emulator import EmulatedGpu
    with EmulatedGpu().installed():
        main()
"""


@pytest.fixture(scope="module", params=["emulated", pytest.param("real", marks=pytest.mark.gpu)])
def client(request):
    command = (sys.executable, "-c", ON_THE_EMULATOR) if request.param == "emulated" else real_gpu() and OPSERVE
    flags = ("--default-device", "cuda", "--cpu-backend", "numpy")
    with running_server(*flags, command=command) as server, Client(server.url) as client:
        yield client


def test_concurrent_requests_each_get_their_own_answer(client):
    def check(seed):
        x = np.random.default_rng(seed).random((1, 8, 112, 112), np.float32)
        on_gpu, on_cpu = (client.max_pool2d(x, 3, 2, 1, return_indices=True, device=name) for name in ("cuda", "cpu"))
        for got, want in zip(on_gpu, on_cpu, strict=True):
            assert_identical(got, want)

    with ThreadPoolExecutor(4) as threads:
        list(threads.map(check, range(12)))


def test_a_bad_index_is_refused_by_name_and_the_gpu_serves_on(client):
    values, indices = np.ones((1, 1, 1, 2), np.float32), np.array([[[[0, 8]]]])
    with pytest.raises(OpserveError, match=r"8 at indices\[0, 0, 0, 1\]"):
        client.max_unpool2d(values, indices, 2)
    assert client.max_unpool2d(values, indices // 2, 2).ravel().tolist() == [1, 0, 0, 0, 1, 0, 0, 0]
