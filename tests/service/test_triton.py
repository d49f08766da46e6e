"""The Open Inference Protocol, through Triton's own client."""

import json

import numpy as np
import pytest
import tritonclient.http as triton
from tritonclient.utils import InferenceServerException, np_to_triton_dtype

from harness import oracle
from harness.calls import SMALL, assert_invalid, assert_refused, sample, send
from harness.cases import CASES, DTYPES
from tests.compare import assert_identical

X = sample((2, 3, 6, 7))


@pytest.fixture
def client(server_url):
    with triton.InferenceServerClient(server_url.removeprefix("http://"), network_timeout=120) as connected:
        yield connected


def tensor(name, array, binary=True):
    return triton.InferInput(name, array.shape, np_to_triton_dtype(array.dtype)).set_data_from_numpy(array, binary)


def pool(client, x=X, parameters=None, **options):
    return client.infer(
        "maxpool2d", [tensor("input", x)], parameters={"kernel_size": 2} | (parameters or {}), **options
    )


def test_there_is_no_cuda_shared_memory_to_list_or_unregister(client):
    client.unregister_cuda_shared_memory()
    client.unregister_cuda_shared_memory("input")
    assert client.get_cuda_shared_memory_status() == []
    with pytest.raises(InferenceServerException, match="CUDA shared memory is not supported"):
        client.register_cuda_shared_memory("input", b"aGFuZGxl", 0, 64)


def test_health_and_metadata(client):
    assert client.is_server_live() and client.is_server_ready()
    assert client.is_model_ready("maxpool2d") and client.is_model_ready("maxpool2d", "1")
    assert not client.is_model_ready("maxpool2d", "2") and not client.is_model_ready("resnet")
    assert client.get_server_metadata()["extensions"] == ["binary_tensor_data", "model_configuration"]
    assert {model["name"] for model in client.get_model_repository_index()} == set(CASES)
    metadata, config = client.get_model_metadata("maxpool3d", "1"), client.get_model_config("depthwise_conv1d")
    assert metadata["outputs"][1] == {"name": "indices", "datatype": "INT64", "shape": [-1] * 5}
    assert config["input"][2] == {"name": "bias", "data_type": "TYPE_FP32", "dims": [-1], "optional": True}


@pytest.mark.parametrize("binary", [True, False])
@pytest.mark.parametrize("operator", CASES)
def test_every_operator(client, operator, binary):
    request, expected = CASES[operator]
    inputs = [tensor(name, value, binary) for name, value in request.items() if isinstance(value, np.ndarray)]
    fields = {name: value for name, value in request.items() if not isinstance(value, np.ndarray)}
    parameters = {name: ",".join(map(str, v)) if isinstance(v, tuple) else v for name, v in fields.items()}
    outputs = None if binary else [triton.InferRequestedOutput(name, binary_data=False) for name in expected]
    result = client.infer(operator, inputs, outputs=outputs, parameters=parameters)
    for name, want in expected.items():
        np.testing.assert_array_equal(result.as_numpy(name), want, strict=True)
        assert ("parameters" in result.get_output(name)) == binary


@pytest.mark.parametrize("dtype", DTYPES)
def test_every_dtype(client, dtype):
    x = sample(X.shape, dtype)
    assert_identical(pool(client, x).as_numpy("output"), oracle.max_pool(x, [(2, 2, 1, 0, 0)] * 2)[0])


@pytest.mark.parametrize(
    ("parameters", "window"),
    [
        ({"kernel_size": "3, 2", "stride": "1"}, [(3, 1, 1, 0, 0), (2, 1, 1, 0, 0)]),
        ({"kernel_size": "(3, 2)", "stride": "", "ceil_mode": "False"}, [(3, 3, 1, 0, 0), (2, 2, 1, 0, 0)]),
        ({"padding": "[1,0],[0,1]", "device": "cpu"}, [(2, 2, 1, 1, 0), (2, 2, 1, 0, 1)]),
        ({"padding": "same", "stride": 1}, [(2, 1, 1, 0, 1)] * 2),
    ],
)
def test_parameters_as_text(client, parameters, window):
    assert_identical(pool(client, X, parameters).as_numpy("output"), oracle.max_pool(X, window)[0])


def test_binary_and_json_mix_and_special_values_survive(client):
    x = np.array([[[np.nan, np.inf, 1, 2]]], np.float32)
    inputs = [tensor("indices", np.array([[[3, 2, 1, 0]]])), tensor("input", x, binary=False)]
    outputs = [triton.InferRequestedOutput("output", binary_data=False)]
    result = client.infer("maxunpool1d", inputs, outputs=outputs, parameters={"output_size": "4"})
    assert_identical(result.as_numpy("output"), x[..., ::-1])


def test_chosen_outputs_id_and_the_protocols_own_parameters(client):
    outputs = [triton.InferRequestedOutput("indices")]
    result = pool(client, outputs=outputs, request_id="r-7", priority=3, timeout=10, sequence_id=5, model_version="1")
    reply = result.get_response()
    assert (reply["id"], reply["model_name"], [o["name"] for o in reply["outputs"]]) == (
        "r-7",
        "maxpool2d",
        ["indices"],
    )
    assert_identical(result.as_numpy("indices"), oracle.max_pool(X, [(2, 2, 1, 0, 0)] * 2)[1])


@pytest.mark.parametrize("compression", [None, "gzip", "deflate"])
def test_large_and_compressed_requests(client, compression):
    x = np.random.default_rng(0).random((2, 4, 256, 256), np.float32)
    result = pool(client, x, request_compression_algorithm=compression, response_compression_algorithm="gzip")
    assert_identical(result.as_numpy("output"), x.reshape(2, 4, 128, 2, 128, 2).max((3, 5)))


@pytest.mark.parametrize(
    ("options", "status", "words"),
    [
        ({"parameters": {"padding": 2}}, "422", "maxpool2d: padding 2"),
        ({"parameters": {"strid": 2}}, "422", "did you mean 'stride'"),
        ({"parameters": {"output_layout": "channels_last"}}, "422", "no strides"),
        (
            {"parameters": {"kernel_size": 2**14, "stride": 1, "padding": "[16383,16383],[16383,16383]"}},
            "413",
            "--max-output-bytes",
        ),
        ({"outputs": [triton.InferRequestedOutput("outptu")]}, "422", "did you mean 'output'"),
        ({"outputs": [triton.InferRequestedOutput("output", class_count=3)]}, "422", "classification"),
        ({"x": X.astype(bytes).astype(object)}, "422", "'BYTES'"),
        ({"model_version": "2"}, "404", "no version '2'"),
    ],
)
def test_errors_reach_the_client(client, options, status, words):
    with pytest.raises(InferenceServerException) as caught:
        pool(client, **options)
    assert caught.value.status() == status and words in caught.value.message()


def test_requests_that_no_client_would_build(server_url):
    url, data = f"{server_url}/v2/models/maxpool2d/infer", SMALL["input"].tobytes()
    entry = {"name": "input", "datatype": "FP32", "shape": [1, 4, 4], "parameters": {"binary_data_size": 64}}

    def infer(inputs, binary=data, length=None):
        text = json.dumps({"inputs": inputs, "parameters": {"kernel_size": 2}}).encode()
        return send(url, text + binary, None, inference_header_content_length=length or str(len(text)))

    assert infer([entry]).json()["outputs"][0]["data"] == [5, 7, 13, 15]
    for length in ("-1", "many", "9999"):
        assert_refused(infer([entry], length=length), 400, "malformed_body", "Inference-Header-Content-Length")
    for binary in (data[:-1], data + b"\0"):
        assert_refused(infer([entry], binary), 400, "malformed_body", "add up to 64")
    assert_invalid(infer([entry, entry], data * 2), "input", "twice")
    assert_invalid(infer([entry | {"name": "INPUT0"}]), "INPUT0", "did you mean 'input'")
    assert_invalid(infer([], b""), "input", "required")
    assert_invalid(infer([7], b""), "inputs", "must be a map")


LISTED = {"name": "input", "datatype": "FP32", "shape": [1, 4, 4], "data": list(range(16))}


def infer_with(server_url, changes):
    request = {"inputs": [LISTED], "parameters": {"kernel_size": 2}} | changes
    return send(f"{server_url}/v2/models/maxpool2d/infer", json.dumps(request).encode())


@pytest.mark.parametrize(
    ("changes", "field", "words"),
    [
        ({"stride": 1}, "stride", "go in its parameters"),
        ({"output": [{"name": "indices"}]}, "output", "outputs"),
        ({"model_name": "minpool2d"}, "model_name", "the path asks for 'maxpool2d'"),
        ({"inputs": [LISTED | {"strides": [16, 1, 4]}]}, "strides", "no meaning"),
        ({"inputs": [LISTED | {"parameters": {"nodata": 15}}]}, "nodata", "no meaning"),
        ({"inputs": [LISTED | {"parameters": {"binary_data_size": 0}}]}, "input", "both data and"),
        ({"parameters": {"kernel_size": 2, "input": 1}}, "input", "is a tensor"),
        ({"parameters": {"kernel_size": 2, "binary_data_output": "yes"}}, "binary_data_output", "true or false"),
        ({"outputs": [{"name": "output"}] * 2}, "output", "twice"),
        ({"outputs": [{"name": "output", "parameters": {"shared_memory_byte_size": 16}}]}, "output", "no shared_"),
    ],
)
def test_no_part_of_a_request_is_ignored(server_url, changes, field, words):
    assert_invalid(infer_with(server_url, changes), field, words)


def test_what_other_clients_of_the_protocol_add_is_accepted(server_url):
    changes = {"model_name": "maxpool2d", "inputs": [LISTED | {"parameters": {"content_type": "np"}}]}
    assert infer_with(server_url, changes).json()["outputs"][0]["data"] == [5, 7, 13, 15]
