import re
import runpy
import socket
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from unittest.mock import Mock

import httpx
import numpy as np
import pytest

from harness.ray_cluster import running_cluster
from harness.server import wait_until
from opserve_client import Client, InvalidArgumentError, UnauthorizedError
from tests.compare import assert_identical

KEY = "sesame"
CALLERS = 8


@pytest.fixture(scope="class")
def cluster():
    with running_cluster("replicas=2", env={"OPSERVE_API_KEY": KEY}) as cluster:
        yield cluster


class CountingTransport(httpx.HTTPTransport):
    failures = 0

    def handle_request(self, request):
        succeeded = False
        try:
            response = super().handle_request(request)
            succeeded = response.status_code == 200
            return response
        finally:
            self.failures += not succeeded


def pool_and_check(client, random):
    x = random.normal(size=(2, 8, 64, 64)).astype(np.float32)
    output, indices = client.max_pool2d(x, 2, return_indices=True)
    assert_identical(output, x.reshape(2, 8, 32, 2, 32, 2).max((3, 5)))
    assert_identical(
        np.take_along_axis(x.reshape(2, 8, -1), indices.reshape(2, 8, -1), 2).reshape(output.shape), output
    )


@pytest.mark.ray
class TestTwoReplicas:
    def test_it_is_the_same_app(self, cluster):
        with Client(cluster.url, api_key=KEY) as client:
            large = np.arange(1 << 22, dtype=np.float32).reshape(4, -1)
            assert_identical(client.max_pool1d(large, 2), large[:, 1::2])
            with pytest.raises(InvalidArgumentError) as refusal:
                client.max_pool1d(large, 3, padding=2)
            assert refusal.value.field == "padding"
            assert client.devices()["devices"][0]["threads"] == 1
        with Client(cluster.url, api_key="wrong") as stranger, pytest.raises(UnauthorizedError):
            stranger.devices()
        for path in ("/", "/docs", "/openapi.json", "/v2/health/ready"):
            assert httpx.get(cluster.url + path).status_code == 200

    def test_every_call_is_right_while_a_replica_is_killed(self, cluster):
        transport, stop, answered = CountingTransport(), threading.Event(), []

        def call_until_stopped(seed):
            random = np.random.default_rng(seed)
            while not stop.is_set():
                pool_and_check(client, random)
                answered.append(seed)

        def wait_for_calls(count):
            goal = len(answered) + count
            wait_until(lambda: [call.result() for call in callers if call.done()] or len(answered) >= goal)

        with Client(cluster.url, api_key=KEY, transport=transport) as client, ThreadPoolExecutor(CALLERS) as threads:
            callers = [threads.submit(call_until_stopped, seed) for seed in range(CALLERS)]
            try:
                for _ in range(5):  # a kill may fall between a replica's requests, which would prove nothing
                    wait_for_calls(100)
                    victim, survivor = sorted(cluster.replicas(), key=lambda replica: replica.create_time())
                    victim.kill()
                    wait_for_calls(100)
                    wait_until(lambda: set(cluster.replicas()) - {victim, survivor})  # noqa: B023
                    if transport.failures:
                        break
                wait_for_calls(100)
            finally:
                stop.set()
            for call in callers:
                call.result()
        assert transport.failures
        assert survivor.is_running()


# Makes /devices say which GPU a replica was given, and loses that GPU when a file of its number appears.
STAND_IN_CUPY = """
import os, pathlib
from opserve.engine.placement import Devices

given = os.environ["CUDA_VISIBLE_DEVICES"]
fault = pathlib.Path(__file__).with_name(given)

def check(devices):
    if fault.exists():
        fault.unlink()
        devices.lost.set()

Devices.tend_gpus = check
raise ImportError(f"given <{given}>")
"""


@pytest.mark.ray
def test_each_gpu_gets_a_replica_which_is_replaced_if_it_fails(tmp_path):
    """Ray hands out the GPUs that it is told of, so this needs no real ones."""
    (tmp_path / "cupy.py").write_text(STAND_IN_CUPY)
    env = {"OPSERVE_CPU_BACKEND": "numpy", "PYTHONPATH": str(tmp_path), "CUDA_VISIBLE_DEVICES": "0,1"}
    given = set()
    with running_cluster(cpus=4, gpus=2, env=env) as cluster, Client(cluster.url) as client:

        def heard_from_both():
            given.add(re.search("given <(.*)>", client.devices()["problems"][0])[1])
            return len(given) == 2

        wait_until(heard_from_both)
        assert given == {"0", "1"}
        first = set(cluster.replicas())
        (tmp_path / "1").touch()
        wait_until(lambda: len(set(cluster.replicas()) - first) == len(first - set(cluster.replicas())) == 1, 120)


@pytest.mark.ray
def test_a_replica_that_is_given_no_gpu_sees_none(tmp_path):
    (tmp_path / "cupy.py").write_text(STAND_IN_CUPY.replace("with_name(given)", "with_name('never')"))
    env = {"OPSERVE_CPU_BACKEND": "numpy", "PYTHONPATH": str(tmp_path), "CUDA_VISIBLE_DEVICES": "0,1"}
    with running_cluster("gpus=0", gpus=2, env=env) as cluster, Client(cluster.url) as client:
        assert "given <>" in client.devices()["problems"][0]


def test_ray_is_not_started_beside_a_real_network(monkeypatch):
    monkeypatch.setattr(socket, "if_nameindex", lambda: [(1, "lo"), (2, "eth0")])
    monkeypatch.setattr("subprocess.Popen", lambda *_, **__: pytest.fail("Ray was started"))
    with pytest.raises(RuntimeError, match="this one has eth0"), running_cluster():
        pass


def test_an_empty_key_stops_the_app_before_ray_is_started(monkeypatch):
    monkeypatch.setitem(sys.modules, "ray", ray := Mock())
    monkeypatch.setenv("OPSERVE_API_KEY", "")
    with pytest.raises(ValueError, match="the key is empty"):
        runpy.run_module("opserve.hosts.ray")["build"]({})
    assert ray.mock_calls == []
