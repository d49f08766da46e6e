"""These tests check how the server drains and exits."""

import signal

import httpx

from harness.calls import (
    assert_refused,
    assert_serves,
    connection,
    http_client,
    post,
    sample,
)
from harness.server import wait_until

HELD = {"input": sample((1, 200, 200)), "kernel_size": 2, "device": "cpu"}


def refuses_connections(url):
    try:
        with connection(url):
            return False
    except ConnectionError:
        return True


def test_sigterm_fails_readiness_serves_on_finishes_and_exits(faults, background):
    with faults.server("--shutdown-delay", "4") as server:
        faults.clear_events()
        with faults.on("hold"):
            in_flight = background(post, f"{server.url}/maxpool2d", HELD)
            wait_until(lambda: faults.events)
            server.process.send_signal(signal.SIGTERM)
            wait_until(lambda: httpx.get(f"{server.url}/health/ready", trust_env=False).status_code == 503)
            assert http_client.get(f"{server.url}/health/live").status_code == 200
            assert_serves(server.url)
            wait_until(lambda: refuses_connections(server.url))
        assert in_flight.result().status_code == 200
        assert server.process.wait(60) == 0


def test_shutdown_does_not_wait_for_ever(faults, background):
    with faults.server("--shutdown-timeout", "0.5") as server, faults.on("hold"):
        faults.clear_events()
        stuck = background(post, f"{server.url}/maxpool2d", HELD)
        wait_until(lambda: faults.events)
        server.process.send_signal(signal.SIGTERM)
        assert server.process.wait(60) == 0
        assert_refused(stuck.result(), 503, "unavailable", "shut down")
