"""These tests check tensors whose data is a list of numbers."""

import json

import numpy as np
import pytest

import opserve_kernels as ok
from harness.calls import (
    SMALL,
    assert_small_answer,
    header,
    http_client,
    message_of,
    post,
    send,
)

IMAGE = np.random.default_rng(0).standard_normal((1, 3, 224, 224), np.float32)
SAME_SIZE = {"kernel_size": 3, "stride": 1, "padding": 1}


@pytest.fixture
def url(server_url):
    return f"{server_url}/maxpool2d"


def test_whole_floats_are_integers(url):
    tensor = header([1.0, 1, 4.0, 4], "int32", strides=[16, 16.0, 4.0, 1], data=[float(v) for v in range(16)])
    assert_small_answer(post(url, {"input": tensor, "kernel_size": 2.0, "stride": [2.0, 2], "device": -1.0}, "lists"))


@pytest.mark.parametrize("nesting", [(16,), (4, 4), (1, 1, 4, 4)])
def test_nested_lists_give_flat_lists(url, nesting):
    tensor = header((1, 1, 4, 4), data=SMALL["input"].reshape(nesting).tolist())
    assert message_of(post(url, SMALL | {"input": tensor}, "lists"))["output"]["data"] == [5, 7, 13, 15]


def test_bare_nan_comes_back_as_valid_json(server_url):
    body = b'{"input": {"dtype": "float32", "shape": [1, 3], "data": [NaN, -Infinity, "Infinity"]}, "kernel_size": 1}'
    assert message_of(send(f"{server_url}/maxpool1d", body))["output"]["data"] == ["NaN", "-Infinity", "Infinity"]


def test_one_binary_tensor_makes_the_reply_binary(server_url):
    request = {"input": SMALL["input"], "weight": header((1, 1, 1, 1), data=[2])}
    assert isinstance(message_of(post(f"{server_url}/depthwise_conv2d", request))["output"]["data"], bytes)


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
