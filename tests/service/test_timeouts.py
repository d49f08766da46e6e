"""These tests check that the server gives up on a peer that stalls."""

import contextlib
import time

import pytest

from harness.calls import (
    assert_refused,
    connection,
    head,
    held,
    pack,
    read_response,
    sample,
)
from harness.server import wait_until

MIB = 1 << 20
ONE = sample((1, 1, 1, 1))
HUGE_REPLY = pack({"input": ONE, "indices": ONE.astype("int64") * 0, "output_size": [4096, 4096]})


@pytest.fixture(scope="module")
def hasty(faults):
    flags = "--max-inflight-bytes 64MiB --queue-timeout 0.1 --stall-timeout 2 --body-timeout 4 --default-device cpu"
    with faults.server(*flags.split()) as server:
        yield server.url


def test_stalls_in_headers_and_body(hasty):
    silent, in_headers = connection(hasty), connection(hasty, b"POST /maxpool2d HTTP/1.1\r\nHost")
    with silent as first, in_headers as second, connection(hasty, head("/maxpool2d", 9 * MIB) + bytes(MIB)) as third:
        assert first.recv(1) == b""
        assert_refused(read_response(second), 408, "timeout", "headers", "--stall-timeout is 2")
        assert_refused(read_response(third), 408, "timeout", f"after {MIB} bytes", "--stall-timeout is 2")
        assert held(hasty) == 0


def test_a_trickling_body_times_out(hasty, background):
    with connection(hasty, head("/maxpool2d", MIB)) as peer:
        reply = background(read_response, peer)
        wait_until(lambda: peer.send(b"\0") and reply.done())
    assert_refused(reply.result(), 408, "timeout", "--body-timeout is 4")


def test_a_client_that_stops_reading_is_dropped(hasty):
    with connection(hasty, head("/maxunpool2d", len(HUGE_REPLY)) + HUGE_REPLY) as peer:
        assert peer.recv(12) == b"HTTP/1.1 200"
        wait_until(lambda: held(hasty) == 0)
        with contextlib.suppress(ConnectionError), peer.makefile("rb") as rest:
            assert len(rest.read()) < 64 * MIB


def test_a_client_that_reads_too_slowly_is_dropped(hasty):
    taken = 0
    with connection(hasty, head("/maxunpool2d", len(HUGE_REPLY)) + HUGE_REPLY) as peer:
        with contextlib.suppress(ConnectionError):
            while piece := peer.recv(MIB // 8):
                taken += len(piece)
                time.sleep(0.02)  # at most 25 MiB before --body-timeout, and never a stall
        assert 0 < taken < 64 * MIB
        wait_until(lambda: held(hasty) == 0)
