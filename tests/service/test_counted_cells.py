"""Footprints, padding modes, missing cells and axes, as requests spell them."""

import json

import numpy as np
import pytest

from harness.calls import FORMS, assert_invalid, assert_refused, call, header, post, results, sample, send
from opserve.engine.cost import MOST_LIGHT_WORK, Allowance, TooExpensive
from opserve.requests.planning import Planner
from opserve.settings import Settings
from opserve_core.operators import OPERATORS

GAPS = np.float32([1, np.nan, 3, np.nan, np.nan, np.nan])
RING = np.hypot(*np.ogrid[-50:51, -50:51]).round() == 50
COUNTING = np.arange(101 * 101, dtype=np.int32).reshape(101, 101)


def infer(url, operator, x, **parameters):
    datatype = {"float32": "FP32", "int32": "INT32"}[x.dtype.name]
    inputs = [{"name": "input", "datatype": datatype, "shape": x.shape, "data": x.ravel().tolist()}]
    return send(f"{url}/v2/models/{operator}/infer", json.dumps({"inputs": inputs, "parameters": parameters}))


@pytest.mark.parametrize("nodata", [float("nan"), "NaN", "nan"])
def test_nan_as_nodata(server_url, nodata):
    fields = {"kernel_size": 3, "stride": 1, "nodata": nodata, "min_count": 2}
    for form in FORMS:
        reply = call(f"{server_url}/maxpool1d", {"input": GAPS, **fields}, form)
        np.testing.assert_equal(reply["output"], [3, np.nan, np.nan, np.nan])
        assert reply["indices"].tolist() == [2, -1, -1, -1]
    assert infer(server_url, "avgpool1d", GAPS, **fields).json()["outputs"][0]["data"] == [2, "NaN", "NaN", "NaN"]


def test_a_footprint_of_radius_50_is_within_the_default_limits(server_url):
    least, request = COUNTING[RING].min(), {"input": COUNTING, "kernel_size": 101}
    for form in FORMS:
        assert results(post(f"{server_url}/minpool2d", request | {"footprint": RING.tolist()}, form))["output"] == least
    reply = infer(server_url, "minpool2d", COUNTING, kernel_size=101, footprint=str(RING.tolist()))
    assert reply.json()["outputs"][0]["data"] == [least]
    assert_invalid(infer(server_url, "minpool2d", COUNTING, kernel_size=101, footprint="[[1, " * 2), "footprint")
    too_long = infer(server_url, "minpool2d", COUNTING, kernel_size=101, footprint="1," * 600_000 + "1")
    assert_refused(too_long, 413, "too_large", "--max-list-items")


@pytest.mark.parametrize("footprint", [b"\1" * 40, [b"\1" * 40], [1] * 39 + ["1"], [1, [1]], {"data": [1]}, [None]])
def test_a_footprint_holds_only_numbers(server_url, footprint):
    request = {"input": np.zeros(40, np.uint8), "kernel_size": 40, "footprint": footprint}
    assert_invalid(post(f"{server_url}/modepool1d", request), "footprint", "nested lists")


def discs(steps, side):
    step = {"op": "maxpool2d", "input": "x", "kernel_size": side, "footprint": "disc"}
    named = [step | {"name": f"s{at}"} for at in range(steps)]
    return {"tensors": {"x": header((side, side))}, "steps": named, "outputs": ["s0.output"]}


def test_large_footprints_are_heavy_work_and_are_not_kept(server_url):
    planner, light = Planner(Settings()), Allowance(MOST_LIGHT_WORK)
    request = {"input": header((1001, 1001)), "kernel_size": 1001, "footprint": "disc"}
    assert planner.call(OPERATORS["maxpool2d"], request, Allowance(2**62)).cached_bytes > 1001**2
    with pytest.raises(TooExpensive):
        planner.call(OPERATORS["maxpool2d"], request, light)
    with pytest.raises(TooExpensive):
        planner.pipeline(discs(8, 301), light)
    assert_refused(post(f"{server_url}/pipeline", discs(64, 1501)), 413, "too_large", "steps[1]", field="footprint")


def test_axes_of_a_call_a_pipeline_and_a_step(server_url):
    x = sample((4, 3, 2, 6, 2))
    want = x.reshape(2, 2, 3, 2, 6, 2).max(1)
    assert (
        infer(server_url, "maxpool1d", x, kernel_size=2, axes=0).json()["outputs"][0]["data"] == want.ravel().tolist()
    )
    steps = [
        {"name": "a", "op": "maxpool1d", "input": "x", "kernel_size": 2},
        {"name": "b", "op": "minpool1d", "input": "a.output", "kernel_size": 6, "axes": [-2]},
    ]
    request = {"tensors": {"x": x}, "steps": steps, "outputs": ["b.output"], "axes": 0}
    np.testing.assert_equal(call(f"{server_url}/pipeline", request)["outputs"]["b.output"], want.min(3, keepdims=True))
    assert_invalid(post(f"{server_url}/pipeline", request | {"data_format": "NCW"}), "axes", "give one of them")
    steps[1] = {"name": "b", "op": "depthwise_conv1d", "input": "x", "weight": "x"}
    assert_invalid(post(f"{server_url}/pipeline", request), "axes", "depthwise_conv1d takes no axes")
