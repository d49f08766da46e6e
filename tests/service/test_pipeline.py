import pytest

from harness import oracle
from harness.calls import FORMS, assert_invalid, assert_refused, call, header, post, sample
from opserve.engine.cost import Allowance
from opserve.requests.planning import Planner
from opserve.settings import Settings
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


def test_a_bad_index_names_its_step(server_url):
    small = {key: value for key, value in UP.items() if key != "kernel_size"} | {"output_size": [2, 2]}
    assert_invalid(post(f"{server_url}/pipeline", REQUEST | {"steps": [CONV, POOL, small]}), "indices", "('up')")


def test_a_huge_intermediate_is_refused(server_url):
    steps = [CONV | {"padding": 10**6}, POOL | {"kernel_size": 1, "stride": 10**6}]
    response = post(f"{server_url}/pipeline", REQUEST | {"steps": steps, "outputs": ["pool.output"]})
    assert_refused(response, 413, "too_large", "('conv')", "--max-output-bytes")
