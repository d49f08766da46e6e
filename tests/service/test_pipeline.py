import numpy as np
import pytest

from harness import arithmetic_oracle, oracle
from harness.calls import FORMS, as_pipeline, assert_invalid, assert_refused, call, from_wire, header, post, sample
from opserve.engine.cost import Allowance
from opserve.requests.planning import Planner
from opserve.settings import Settings
from opserve_core.operators import ARITHMETIC_STEPS
from tests.compare import assert_identical

X, W = sample((2, 3, 6, 8)), sample((3, 1, 3, 3), seed=1)
CONV = {"name": "conv", "op": "depthwise_conv2d", "input": "x", "weight": "w", "padding": 1}
POOL = {"name": "pool", "op": "maxpool2d", "input": "conv.output", "kernel_size": 2}
UP = {"name": "up", "op": "maxunpool2d", "input": "pool.output", "indices": "pool.indices", "kernel_size": 2}
REQUEST = {"tensors": {"x": X, "w": W}, "steps": [CONV, POOL, UP], "outputs": ["up.output"], "device": "cpu"}


def chain(length):
    """Steps that each copy the one before."""
    sources = ["x", *(f"s{at}.output" for at in range(length))]
    steps = [{"name": f"s{at}", "op": "maxpool2d", "input": sources[at], "kernel_size": 1} for at in range(length)]
    return {"steps": steps, "outputs": sources[-1:]}


@pytest.mark.parametrize("layout", ["row_major", "channels_last"])
@pytest.mark.parametrize("form", FORMS)
def test_conv_pool_unpool(server_url, form, layout):
    changes = {"outputs": ["up.output", "pool.indices"], "output_layout": layout}
    reply = call(f"{server_url}/pipeline", REQUEST | changes, form)
    y, indices = oracle.max_pool(oracle.depthwise_conv(X, W, None, [(3, 1, 1, 1, 1)] * 2), [(2, 2, 1, 0, 0)] * 2)
    assert reply["device"] == "cpu" and list(reply["outputs"]) == changes["outputs"]
    assert (reply["outputs"]["up.output"] == oracle.max_unpool(y, indices, X.shape[2:])).all()
    assert_identical(reply["outputs"]["pool.indices"], indices)
    assert all(array.flags.c_contiguous == (layout == "row_major") for array in reply["outputs"].values())


def test_any_names_serve(server_url):
    steps = [POOL | {"name": "layer1.0 é", "input": "data"}]
    reply = call(f"{server_url}/pipeline", {"tensors": {"data": X}, "steps": steps, "outputs": ["layer1.0 é.output"]})
    assert reply["outputs"]["layer1.0 é.output"].shape == (2, 3, 3, 4)


def test_64_steps_and_no_more(server_url):
    assert_identical(call(f"{server_url}/pipeline", REQUEST | chain(64))["outputs"]["s63.output"], X)
    response = post(f"{server_url}/pipeline", REQUEST | chain(65))
    assert_refused(response, 413, "too_large", "--max-steps is 64", field="steps")


def test_intermediates_are_freed_and_unread_indices_are_not_made():
    job = Planner(Settings()).pipeline({"tensors": {"x": header(X.shape)}} | chain(10), Allowance(1 << 30))
    assert job.peak_bytes == 2 * X.nbytes


@pytest.mark.parametrize(
    ("changes", "field", "words"),
    [
        ({"steps": [CONV, POOL | {"padding": 5}, UP]}, "padding", ["steps[1] ('pool')", "maxpool2d"]),
        ({"steps": [CONV, POOL | {"strid": 1}, UP]}, "strid", ["'pool'", "'stride'"]),
        ({"steps": [CONV, POOL | {"op": "max_pool2d"}]}, "op", ["'pool'", "did you mean 'maxpool2d'"]),
        ({"steps": [CONV, POOL | {"input": "conv"}]}, "input", ["'pool'", "did you mean 'conv.output'"]),
        ({"steps": [CONV, POOL | {"input": "pool.output"}]}, "input", ["'pool'", "earlier step"]),
        ({"steps": [POOL, CONV]}, "input", ["steps[0]"]),
        ({"steps": [CONV, POOL | {"return_indices": False}, UP]}, "indices", ["'up'"]),
        ({"steps": [CONV, POOL | {"name": "conv"}]}, "name", ["steps[1]"]),
        ({"steps": [CONV | {"name": None}]}, "name", ["steps[0]", "required"]),
        ({"steps": [CONV | {"device": "cpu"}]}, "device", ["'conv'", "whole pipeline"]),
        ({"steps": [CONV | {"input": header(X.shape)}]}, "input", ["'conv'", "a map"]),
        ({"steps": []}, "steps", ["at least 1"]),
        ({"steps": ["conv"]}, "steps", ["steps[0]"]),
        ({"outputs": []}, "outputs", ["at least 1"]),
        ({"outputs": ["up"]}, "outputs", ["did you mean 'up.output'"]),
        ({"outputs": ["x"]}, "outputs", ["'x'"]),
        ({"tensors": {"x": X, "w": W, "conv.output": X}}, "name", ["'conv.output'"]),
        ({"tensors": {"x": header(X.shape, data=b"1234"), "w": W}}, "tensors", ["'x'", "4 bytes"]),
        ({"tensors": {"x": header(X.shape, "half"), "w": W}}, "tensors", ["tensors.x.dtype"]),
    ],
)
def test_a_mistake_names_its_step_and_field(server_url, changes, field, words):
    assert_invalid(post(f"{server_url}/pipeline", REQUEST | changes), field, *words)


BYTES = np.uint8([0, 3, 200])


def one_step(op, tensors=None, **fields):
    step = {"name": "y", "op": op, **fields}
    return {"tensors": tensors or {"x": BYTES}, "steps": [step], "outputs": ["y.output"]}


@pytest.mark.parametrize("op", ARITHMETIC_STEPS)
def test_arithmetic_is_a_step_and_has_no_route(server_url, op):
    fields = from_wire(ARITHMETIC_STEPS[op].example)
    reply = call(f"{server_url}/pipeline", as_pipeline(op, fields))
    assert_identical(reply["outputs"]["s0.output"], arithmetic_oracle.answer(op, **fields))
    assert post(f"{server_url}/{op}", fields).status_code == 404


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize(
    ("other", "want"),
    [
        (2, np.uint8([0, 6, 255])),
        (2.0, np.float64([0, 6, 400])),
        (0, np.uint8([0, 0, 0])),
        (True, BYTES),
        (2**64 - 1, np.uint8([0, 255, 255])),
        ("-Infinity", np.float64([np.nan, -np.inf, -np.inf])),
        ({"dtype": "float32", "value": 2}, np.float32([0, 6, 400])),
    ],
)
def test_a_numbers_spelling_decides_the_type(server_url, form, other, want):
    reply = call(f"{server_url}/pipeline", one_step("multiply", input="x", other=other), form)
    assert_identical(reply["outputs"]["y.output"], want)


def test_a_tensor_may_have_a_numbers_name(server_url):
    reply = call(f"{server_url}/pipeline", one_step("add", {"NaN": BYTES}, input="NaN", other=1))
    assert_identical(reply["outputs"]["y.output"], BYTES + 1)


@pytest.mark.parametrize("shared", [{"data_format": "NHWC"}, {"axes": [1, 2]}], ids=str)
def test_arithmetic_ignores_what_the_pipeline_says_of_axes(server_url, shared):
    grown = {"name": "grown", "op": "maxpool2d", "input": "x", "kernel_size": 3, "stride": 1, "padding": 1}
    request = one_step("subtract", {"x": X}, input="grown.output", other="x") | shared
    reply = call(f"{server_url}/pipeline", request | {"steps": [grown, *request["steps"]]})
    want = oracle.max_pool(X.transpose(0, 3, 1, 2), [(3, 1, 1, 1, 1)] * 2)[0].transpose(0, 2, 3, 1) - X
    assert_identical(reply["outputs"]["y.output"], want)


@pytest.mark.parametrize(
    ("body", "field", "words"),
    [
        (one_step("add", input=1, other=2), "input", ["only numbers"]),
        (one_step("add", input="x"), "other", ["required"]),
        (one_step("add", input="x", other="2"), "other", ["'2' is not a tensor"]),
        (one_step("add", input="x", other=[1, 2, 3]), "other", ["a tensor's name or a number"]),
        (one_step("add", input="x", other={"dtype": "uint8", "value": 300}), "other", ["300", "uint8"]),
        (one_step("add", input="x", other=1, data_format="HW"), "data_format", ["not a field"]),
        (one_step("add", {"x": X, "w": W}, input="x", other="w"), "other", ["[3, 1, 3, 3]", "not broadcast"]),
        (one_step("logical_or", input="x", other="x"), "input", ["uint8", "must be bool"]),
        (one_step("astype", input="x", dtype="complex64"), "dtype", ["unknown"]),
        (one_step("astype", {"x": np.float32([1, np.nan])}, input="x", dtype="int8"), "input", ["('y')", "NaN"]),
        (one_step("substract", input="x", other=1), "op", ["did you mean 'subtract'"]),
    ],
)
def test_a_mistake_in_arithmetic_names_its_cause(server_url, body, field, words):
    assert_invalid(post(f"{server_url}/pipeline", body), field, *words)


def test_a_bad_index_names_its_step(server_url):
    small = {key: value for key, value in UP.items() if key != "kernel_size"} | {"output_size": [2, 2]}
    assert_invalid(post(f"{server_url}/pipeline", REQUEST | {"steps": [CONV, POOL, small]}), "indices", "('up')")


def test_a_huge_intermediate_is_refused(server_url):
    steps = [CONV | {"padding": 10**6}, POOL | {"kernel_size": 1, "stride": 10**6}]
    response = post(f"{server_url}/pipeline", REQUEST | {"steps": steps, "outputs": ["pool.output"]})
    assert_refused(response, 413, "too_large", "('conv')", "--max-output-bytes")
