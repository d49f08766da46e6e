"""These tests check admission when the server is full, and work whose client has left."""

import contextlib
import time

import pytest

from harness.calls import (
    MSGPACK,
    assert_refused,
    assert_serves,
    call,
    connection,
    head,
    held,
    http_client,
    metric,
    pack,
    post,
    read_response,
    sample,
    send,
)
from harness.server import wait_until

MIB = 1 << 20
ONE = sample((1, 1, 1, 1))
LARGE = pack({"input": sample((1, 2, 512, 512)), "kernel_size": 2})
HUGE_REPLY = pack({"input": ONE, "indices": ONE.astype("int64") * 0, "output_size": [4096, 4096]})


@pytest.fixture(scope="module")
def patient(faults):
    flags = "--max-inflight-bytes 64MiB --max-queue 2 --queue-timeout 100 --stall-timeout 100 --body-timeout 100"
    with faults.server(*flags.split(), "--default-device", "cpu") as server:
        yield server.url


@pytest.fixture(scope="module")
def hasty(faults):
    flags = "--max-inflight-bytes 64MiB --queue-timeout 0.1 --stall-timeout 2 --body-timeout 4 --default-device cpu"
    with faults.server(*flags.split()) as server:
        yield server.url


@contextlib.contextmanager
def uploading(url, length=32 * MIB):
    """A request that has been admitted, and sends next to nothing."""
    before = held(url)
    with connection(url, head("/maxpool2d", length) + b"\x81") as peer:
        wait_until(lambda: held(url) >= before + length)
        yield peer


@contextlib.contextmanager
def occupied(url, faults, background, mebibytes=40):
    """A request that holds this much, and whose kernel does not end."""
    request = {"input": ONE[0], "indices": ONE[0].astype("int64") * 0, "output_size": [mebibytes * MIB // 4]}
    with faults.on("hold-maxunpool1d"):
        reply = background(post, f"{url}/maxunpool1d", request)
        wait_until(lambda: held(url) >= mebibytes * MIB)
        yield
    assert reply.result().status_code == 200


def test_a_short_queue_then_429_while_small_requests_go_on(patient, faults, background):
    with occupied(patient, faults, background):
        queued = [background(send, f"{patient}/maxpool2d", LARGE, MSGPACK) for _ in range(2)]
        wait_until(lambda: metric(patient, "opserve_queue_length") == 2)
        with connection(patient, head("/maxpool2d", 40 * MIB, extra="Connection: close\r\n") + bytes(40 * MIB)) as peer:
            assert_refused(read_response(peer), 429, "overloaded", "--max-queue is 2")
        assert_serves(patient)
        assert call(f"{patient}/maxpool2d", {"input": sample((1, 200, 200)), "kernel_size": 2})
        assert http_client.get(f"{patient}/health").status_code == 200
    assert [future.result().status_code for future in queued] == [200, 200]
    wait_until(lambda: held(patient) == 0)


def test_a_request_past_the_whole_budget_runs_on_an_idle_server(patient):
    request = {"input": ONE, "indices": ONE.astype("int64") * 0, "output_size": [5000, 5000]}
    assert call(f"{patient}/maxunpool2d", request)["output"].nbytes == 10**8


def test_when_all_wait_for_room_for_results_one_gets_a_429_and_the_other_runs(patient, background):
    x = sample((1, 1, 512, 512))
    body = pack({"input": x, "indices": x.astype("int64") * 0, "kernel_size": 8})
    start = head("/maxunpool2d", len(body)) + body[:-1]
    with connection(patient, start) as first, connection(patient, start) as second:
        wait_until(lambda: held(patient) >= 2 * len(body))
        for peer in (first, second):
            peer.sendall(body[-1:])
        replies = [background(read_response, peer) for peer in (first, second)]
        served, refused = sorted((reply.result() for reply in replies), key=lambda reply: reply.status_code)
    assert served.status_code == 200
    assert_refused(refused, 429, "overloaded", "--max-inflight-bytes")
    wait_until(lambda: held(patient) == 0)


@pytest.mark.parametrize(("length", "peers", "wanted"), [(32 * MIB, 1, 512), (MIB, 4, 200)], ids=["large", "small"])
def test_stalled_uploads_lose_their_room_to_whoever_needs_it(patient, length, peers, wanted):
    with contextlib.ExitStack() as stack:
        stalled = [stack.enter_context(uploading(patient, length)) for _ in range(peers)]
        assert_serves(patient)
        assert call(f"{patient}/maxpool2d", {"input": sample((2, wanted, wanted)), "kernel_size": 2})
        assert_refused(read_response(stalled[0]), 429, "overloaded", "too slow")
    wait_until(lambda: held(patient) == 0)


def test_a_stalled_reader_loses_its_room_to_whoever_needs_it(patient):
    with connection(patient, head("/maxunpool2d", len(HUGE_REPLY)) + HUGE_REPLY) as peer:
        assert peer.recv(12) == b"HTTP/1.1 200"
        assert_serves(patient)
        assert send(f"{patient}/maxpool2d", LARGE, MSGPACK).status_code == 200
        with contextlib.suppress(ConnectionError), peer.makefile("rb") as rest:
            assert len(rest.read()) < 64 * MIB
    wait_until(lambda: held(patient) == 0)


def test_a_slow_peer_is_served_while_nobody_needs_its_room(patient):
    with connection(patient, head("/maxpool2d", len(LARGE))) as peer:
        for at in range(30):
            peer.sendall(LARGE[at : at + 1])
            assert_serves(patient)
            time.sleep(0.1)
        peer.sendall(LARGE[30:])
        assert read_response(peer).status_code == 200


@pytest.mark.parametrize("then", [b"", b"GET /health HTTP/1.1\r\n\r\n"], ids=["alone", "pipelined"])
def test_work_stops_when_its_client_leaves(patient, faults, then):
    faults.clear_events()
    with faults.on("hold"):
        with connection(patient, head("/maxunpool2d", len(HUGE_REPLY)) + HUGE_REPLY + then):
            wait_until(lambda: faults.events)
        wait_until(lambda: held(patient) == 0)


def test_leaving_as_a_large_reply_starts_logs_no_error(default_server):
    url, earlier = default_server.url, len(default_server.log_entries())
    for _ in range(60):
        with connection(url, head("/maxpool2d", len(LARGE)) + LARGE) as peer:
            peer.recv(1)
    wait_until(lambda: held(url) == 0)
    assert [entry for entry in default_server.log_entries()[earlier:] if entry["level"] == "error"] == []


def test_waiting_for_a_worker_ends(hasty, faults, background):
    workers = min(max(2, http_client.get(f"{hasty}/devices").json()["devices"][0]["threads"] // 2), 16)
    request = {"input": sample((1, 80, 80)), "kernel_size": 41, "stride": 1, "padding": 20, "return_indices": False}
    call(f"{hasty}/maxpool2d/shape", request)
    faults.clear_events()
    with faults.on("hold"):
        running = []
        for count in range(1, workers + 1):
            running.append(background(post, f"{hasty}/maxpool2d", request))
            wait_until(lambda count=count: len(faults.events) == count)
        assert_refused(post(f"{hasty}/maxpool2d", request), 429, "overloaded", "no worker", "--queue-timeout is 0.1")
    assert all(reply.result().status_code == 200 for reply in running)


def test_busy_workers_hold_up_no_small_request_and_skip_one_that_hung_up(patient, faults, background):
    workers = min(max(2, http_client.get(f"{patient}/devices").json()["devices"][0]["threads"] // 2), 16)
    heavy = pack({"input": sample((1, 80, 80)), "kernel_size": 41, "stride": 1, "padding": 20, "return_indices": False})
    faults.clear_events()
    with faults.on("hold"):
        running = [background(send, f"{patient}/maxpool2d", heavy, MSGPACK) for _ in range(workers)]
        wait_until(lambda: len(faults.events) == workers)
        with connection(patient, head("/maxpool2d", len(heavy)) + heavy):
            wait_until(lambda: metric(patient, "opserve_device_requests") == workers + 1)
        wait_until(lambda: metric(patient, "opserve_device_requests") == workers)
        assert metric(patient, "opserve_requests_total", route="/maxpool2d", status="499")
        assert call(f"{patient}/maxpool2d", {"input": sample((1, 96, 96)), "kernel_size": 2})
    assert all(future.result().status_code == 200 for future in running)
    assert len(faults.events) == workers + 1


def test_bytes_are_held_until_the_reply_is_taken_or_the_client_goes(patient):
    with connection(patient, head("/maxunpool2d", len(HUGE_REPLY)) + HUGE_REPLY) as peer:
        assert peer.recv(12) == b"HTTP/1.1 200"
        assert held(patient) >= 64 * MIB
    wait_until(lambda: held(patient) == 0)


def test_waiting_in_the_queue_ends(hasty, faults, background):
    with faults.on("hold"):
        first = background(send, f"{hasty}/maxunpool2d", HUGE_REPLY, MSGPACK)
        wait_until(lambda: held(hasty) >= 64 * MIB)
        assert_refused(send(f"{hasty}/maxpool2d", LARGE, MSGPACK), 429, "overloaded", "--queue-timeout is 0.1")
    first.exception()
    wait_until(lambda: held(hasty) == 0)


def test_many_small_requests_at_once_are_all_served_beside_a_full_server(patient, faults, background):
    """Together they need more than their own budget, so some wait: but never for the large one."""
    with occupied(patient, faults, background, mebibytes=64):
        request = {"input": sample((1, 400, 400)), "kernel_size": 2, "return_indices": False}
        replies = [background(post, f"{patient}/maxpool2d", request) for _ in range(24)]
        assert [reply.result().status_code for reply in replies] == [200] * 24
