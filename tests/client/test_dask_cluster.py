"""Lazy calls on a real cluster of two worker processes."""

import os
import signal

import dask.array as da
import distributed
import numpy as np
import pytest

import opserve_kernels
from harness.namespace import require_loopback_only
from harness.server import running_server, wait_until
from opserve_client import Client
from opserve_client.dask import lazy
from tests.compare import assert_identical

pytestmark = pytest.mark.cluster

VOLUME = np.random.default_rng(0).integers(0, 999, (48, 64, 80)).astype("uint16")


@pytest.fixture(scope="module")
def cluster():
    require_loopback_only()
    options = {"n_workers": 2, "threads_per_worker": 1, "host": "127.0.0.1", "dashboard_address": None}
    with distributed.LocalCluster(**options, env={"OPSERVE_API_KEY": "sesame"}) as workers, workers.get_client() as it:
        yield it


@pytest.fixture(params=["in process", "on a service"])
def ops(request):
    if request.param == "in process":
        yield opserve_kernels
        return
    with running_server("--api-key", "sesame") as server, Client(server.url, api_key="not the workers'") as client:
        yield client


def test_a_worker_that_is_killed_in_mid_run_loses_nothing(cluster, ops, tmp_path):
    gate = tmp_path / "open"

    def held_back(block, block_id):
        """The last chunks wait for the gate, so the run is surely under way when the worker dies."""
        if block_id[0] == 3:
            distributed.secede()
            wait_until(gate.exists)
        return block

    def holders_of_results():
        return {worker for key, workers in cluster.who_has().items() if key[0] == peaks.name for worker in workers}

    cluster.wait_for_workers(2)
    processes = cluster.run(os.getpid)
    source = da.from_array(VOLUME, (12, 32, 30)).map_blocks(held_back, meta=VOLUME[:0, :0, :0])
    peaks, indices = cluster.persist(lazy(ops).max_pool3d(source, 9, 1, 4, return_indices=True))
    os.kill(processes[wait_until(holders_of_results).pop()], signal.SIGKILL)
    gate.touch()
    want = opserve_kernels.max_pool3d(VOLUME, 9, 1, 4, return_indices=True)
    assert_identical(peaks.compute(), want[0])
    assert_identical(indices.compute(), want[1])
