"""These tests run the shipped nginx configuration."""

import socket

import httpx
import numpy as np
import pytest

import opserve_kernels as ok
from harness.server import running_server
from opserve_client import Client, UnauthorizedError
from tests.client.scripted import scripted_server
from tests.compare import assert_identical
from tests.proxy import behind_nginx

LARGE = np.random.default_rng(0).standard_normal((1, 2000, 2000), np.float32)


def test_requests_are_spread_over_the_replicas_that_are_up(tmp_path):
    with scripted_server() as first, scripted_server() as second, socket.socket() as down:
        down.bind(("127.0.0.1", 0))
        replicas = [first.url, f"http://127.0.0.1:{down.getsockname()[1]}", second.url]
        with behind_nginx(replicas, tmp_path) as url, Client(url, retries=0) as ops:
            for _ in range(12):
                ops.max_pool2d(LARGE[:, :100], 2)
    assert len(first.seen) + len(second.seen) == 12
    assert min(len(first.seen), len(second.seen)) >= 3
    assert len(first.ports) == len(second.ports) == 1  # The connections to the replicas are kept open.


def test_a_client_cannot_choose_its_forwarded_address(tmp_path):
    with scripted_server() as replica, behind_nginx(replica.url, tmp_path) as url:
        httpx.get(f"{url}/devices", headers={"X-Forwarded-For": "somebody else"})
    assert replica.seen[0].headers["X-Forwarded-For"] == "127.0.0.1"


def test_the_service_itself_answers_or_refuses_a_large_body(tmp_path):
    flags = ["--cpu-backend", "numpy", "--api-key", "sesame", "--max-body-bytes", "20MiB"]
    with running_server(*flags) as server, behind_nginx(server.url, tmp_path) as url:
        with Client(url, api_key="sesame", retries=0) as ops:
            assert_identical(ops.max_pool2d(LARGE, 2), ok.max_pool2d(LARGE, 2))
        with Client(url, retries=0) as ops, pytest.raises(UnauthorizedError):
            ops.max_pool2d(LARGE[:, :100], 2)
        reply = httpx.post(f"{url}/maxpool2d", content=bytes(21 << 20), headers={"Authorization": "Bearer sesame"})
        assert (reply.status_code, reply.json()["code"]) == (413, "too_large")
