"""What ordinary clients send works, and what cannot work is refused with its cause."""

import base64
import gzip
import io
import itertools
import json

import msgpack
import numpy as np
import pytest

import opserve_kernels as ok
from harness.calls import JSON, MSGPACK, header, http_client
from harness.server import running_server
from opserve_client import Client
from tests.proxy import behind_nginx

SMALL = {"input": header((1, 4), data=[1, 2, 3, 4]), "kernel_size": 2}
IMAGE = np.random.default_rng(0).standard_normal((1, 3, 224, 224), np.float32)
SAME_SIZE = {"kernel_size": 3, "stride": 1, "padding": 1}
ORIGIN = "https://app.example.com"


@pytest.mark.parametrize("indent", [None, 4])
def test_an_image_as_json_numbers_works_both_ways(server_url, indent):
    want = [result.ravel().tolist() for result in ok.max_pool2d(IMAGE, **SAME_SIZE, return_indices=True)]
    body = json.dumps({"input": header(IMAGE.shape, data=IMAGE.tolist()), **SAME_SIZE}, indent=indent)
    reply = http_client.post(f"{server_url}/maxpool2d", content=body).json()
    assert [reply["output"]["data"], reply["indices"]["data"]] == want
    tensor = {"name": "input", "datatype": "FP32", "shape": IMAGE.shape, "data": IMAGE.ravel().tolist()}
    body = json.dumps({"inputs": [tensor], "parameters": SAME_SIZE | {"content_type": "np"}}, indent=indent)
    reply = http_client.post(f"{server_url}/v2/models/maxpool2d/infer", content=body).json()
    assert [output["data"] for output in reply["outputs"]] == want


@pytest.mark.parametrize("cells", [300_000, 600_000], ids=["the reply", "the request"])
def test_too_many_numbers_get_the_protocols_own_advice(server_url, cells):
    tensor = {"name": "input", "datatype": "UINT8", "shape": [cells], "data": [0] * cells}
    body = {"inputs": [tensor], "parameters": {"kernel_size": 1}}
    reply = http_client.post(f"{server_url}/v2/models/maxpool1d/infer", json=body)
    assert (reply.status_code, "binary_data" in reply.text, "base64" in reply.text) == (413, True, False)


@pytest.mark.parametrize("path", ["/", "/devices", "/limits", "/metrics", "/v2/health/ready", "/v2/models/maxpool2d"])
def test_head_is_get_without_a_body(server_url, path):
    head, get = (http_client.request(method, server_url + path) for method in ("HEAD", "GET"))
    assert (head.status_code, head.content, head.headers["content-type"]) == (200, b"", get.headers["content-type"])
    assert http_client.post(server_url + path).headers["allow"] == "GET, HEAD"


@pytest.mark.parametrize("member_bytes", [1, 50, 1000])
def test_gzip_may_have_several_members(server_url, member_bytes):
    text = json.dumps(SMALL).encode()
    packed = b"".join(gzip.compress(text[at : at + member_bytes]) for at in range(0, len(text), member_bytes))
    statuses = [
        http_client.post(f"{server_url}/maxpool1d", content=body, headers={"Content-Encoding": "gzip"}).status_code
        for body in (packed, gzip.compress(b"") + packed, packed[:-1], packed + b"junk", packed + packed[:5])
    ]
    assert statuses == [200, 200, 400, 400, 400]


@pytest.mark.parametrize(
    ("accept", "media_type"),
    [
        ("application/json;q=0, */*", MSGPACK),
        ("application/json;q=0.5, application/*", MSGPACK),
        ("application/msgpack, */*", MSGPACK),
        ("application/msgpack;q=0.5, */*", JSON),
        ("text/html, */*;q=0.8", JSON),
    ],
)
def test_accept_counts_wildcards(server_url, accept, media_type):
    reply = http_client.post(f"{server_url}/maxpool1d", json=SMALL, headers={"Accept": accept})
    assert reply.headers["content-type"] == media_type


def as_npy(array):
    np.save(file := io.BytesIO(), array)
    return file.getvalue()


@pytest.mark.parametrize(
    ("tensor", "found"),
    [
        (header((1, 4), data=[1, None, 3, 4]), "null at position 1"),
        (header((1, 4), "uint8", data=[1, 2, "3", 4]), "a string at position 2"),
        (header((1, 4), data=[True, False, True, True]), "a boolean at position 0"),
        (header((1, 4), data={"0": 1, "1": 2}), "a typed array"),
        (header((1, 4), data={"type": "Buffer", "data": [0] * 16}), "Buffer"),
        (header((1, 4)), "data is missing"),
        (header((1, 4), "bfloat16", data=[1]), "1 values"),
        (header((1, 4), data="data:application/octet-stream;base64,AAAA"), "a data: URL"),
        (header((1, 4), data=str(base64.b64encode(bytes(40_000)))), "repr of bytes"),
        (header((1, 4), data="[1, 2, 3, 4]"), "a list inside a string"),
        (header((1, 4), data=as_npy(np.zeros(4, "f4"))), ".npy file"),
        (header((1, 4), "torch.float32", data=bytes(16)), "'torch.float32'"),
        (header((1, 4), "complex64", data=bytes(32)), "real and imaginary"),
        ([[1, 2, 3, 4]], "not a list"),
        ({b"nd": True, b"type": "<f4", b"kind": b"", b"shape": [1, 4], b"data": bytes(16)}, "msgpack-numpy"),
        (msgpack.ExtType(1, bytes(16)), "a msgpack extension"),
        (header((1, 4), data=msgpack.ExtType(17, bytes(300))), "a msgpack extension"),
    ],
)
def test_other_libraries_values_are_named_with_their_field(server_url, tensor, found):
    body = msgpack.packb(SMALL | {"input": tensor})
    reply = http_client.post(f"{server_url}/maxpool1d", content=body, headers={"Content-Type": MSGPACK})
    assert reply.status_code in (400, 422)
    assert (found in reply.json()["error"], reply.json()["field"]) == (True, "input"), reply.text


@pytest.mark.parametrize("in_process", [False, True])
def test_a_refusal_says_what_does_work(server_url, in_process):
    ops, x = ok if in_process else Client(server_url), np.ones((1, 9), np.float32)
    with pytest.raises(ValueError, match=r"a pair for each axis, such as \[2, 2\]"):
        ops.max_pool1d(x, 3, 1, 2, 2)
    assert ops.max_pool1d(x, 3, 1, [[2, 2]], 2).shape == x.shape
    with pytest.raises(ValueError, match=r"the pair \[\[4, 0\]\]"):
        ops.depthwise_conv1d(x, x[None, :, :3], padding="causal", dilation=2)
    assert ops.depthwise_conv1d(x, x[None, :, :3], padding=[[4, 0]], dilation=2).shape == x.shape
    with pytest.raises(ValueError, match="real and imaginary"):
        ops.depthwise_conv1d(x * 1j, x[None, :, :3] * 1j)


@pytest.mark.parametrize("path", ["stats", "maxpool2d/stats", "maxpool2d/versions/1/stats"])
def test_tritons_statistics_point_to_the_metrics(server_url, path):
    reply = http_client.get(f"{server_url}/v2/models/{path}")
    assert (reply.status_code, "/metrics" in reply.json()["error"]) == (404, True)


def test_pages_on_another_origin(server_url):
    asking = {
        "Origin": ORIGIN,
        "Access-Control-Request-Method": "POST",
        "Access-Control-Request-Headers": "authorization",
    }
    assert "--cors-origin" in http_client.options(f"{server_url}/maxpool1d", headers=asking).json()["error"]
    flags = ["--cors-origin", "HTTPS://App.Example.com:443/page", "--cors-origin", "http://localhost:3000"]
    with running_server(*flags, "--api-key", "k", "--cpu-backend", "numpy", "--max-body-bytes", "1000") as server:
        url, keyed = f"{server.url}/maxpool1d", {"Origin": ORIGIN, "Authorization": "Bearer k"}
        replies = [
            http_client.options(url, headers=asking),
            http_client.post(url, json=SMALL, headers=keyed),
            http_client.post(url, json=SMALL, headers={"Origin": ORIGIN}),
            http_client.post(f"{url}/none", json=SMALL, headers=keyed),
            http_client.post(url, content=bytes(2000), headers=keyed),
            http_client.post(url, json={}, headers=keyed),
        ]
        assert [reply.status_code for reply in replies] == [200, 200, 401, 404, 413, 422]
        assert {reply.headers["access-control-allow-origin"] for reply in replies} == {ORIGIN}
        assert "Retry-After" in replies[-1].headers["access-control-expose-headers"]
        stranger = http_client.post(url, json=SMALL, headers=keyed | {"Origin": "https://other.example.com"})
        assert "access-control-allow-origin" not in stranger.headers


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
