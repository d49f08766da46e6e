"""ONNX's own node tests, through HTTP."""

import math

import numpy as np
import pytest
from onnx import helper
from onnx.backend.test.case import node
from onnx.backend.test.case.node import averagepool, conv, globalaveragepool, globalmaxpool, maxpool, maxunpool  # noqa: F401  (importing them fills the list)

from opserve_client import InvalidArgumentError

pytestmark = pytest.mark.parity


def padding(attributes, sizes, kernel, stride, dilation):
    mode = attributes.get("auto_pad", b"NOTSET").decode()
    if mode == "SAME_LOWER":  # "same" with the odd cell first
        geometry = zip(sizes, kernel, stride, dilation, strict=True)
        totals = [max(0, (math.ceil(n / s) - 1) * s + d * (k - 1) + 1 - n) for n, k, s, d in geometry]
        return [[total - total // 2, total // 2] for total in totals]
    pairs = np.reshape(attributes.get("pads", [0, 0] * len(sizes)), (2, -1)).T
    return {"SAME_UPPER": "same", "VALID": "valid", "NOTSET": pairs}[mode]


def window(attributes, x):
    ones = [1] * (x.ndim - 2)
    kernel, stride, dilation = (attributes.get(name, ones) for name in ("kernel_shape", "strides", "dilations"))
    return {
        "stride": stride,
        "dilation": dilation,
        "padding": padding(attributes, x.shape[2:], kernel, stride, dilation),
    }


def plane_offsets(shape):
    """ONNX counts indices over the whole tensor, and opserve within a plane."""
    return np.arange(math.prod(shape[:2])).reshape(*shape[:2], *[1] * len(shape[2:])) * math.prod(shape[2:])


def run_max_pool(client, attributes, x):
    pool, ceil_mode = getattr(client, f"max_pool{x.ndim - 2}d"), bool(attributes.get("ceil_mode"))
    y, indices = pool(x, attributes["kernel_shape"], **window(attributes, x), ceil_mode=ceil_mode, return_indices=True)
    if attributes.get("storage_order"):
        indices = np.ravel_multi_index(np.unravel_index(indices, x.shape[2:]), x.shape[2:], order="F")
    return y, indices + plane_offsets(x.shape)


def run_max_unpool(client, attributes, x, indices, output_shape=None):
    unpool = getattr(client, f"max_unpool{min(x.ndim - 2, 3)}d")
    kernel, stride = np.array(attributes["kernel_shape"]), np.array(attributes.get("strides", 1))
    pads = np.reshape(attributes.get("pads", [0, 0] * len(kernel)), (2, -1))
    natural = (*x.shape[:2], *(np.array(x.shape[2:]) - 1) * stride + kernel - pads.sum(axis=0))
    shape = natural if output_shape is None else output_shape
    return [unpool(x, indices - plane_offsets(shape), output_size=shape)]


def run_conv(client, attributes, x, weight):
    convolve = getattr(client, f"depthwise_conv{x.ndim - 2}d")
    return [convolve(x, weight, **window(attributes, x), kernel_size=attributes.get("kernel_shape"))]


def run_average_pool(client, attributes, x):
    fields = window(attributes, x)
    pool, kernel = getattr(client, f"avg_pool{x.ndim - 2}d"), attributes["kernel_shape"]
    flags = {name: bool(attributes.get(name)) for name in ("ceil_mode", "count_include_pad")}
    return [pool(x, kernel, fields["stride"], fields["padding"], **flags)]


def run_global(name):
    return lambda client, attributes, x: [getattr(client, f"adaptive_{name}_pool{x.ndim - 2}d")(x, 1)]


def attributes_of(case):
    return {attribute.name: helper.get_attribute_value(attribute) for attribute in case.model.graph.node[0].attribute}


def type_of(case):
    return case.model.graph.node[0].op_type


def is_dilated_average(case):
    return type_of(case) == "AveragePool" and max(attributes_of(case).get("dilations", [1])) > 1


RUNNERS = {
    "AveragePool": run_average_pool,
    "Conv": run_conv,
    "GlobalAveragePool": run_global("avg"),
    "GlobalMaxPool": run_global("max"),
    "MaxPool": run_max_pool,
    "MaxUnpool": run_max_unpool,
}
CASES = [case for case in node._NodeTestCases if type_of(case) in RUNNERS and not is_dilated_average(case)]
FOUR_AXES = [case for case in CASES if case.data_sets[0][0][0].ndim == 6]


def run(client, case, inputs):
    return RUNNERS[type_of(case)](client, attributes_of(case), *inputs)


@pytest.mark.parametrize("case", [case for case in CASES if case.name != FOUR_AXES[0].name], ids=lambda case: case.name)
def test_node(client, case):
    for inputs, outputs in case.data_sets:
        for want, got in zip(outputs, run(client, case, inputs), strict=False):
            assert (got.dtype, got.shape) == (want.dtype, want.shape)
            if "Average" in type_of(case):
                np.testing.assert_allclose(got, want, rtol=case.rtol, atol=case.atol)  # the test's own
            else:
                np.testing.assert_array_equal(got, want)


def test_only_the_case_with_four_spatial_axes_is_refused(client):
    assert len(CASES) >= 48 and set(map(type_of, CASES)) == set(RUNNERS)
    (case,) = FOUR_AXES
    with pytest.raises(InvalidArgumentError, match="input has shape"):
        run(client, case, case.data_sets[0][0])
