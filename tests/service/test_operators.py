"""Every operator through a real server, against the plain-loop oracle."""

import numpy as np
import pytest

from harness import oracle
from harness.calls import (
    FORMS,
    SMALL,
    assert_invalid,
    assert_refused,
    call,
    dtype_of,
    header,
    message_of,
    post,
    sample,
)
from harness.cases import CASES, DTYPES
from tests.compare import assert_identical

LOWEST = -np.inf


@pytest.mark.parametrize("layout", [None, "channels_last"])
@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("operator", CASES)
def test_results(server_url, operator, form, layout):
    request, expected = CASES[operator]
    request = request | {"device": "cpu", "output_layout": layout}
    reply = call(f"{server_url}/{operator}", request, form)
    assert reply.pop("device") == "cpu" and reply.keys() == expected.keys()
    for name, want in expected.items():
        np.testing.assert_array_equal(reply[name], want, strict=True)
    first = next(iter(reply.values()))
    assert (np.moveaxis(first, 1, -1) if layout else first).flags.c_contiguous


@pytest.mark.parametrize("operator", CASES)
def test_shape_needs_no_data(server_url, operator):
    request, expected = CASES[operator]
    headers = {k: header(v.shape, v.dtype.name) if isinstance(v, np.ndarray) else v for k, v in request.items()}
    shapes = message_of(post(f"{server_url}/{operator}/shape", headers, "base64"))
    assert shapes == {name: header(want.shape, want.dtype.name) for name, want in expected.items()}


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("dtype", DTYPES)
def test_every_dtype(server_url, dtype, form):
    x = sample((1, 2, 5, 5), dtype)
    reply = call(
        f"{server_url}/maxpool2d", {"input": x, "kernel_size": 3, "padding": 1, "indices_dtype": "int32"}, form
    )
    y, indices = oracle.max_pool(x, [(3, 3, 1, 1, 1)] * 2)
    assert_identical(reply["output"], y)
    assert_identical(reply["indices"], indices.astype(np.int32))


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize(
    ("dtype", "values", "winner"),
    [
        ("float32", [np.nan, 9, np.nan], 2),
        ("float32", [LOWEST, LOWEST, LOWEST], 0),
        ("float32", [1, np.inf, np.inf], 1),
        ("float32", [-0.0, 0.0, -1], 0),
        ("float32", [1e-45, 3e-45, 0], 1),
        ("int64", [2**62, 2**62 + 1, -(2**63)], 1),
    ],
)
def test_special_values_cross_the_wire(server_url, form, dtype, values, winner):
    x = np.array([values], dtype_of(dtype))
    reply = call(f"{server_url}/maxpool1d", {"input": x, "kernel_size": 3}, form)
    assert_identical(reply["output"], x[:, winner, None])
    assert reply["indices"].tolist() == [[winner]]


@pytest.mark.parametrize(
    ("fields", "window"),
    [
        ({"kernel_size": [2], "stride": []}, [(2, 2, 1, 0, 0)] * 2),
        ({"kernel_size": [2, 3], "stride": [1, 2], "dilation": [2, 1]}, [(2, 1, 2, 0, 0), (3, 2, 1, 0, 0)]),
        ({"kernel_size": 2, "stride": 1, "padding": "same"}, [(2, 1, 1, 0, 1)] * 2),
        ({"kernel_size": 3, "padding": [[2, 0], [0, 1]]}, [(3, 3, 1, 2, 0), (3, 3, 1, 0, 1)]),
        ({"kernel_size": 2, "padding": 1, "ceil_mode": True}, [(2, 2, 1, 1, 1)] * 2),
        ({"kernel_size": 2, "stride": 2**31 - 1}, [(2, 2**31 - 1, 1, 0, 0)] * 2),
        (
            dict.fromkeys(["stride", "padding", "dilation", "ceil_mode", "return_indices", "indices_dtype", "device"])
            | {"kernel_size": 2},
            [(2, 2, 1, 0, 0)] * 2,
        ),
    ],
)
def test_ways_to_write_a_window(server_url, fields, window):
    x = sample((1, 2, 6, 7))
    reply = call(f"{server_url}/maxpool2d", {"input": x[0], **fields})
    y, indices = oracle.max_pool(x, window, fields.get("ceil_mode"))
    assert_identical(reply["output"], y[0])
    assert_identical(reply["indices"], indices[0])


@pytest.mark.parametrize("form", FORMS)
def test_an_empty_batch_and_no_indices(server_url, form):
    reply = call(
        f"{server_url}/maxpool2d", {"input": sample((0, 2, 4, 4)), "kernel_size": 2, "return_indices": False}, form
    )
    assert set(reply) == {"output", "device"} and reply["output"].shape == (0, 2, 2, 2)


@pytest.mark.parametrize("strides", [(48, 1, 12, 3), (0, 30, 7, 2), (2**62, 0, 0, 1), (0, 0, 0, 0)])
@pytest.mark.parametrize("as_list", [False, True])
def test_strided_input(server_url, strides, as_list):
    storage = sample((100,))
    x = np.ndarray((1, 3, 4, 4), np.float32, storage, strides=[0, *(4 * stride for stride in strides[1:])])
    tensor = header(x.shape, strides=strides, data=storage.tolist() if as_list else storage.tobytes())
    message = message_of(post(f"{server_url}/maxpool2d", {"input": tensor, "kernel_size": 2}))
    assert "strides" not in message["output"]
    assert_identical(
        call(f"{server_url}/maxpool2d", {"input": tensor, "kernel_size": 2})["output"],
        oracle.max_pool(x, [(2, 2, 1, 0, 0)] * 2)[0],
    )


@pytest.mark.parametrize("form", ["msgpack", "base64"])
def test_large_tensors_and_reused_buffers(server_url, form):
    """The second unpooling gets the first one's buffers, and must show none of their bytes."""
    for seed in (1, 2):
        x = np.random.default_rng(seed).random((2, 8, 256, 256), np.float32) + 1
        pooled = call(f"{server_url}/maxpool2d", {"input": x, "kernel_size": 2}, form)
        assert_identical(pooled["output"], x.reshape(2, 8, 128, 2, 128, 2).max((3, 5)))
        request = {"input": pooled["output"], "indices": pooled["indices"], "kernel_size": 2}
        want = np.zeros((16, 256 * 256), np.float32)
        np.put_along_axis(want, pooled["indices"].reshape(16, -1), pooled["output"].reshape(16, -1), 1)
        assert_identical(call(f"{server_url}/maxunpool2d", request, form)["output"], want.reshape(x.shape))


def tensor(**changes):
    return {"input": header((1, 1, 2, 2), data=bytes(16)) | changes}


@pytest.mark.parametrize("form", ["msgpack", "base64"])
@pytest.mark.parametrize(
    ("changes", "field", "words"),
    [
        ({"padding": 2}, "padding", "at most 1"),
        ({"stride": 0}, "stride", "stride 0"),
        ({"kernel_size": True}, "kernel_size", "True"),
        ({"kernel_size": 1.5}, "kernel_size", "1.5"),
        ({"kernel_size": [2, 2, 2]}, "kernel_size", "3 entries"),
        ({"kernel_size": 5}, "kernel_size", "empty"),
        ({"kernel_size": None}, "kernel_size", "required"),
        ({"kernel_size": None, "kernel": 2}, "kernel", "did you mean 'kernel_size'"),
        ({"strid": None}, "strid", "did you mean 'stride'"),
        ({"ceil_mode": "yes"}, "ceil_mode", "true or false"),
        ({"output_layout": "nhwc"}, "output_layout", "channels_last"),
        ({"device": "tpu"}, "device", "'tpu'"),
        ({"device": True}, "device", "True"),
        ({"input": [[1.25, 2.5]]}, "input", "not a list"),
        (tensor(dtype="float128"), "input", "'float32'"),
        (tensor(shape=[1, 0, 2, 2], data=b""), "input", "only the batch axis"),
        (tensor(shape=[4]), "input", "(N, C, H, W)"),
        (tensor(shape=[1, 1, -2, 2]), "input", "input.shape[2] is -2"),
        (tensor(shape=[1, True, 2, 2]), "input", "input.shape[1] is True"),
        (tensor(data=bytes(12)), "input", "12 bytes"),
        (tensor(data=bytes(20)), "input", "needs 16"),
        (tensor(data=None), "input", "data is missing; it must be"),
        (tensor(data="not base64!"), "input", "base64"),
        (tensor(strides=[1, 1]), "input", "one entry per axis"),
        (tensor(strides=[4, 4, -2, 1]), "input", "strides[2]"),
        (tensor(strides=[4, 4, 2**40, 1]), "input", "16 bytes"),
        (tensor(stride=[4, 4, 2, 1]), "input", "did you mean 'strides'"),
        (tensor(data=[[1, 2], [3]]), "input", "different lengths"),
        (tensor(data=[1, 2, [3, 4], 5]), "input", "position 2"),
        (tensor(data=[1, 2, None, 4]), "input", "position 2"),
        (tensor(data=[1, True, 3, 4]), "input", "position 1"),
        (tensor(data=[1, 2, 3, 1e10], dtype="float16"), "input", "too large for float16"),
        (tensor(data=[1, 2, 3, 256], dtype="uint8"), "input", "0 to 255"),
        (tensor(data=[1, 2, 3, 0.5], dtype="int8"), "input", "whole number"),
        (tensor(data=[1, 2, 3, "NaN"], dtype="int8"), "input", "position 3"),
        (tensor(data=[1, 2, 3, 2.0**63], dtype="int64"), "input", "position 3"),
        (tensor(shape=[1, 2, 3], data=[[1, 2], [3, 4], [5, 6]]), "input", "nested as [3, 2]"),
    ],
)
def test_refusals_name_operator_field_and_cause(server_url, form, changes, field, words):
    response = post(f"{server_url}/maxpool2d", SMALL | changes, form)
    assert_invalid(response, field, words)
    assert response.json()["error"].startswith("maxpool2d: ") and "1.25" not in response.text


def test_a_cached_plan_does_not_take_true_for_one(server_url):
    call(f"{server_url}/maxpool2d", SMALL | {"kernel_size": 1})
    assert_invalid(post(f"{server_url}/maxpool2d", SMALL | {"kernel_size": True}), "kernel_size")


def test_a_bad_index_gives_its_position_and_value(server_url):
    request = {"input": sample((1, 1, 2)), "indices": np.array([[[1, 77]]]), "kernel_size": 2}
    assert_invalid(post(f"{server_url}/maxunpool1d", request), "indices", "77", "[0, 0, 1]")


@pytest.mark.parametrize("route", ["maxpool2d", "maxpool2d/shape"])
@pytest.mark.parametrize("device", [63, "cuda:63", "CUDA:63"])
def test_a_missing_device_lists_those_there_are(server_url, route, device):
    response = post(f"{server_url}/{route}", SMALL | {"device": device})
    assert_refused(response, 422, "no_such_device", "cuda:63", "has cpu", field="device")


def test_a_broadcast_gradient_reads_only_its_one_element(server_url):
    gradient = header((1, 1, 1 << 17), strides=[0, 0, 0], data=np.float32([1] + [1000] * 64).tobytes())
    ones = {"input": np.ones((1, 1, 1 << 17), np.float32), "weight": np.ones((1, 1, 1), np.float32)}
    reply = call(f"{server_url}/depthwise_conv1d_backward", ones | {"grad_output": gradient})
    assert reply["grad_bias"].item() == reply["grad_weight"].item() == 1 << 17
