"""These tests check that a refusal is short, and names its field and its cause."""

import base64
import io
import json

import msgpack
import numpy as np
import pytest

import opserve_kernels as ok
from harness.calls import (
    MSGPACK,
    SMALL,
    assert_invalid,
    assert_refused,
    connection,
    header,
    http_client,
    post,
    read_response,
    send,
    to_wire,
)
from opserve_client import Client

SIGNAL = {"input": header((1, 4), data=[1, 2, 3, 4]), "kernel_size": 2}


@pytest.fixture
def url(server_url):
    return f"{server_url}/maxpool2d"


def as_npy(array):
    np.save(file := io.BytesIO(), array)
    return file.getvalue()


@pytest.mark.parametrize("text", ["\ud800", "x" * 100_000, "\0\r\n<b>"], ids=["surrogate", "long", "control"])
def test_odd_text_anywhere_is_a_short_refusal(url, text):
    tensor = to_wire(SMALL["input"], "base64")
    for changes in ({text: 1}, {"device": text}, {"padding": text}, {"input": tensor | {"dtype": text}}):
        response = post(url, SMALL | changes, "base64")
        assert_refused(response, 422, "invalid_argument")
        assert len(response.content) < 1000 and json.dumps(response.json(), ensure_ascii=False).encode()


def test_a_huge_integer_is_named_briefly(url):
    assert_invalid(post(url, SMALL | {"stride": 10**4000}, "base64"), "stride", "out of range")


def test_other_refusals_use_the_envelope(server_url, url):
    assert_refused(send(url, b"1,2", "text/csv"), 415, "unsupported_media_type", "text/csv")
    assert_refused(send(url, b"{}", content_encoding="br"), 415, "unsupported_media_type", "'br'")
    assert_refused(post(f"{server_url}/max_pool2d", SMALL), 404, "not_found", "did you mean '/maxpool2d'")
    assert_refused(send(f"{server_url}/devices", b"{}"), 405, "method_not_allowed", "GET")
    wrong_method = http_client.get(url)
    assert_refused(wrong_method, 405, "method_not_allowed", "POST")
    assert wrong_method.headers["allow"] == "POST"
    with connection(server_url, b"hello\r\n\r\n") as peer:
        assert_refused(read_response(peer), 400, "malformed_body", "HTTP")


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
    body = msgpack.packb(SIGNAL | {"input": tensor})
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
