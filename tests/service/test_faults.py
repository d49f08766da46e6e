"""These tests check what the server does after a fault, with fake GPUs."""

import resource
import subprocess

import psutil
import pytest

from harness.calls import (
    SMALL,
    assert_refused,
    assert_serves,
    http_client,
    metric,
    post,
    results,
    sample,
)
from harness.server import REPOSITORY, environment

HEALTH = ("/health", "/health/ready", "/health/live", "/v2/health/ready", "/v2/health/live")


@pytest.fixture(scope="module")
def server(faults):
    with faults.server() as running:
        yield running


def test_a_gpu_out_of_memory_is_a_503_and_then_works(server, faults):
    with faults.on("out-of-memory"):
        assert_refused(post(f"{server.url}/maxpool2d", SMALL | {"device": 0}), 503, "out_of_memory")
    assert_serves(server.url, device=0)
    assert metric(server.url, "opserve_inflight_bytes") == 0


@pytest.mark.skipif(not hasattr(resource, "prlimit"), reason="needs Linux")
def test_the_host_out_of_memory_is_a_503_and_then_works(server):
    one = sample((1, 1, 1))
    request = {"input": one, "indices": one.astype("int64") * 0, "output_size": [14000, 14000], "device": "cpu"}
    limits = resource.prlimit(server.process.pid, resource.RLIMIT_AS)
    room = psutil.Process(server.process.pid).memory_info().vms + (400 << 20)
    resource.prlimit(server.process.pid, resource.RLIMIT_AS, (room, limits[1]))
    try:
        assert_refused(post(f"{server.url}/maxunpool2d", request), 503, "out_of_memory")
        assert_serves(server.url)
    finally:
        resource.prlimit(server.process.pid, resource.RLIMIT_AS, limits)


def test_a_bug_is_a_500_with_its_trace_in_the_log(server, faults):
    with faults.on("bug"):
        response = post(f"{server.url}/maxpool2d", SMALL, x_request_id="trace-me")
    assert_refused(response, 500, "internal", "trace-me")
    assert "injected" not in response.text
    traces = [
        entry["trace"] for entry in server.log_entries() if entry.get("request_id") == "trace-me" and "trace" in entry
    ]
    assert "an injected bug" in traces[0]
    assert_serves(server.url)


def test_a_lost_gpu_fails_health_and_ends_the_process(faults):
    with faults.server() as server, faults.on("lost"):
        assert_refused(post(f"{server.url}/maxpool2d", SMALL | {"device": 0}), 503, "unavailable")
        for path in HEALTH:
            assert_refused(http_client.get(server.url + path), 503, "unavailable")
        assert server.process.wait(60) == 1
        assert "cudaErrorIllegalAddress" in server.log


def test_a_gpu_lost_while_idle_is_noticed(faults):
    with faults.server("--default-device", "cuda:1") as server:
        assert results(post(f"{server.url}/maxpool2d", SMALL))["device"] == "cuda:1"
        with faults.on("lost-while-idle"):
            assert server.process.wait(60) == 1


@pytest.mark.parametrize(
    ("fault", "cause", "usable"),
    [("no-driver", "the driver is too old", ["cpu"]), ("broken-cuda:0", "NVRTC is missing", ["cpu", "cuda:1"])],
)
def test_a_broken_gpu_is_explained_and_stops_only_a_server_that_needs_it(faults, fault, cause, usable):
    with faults.on(fault):
        with faults.server() as server:
            assert_serves(server.url)
            listing = http_client.get(f"{server.url}/devices").json()
            assert [device["device"] for device in listing["devices"]] == usable
            assert cause in listing["problems"][0] and cause in server.log
            assert_refused(post(f"{server.url}/maxpool2d", SMALL | {"device": 0}), 422, "no_such_device", cause)
        command = [*faults.command, "serve", "--port", "0", "--default-device", "0"]
        ended = subprocess.run(
            command, env=environment(faults.env), cwd=REPOSITORY, capture_output=True, text=True, timeout=120
        )
    assert ended.returncode == 1 and "Traceback" not in ended.stderr
    assert "--default-device" in ended.stderr.splitlines()[-1] and cause in ended.stderr.splitlines()[-1]


def test_it_serves_with_nowhere_to_write_and_no_home(faults):
    with faults.on("read-only"), faults.server("--cpu-backend", "llvm", env={"HOME": "/nonexistent"}) as server:
        assert_serves(server.url)
        assert metric(server.url, "opserve_kernel_compiles_total", device="cpu") > 0
