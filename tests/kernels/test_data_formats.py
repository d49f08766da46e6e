"""Every operator in every data format gives what it gives channels first, in that format."""

import numpy as np
import pytest

import opserve_kernels as ok
from opserve_core import wire
from opserve_core.geometry.data_formats import format_names
from opserve_core.operators import OPERATORS
from opserve_kernels import ArgumentError, TensorSpec
from tests.kernels.backends import UNTILED_BACKENDS, solve

PHOTOGRAPH = np.random.default_rng(0).integers(0, 256, (48, 64, 3), np.uint8)
STRIP = PHOTOGRAPH[:12]  # It is too low to be refused as a picture.


def example_with_planes(operator, batch, channels):
    """The operator's example, repeated over planes that hold different values."""
    request = dict(operator.example)
    for name in request.keys() & set(operator.tensors):
        array = wire.to_array(request[name])
        array = np.tile(array, (*((channels, 1) if name == "weight" else (batch, channels)), *[1] * operator.rank))
        request[name] = array if name == "indices" else np.random.default_rng(0).permuted(array.cumsum(0).cumsum(1))
    if "input_shape" in request:
        request["input_shape"] = [batch, channels, *request["input_shape"][2:]]
    return request


def results_of(backend, operator, request):
    tensors = {name: value for name, value in request.items() if name in operator.tensors}
    problem = operator.problem(**request | {name: TensorSpec.of(array) for name, array in tensors.items()})
    return dict(zip(problem.outputs, solve(backend, problem, tensors), strict=True))


# A tile sees only strides, which the properties vary.
@pytest.mark.parametrize("backend", UNTILED_BACKENDS, indirect=True)
@pytest.mark.parametrize("operator", OPERATORS.values(), ids=OPERATORS)
def test_every_format(backend, operator):
    usual = "NC" + "DHW"[-operator.rank :]
    for letters in format_names(operator.rank):
        request = example_with_planes(operator, 2 if "N" in letters else 1, 3 if "C" in letters else 1)

        def rearranged(name, value, letters=letters):
            if name == "input_shape":
                return [value[usual.index(letter)] for letter in letters]
            if not isinstance(value, np.ndarray) or name.endswith(("weight", "bias")):
                return value
            return np.einsum(f"{usual}->{letters}", value).copy()

        want = results_of(backend, operator, request)
        given = {name: rearranged(name, value) for name, value in request.items()}
        for data_format in [letters.lower(), *([None] if usual.endswith(letters) else [])]:
            for name, got in results_of(backend, operator, given | {"data_format": data_format}).items():
                np.testing.assert_allclose(got, rearranged(name, want[name]), rtol=1e-6, strict=True)
                assert got.flags.c_contiguous


def test_a_whole_output_size_is_in_the_format():
    pooled, indices = ok.max_pool2d(PHOTOGRAPH, 2, return_indices=True, data_format="HWC")
    assert ok.max_unpool2d(pooled, indices, output_size=(48, 64, 3), data_format="HWC").shape == (48, 64, 3)
    with pytest.raises(ArgumentError, match=r"as \[3, 48, 3\] does"):
        ok.max_unpool2d(pooled, indices, output_size=(3, 48, 64), data_format="HWC")


def test_a_bad_index_is_named_in_the_format():
    pooled, indices = ok.max_pool2d(PHOTOGRAPH, 2, return_indices=True, data_format="HWC")
    indices[5, 7, 2] = -1
    with pytest.raises(ArgumentError, match=r"indices\[5, 7, 2\]"):
        ok.max_unpool2d(pooled, indices, 2, data_format="HWC")


@pytest.mark.parametrize(
    ("call", "field", "advice"),
    [
        (lambda: ok.max_pool2d(STRIP, 4), "kernel_size", 'give data_format "HWC"'),
        (lambda: ok.max_pool2d(PHOTOGRAPH, 2, data_format="NHWC"), "data_format", "use CHW or HWC or NHW"),
        (lambda: ok.max_pool2d(PHOTOGRAPH, 2, data_format="WHC"), "data_format", "use CHW, HWC, HW, NCHW, NHWC, NHW"),
        (
            lambda: ok.max_pool2d(PHOTOGRAPH, 2, data_format="HWC", output_layout="channels_last"),
            "data_format",
            "leave out",
        ),
        (lambda: ok.depthwise_conv2d(STRIP > 0, np.ones((3, 1, 3, 3))), "input", "convert it to float32"),
        (lambda: ok.depthwise_conv2d(STRIP, np.ones((3, 1, 3, 3))), "weight", "convert it to float32"),
        (lambda: ok.depthwise_conv2d(STRIP.astype("int32"), np.ones((3, 1, 3, 3))), "input", "to float64"),
        (lambda: ok.depthwise_conv2d(np.ones((9, 9, 3)), np.ones((3, 1, 3, 3))), "weight", 'give data_format "HWC"'),
        (lambda: ok.depthwise_conv2d(np.ones((9, 9)), np.ones((2, 1, 3, 3))), "weight", "give one filter"),
        (lambda: ok.depthwise_conv1d(np.ones(3), np.ones((1, 1, 3)), padding_mode="wrap"), "padding_mode", "circular"),
        (lambda: ok.max_pool2d(STRIP, 2, nodata=np.ma.masked), "nodata", "masked is not a value"),
        (lambda: ok.adaptive_avg_pool2d(STRIP, (0, 2)), "output_size", "use 1 to"),
    ],
)
def test_a_refusal_says_what_to_do(call, field, advice):
    with pytest.raises(ArgumentError) as refusal:
        call()
    assert refusal.value.field == field
    assert advice in str(refusal.value)
