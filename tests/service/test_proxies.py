"""These tests check the app behind a proxy, and under a prefix."""

import itertools

import numpy as np
from starlette.testclient import TestClient

import opserve_kernels as ok
from harness.calls import (
    JSON,
    MSGPACK,
    SMALL,
    assert_small_answer,
    http_client,
    pack,
    sample,
)
from opserve.http.app import create_app
from opserve.settings import Settings
from opserve_client import Client
from tests.proxy import behind_nginx

HELD = {"input": sample((1, 200, 200)), "kernel_size": 2, "device": "cpu"}
IMAGE = np.random.default_rng(0).standard_normal((1, 3, 224, 224), np.float32)


def test_another_host_can_run_the_app_under_a_prefix():
    with TestClient(create_app(Settings(cpu_backend="numpy", api_key="k")), root_path="/ops") as client:
        assert client.get("/ops/health").status_code == 200
        headers = {"content-type": MSGPACK, "authorization": "Bearer k"}
        assert_small_answer(client.post("/ops/maxpool2d", content=pack(SMALL), headers=headers))
        assert client.post("/ops/maxpool2d", content=pack(HELD), headers=headers).status_code == 200


def test_every_route_behind_a_proxy_with_or_without_a_last_slash(server_url, tmp_path):
    with behind_nginx(server_url, tmp_path) as url:
        calls = {
            ("GET", path): None for path in ("/docs", "/openapi.json", "/assets/api.js", "/v2", "/v2/health/ready")
        }
        for path, operations in http_client.get(f"{url}/openapi.json").json()["paths"].items():
            for method, operation in operations.items():
                calls[method, path] = operation.get("requestBody", {}).get("content", {}).get(JSON, {}).get("example")
        tensor = {"name": "input", "datatype": "FP32", "shape": [1], "data": [1]}
        calls["POST", "/v2/models/maxpool1d/infer"] = {"inputs": [tensor], "parameters": {"kernel_size": 1}}
        for ((method, path), body), slash in itertools.product(calls.items(), ("", "/")):
            reply = http_client.request(method, url + path + slash, json=body, follow_redirects=True)
            assert (reply.status_code, str(reply.url).removesuffix("/")) == (200, url + path)
            assert all("://" not in earlier.headers["location"] for earlier in reply.history)
        np.testing.assert_array_equal(Client(url).max_pool2d(IMAGE, 2), ok.max_pool2d(IMAGE, 2))
