"""These tests check which device runs a request, and how, with fake GPUs."""

import pytest

from harness.calls import (
    SMALL,
    assert_refused,
    assert_serves,
    call,
    header,
    http_client,
    metric,
    post,
    sample,
)
from harness.server import wait_until
from tests.service.test_pipeline import POOL, REQUEST, UP

HEAVY = {"input": sample((1, 64, 64)), "kernel_size": 9, "stride": 1}


@pytest.fixture(scope="module")
def server(faults):
    with faults.server() as running:
        yield running


@pytest.fixture(scope="module")
def compiled(faults):
    with faults.server("--cpu-backend", "llvm", "--threads", "1") as running:
        yield running


def zeros(side):
    return header((1, side, side), "uint8", strides=[0] * 3, data=b"\0")


@pytest.mark.parametrize(
    ("device", "ran_on"),
    [(0, "cuda:0"), (1, "cuda:1"), ("CUDA:1", "cuda:1"), ("cuda", "cuda:0"), (-1, "cpu"), (" CPU", "cpu")],
)
def test_a_named_device_runs_it(server, faults, device, ran_on):
    faults.clear_events()
    reply = call(f"{server.url}/maxpool2d", SMALL | {"device": device})
    assert reply["device"] == ran_on and reply["output"].tolist() == [[[[5, 7], [13, 15]]]]
    assert {event.split()[0] for event in faults.events} == {ran_on}


def test_a_missing_gpu_is_never_replaced(server):
    assert_refused(post(f"{server.url}/maxpool2d", SMALL | {"device": 2}), 422, "no_such_device", "cpu, cuda:0, cuda:1")


def test_auto_takes_a_gpu_only_when_the_copies_pay(server):
    assert call(f"{server.url}/maxpool2d", SMALL)["device"] == "cpu"
    assert call(f"{server.url}/maxpool2d", HEAVY)["device"] == "cuda:0"
    few_taps = {"input": sample((1, 1024, 1024)), "kernel_size": 1, "stride": 64}
    assert call(f"{server.url}/maxpool2d", few_taps)["device"] == "cpu"
    ones = header((1, 1, 1024, 1024), strides=[0] * 4, data=[1])
    assert (
        call(f"{server.url}/depthwise_conv2d", {"input": ones, "weight": ones})["device"] == "cpu"
    )  # one thread's work
    assert call(f"{server.url}/maxpool2d", {"input": ones, "kernel_size": 1024})["device"] == "cuda:0"


def test_auto_serves_a_median_of_a_large_picture(compiled, faults):
    with faults.on("out-of-memory"):  # The fake GPU would take long over it.
        assert post(f"{compiled.url}/medianpool2d", {"input": zeros(2048), "kernel_size": 9, "stride": 1}).is_success


@pytest.mark.parametrize("kernel", [512, 1024])
def test_a_kernel_that_would_run_for_seconds_is_refused_on_a_gpu_and_auto_avoids_it(compiled, kernel):
    url, request = f"{compiled.url}/modepool2d", {"input": zeros(1024), "kernel_size": kernel}
    assert call(url, request)["device"] == "cpu"
    assert_refused(post(url, request | {"device": "cuda"}), 413, "too_large", "cannot be stopped", "--max-work", "cpu")


def test_auto_avoids_whichever_device_would_refuse(faults):
    with faults.server("--max-work", "100000") as tight:
        url = f"{tight.url}/maxpool2d"
        assert post(url, HEAVY | {"device": "cpu"}).status_code == 413
        assert call(url, HEAVY)["device"] == "cuda:0"


@pytest.mark.parametrize(("fault", "kernel"), [("scratch", 11), ("out-of-memory", 9)])
def test_auto_takes_the_cpu_when_the_gpu_lacks_memory(server, faults, fault, kernel):
    url, request = f"{server.url}/maxpool2d", HEAVY | {"kernel_size": kernel}
    with faults.on(fault):
        reply = call(url, request)
    assert reply["device"] == "cpu" and (reply["output"] == call(url, request | {"device": "cpu"})["output"]).all()
    assert metric(server.url, "opserve_inflight_bytes") == 0


def test_auto_knows_that_compiled_pooling_costs_the_same_for_any_window(compiled):
    # In float32, one thread with AVX-512 convolves this sooner than the GPU's estimate, and one with AVX2 does not.
    large_window = {"input": sample((1, 300, 300), "float64"), "kernel_size": 25, "stride": 1}
    large_filter = large_window | {"weight": sample((1, 1, 25, 25), "float64")}
    assert call(f"{compiled.url}/maxpool2d", large_window)["device"] == "cpu"
    assert call(f"{compiled.url}/depthwise_conv2d", large_filter)["device"] == "cuda:0"


def test_each_gpu_runs_two_at_once_and_cuda_is_the_least_busy(server, faults, background):
    faults.clear_events()
    with faults.on("hold"):
        busy = [background(call, f"{server.url}/maxpool2d", HEAVY | {"device": 0}) for _ in range(2)]
        wait_until(lambda: sum("launch" in event for event in faults.events) == 2)
        assert call(f"{server.url}/maxpool2d", SMALL | {"device": "cuda"})["device"] == "cuda:1"
    assert [future.result()["device"] for future in busy] == ["cuda:0"] * 2


def test_a_large_body_is_received_into_pinned_memory(server, faults):
    faults.clear_events()
    call(f"{server.url}/maxpool2d", {"input": sample((2, 512, 512)), "kernel_size": 2, "device": 0})
    assert faults.events[:2] == ["cuda:0 pin", "cuda:0 upload"]


def test_a_pipeline_moves_only_its_inputs_and_outputs(server, faults):
    faults.clear_events()
    last = POOL | {"name": "last", "input": "up.output"}
    request = REQUEST | {"steps": [*REQUEST["steps"], last], "outputs": ["last.output"], "device": 1}
    assert call(f"{server.url}/pipeline", request)["device"] == "cuda:1"
    assert [event.removeprefix("cuda:1 ") for event in faults.events] == [
        *["upload"] * 2,
        "launch depthwise_conv2d output",
        "launch maxpool2d output,indices",
        "launch maxunpool2d output",
        "launch maxpool2d output",
        "download",
    ]


def test_no_step_runs_if_a_later_one_is_wrong(server, faults):
    faults.clear_events()
    assert (
        post(f"{server.url}/pipeline", REQUEST | {"steps": [*REQUEST["steps"][:2], UP | {"stride": 0}]}).status_code
        == 422
    )
    assert faults.events == []


def test_devices_and_metrics_show_the_gpus(server):
    listed = http_client.get(f"{server.url}/devices").json()["devices"]
    assert [(device["device"], device["index"]) for device in listed] == [("cpu", -1), ("cuda:0", 0), ("cuda:1", 1)]
    assert listed[1]["memory_bytes"] == 1 << 30
    assert metric(server.url, "opserve_device_memory_bytes", device="cuda:1") == 4096
    assert metric(server.url, "opserve_kernel_compiles_total", device="cuda:1") == 3  # the windows that it warmed


def test_many_odd_windows_delay_another_requests_kernel_by_one_compile(server, faults, background):
    def poolings(widths):
        steps = [{"name": f"k{k}", "op": "maxpool1d", "input": "x", "kernel_size": k} for k in widths]
        request = {"tensors": {"x": sample((1, 99))}, "steps": steps, "outputs": [f"k{widths[0]}.output"], "device": 0}
        return background(call, f"{server.url}/pipeline", request)

    faults.clear_events()
    with faults.on("hold-compiler"):
        replies = [poolings(range(10, 40)), poolings(range(40, 70))]
        wait_until(lambda: faults.events and metric(server.url, "opserve_compile_queue_length") == 1)
        replies.append(poolings([99]))
        wait_until(lambda: metric(server.url, "opserve_compile_queue_length") == 2)
        assert_serves(server.url, device=0)  # whose kernel is there already
    assert all(reply.result() for reply in replies)
    compiled = [event.split()[-1] for event in faults.events if "compile" in event]
    assert len(compiled) == 61 and compiled.index("99") == 1


def test_scratch_memory_is_limited(server, faults):
    with faults.on("scratch"):
        response = post(f"{server.url}/maxpool2d", SMALL | {"device": 0, "kernel_size": 2, "stride": 1})
    assert_refused(response, 413, "too_large", "scratch", "--max-output-bytes")
