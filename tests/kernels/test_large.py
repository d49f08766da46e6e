"""Tensors and windows too large for the oracle: many units of work, several threads, and the edges of the tile rules.

NumPy's back end, which the oracle checks, gives the answer.
"""

import numpy as np
import pytest

from opserve_kernels import TensorSpec
from opserve_kernels.reference.backend import NumpyBackend
from tests import problems
from tests.compare import assert_identical, assert_sums_close
from tests.effort import every_other_if_quick
from tests.kernels.backends import COMPILED_BACKENDS, solve
from tests.kernels.strategies import laid_out, ordinary_values

WINDOWS = {
    "bands of rows": ((1, 2, 301, 230), 3, 2, 1, 1),
    "spans of columns": ((1, 1, 19, 4100), 3, 1, 1, 1),
    "groups of planes": ((3, 300, 7, 7), 3, 1, 1, 1),
    "a long signal": ((1, 2, 40_001), 5, 2, 2, 1),
    "a long signal at stride 1": ((2, 3, 2_000), 31, 1, 15, 1),
    "one column": ((2, 3, 700, 1), (3, 1), (2, 1), (1, 0), 1),
    "k5": ((2, 20, 20, 20), 5, 1, 2, 1),
    "k7 at stride 2": ((1, 18, 37, 45), 7, 2, 3, 1),
    "k13": ((1, 5, 19, 19), 13, 1, 6, 1),
    "k31": ((1, 3, 21, 37), 31, 1, 15, 1),
    "k11 at stride 5": ((1, 3, 43, 90), 11, 5, 5, 1),
    "a tall filter at stride 2": ((1, 3, 29, 37), (9, 17), (1, 2), (4, 8), 1),
    "sparse": ((1, 4, 33, 33), 3, 1, 1, 12),
    "patches": ((1, 17, 64, 160), 8, 8, 0, 1),
    "more phases than are planned": ((1, 2, 34, 51), 17, 17, 0, 1),
    "the whole plane": ((2, 20, 3, 40), (3, 40), 1, 0, 1),
    "a volume": ((1, 3, 9, 30, 41), 3, 2, 1, 1),
    "one slice of a volume": ((1, 3, 9, 1, 41), (3, 1, 3), 1, (1, 0, 1), 1),
    "the largest stride": ((1, 2, 5, 40), 3, 2**31 - 1, 1, 1),
}
LAYOUTS = ["row_major", "channels_last"]
compiled_backends = pytest.mark.parametrize("backend", COMPILED_BACKENDS, indirect=True)
layouts = pytest.mark.parametrize("layout", LAYOUTS)


def windows(turn):
    """Each in both layouts. A quick run deals the windows out between the families, with one layout for each."""
    cases = {
        f"{name}, {layout}": (*WINDOWS[name], layout)
        for at, name in enumerate(every_other_if_quick(WINDOWS, turn))
        for layout in every_other_if_quick(LAYOUTS, at % 2)
    }
    return pytest.mark.parametrize(
        ("shape", "kernel", "stride", "padding", "dilation", "layout"), cases.values(), ids=cases
    )


def solved(backend, rule, rank, tensors, **arguments):
    return solve(backend, rule(rank, *map(TensorSpec.of, tensors.values()), **arguments), tensors)


def check_sums(backend, rule, rank, tensors, **arguments):
    def in_float64(change):
        wide = {name: change(t.astype(np.float64)) if t.dtype.kind == "f" else t for name, t in tensors.items()}
        return solved(NumpyBackend(), rule, rank, wide, **arguments)

    results = solved(backend, rule, rank, tensors, **arguments)
    for got, exact, magnitude in zip(results, in_float64(np.positive), in_float64(np.abs), strict=True):
        assert_sums_close(got, exact, magnitude)


@compiled_backends
@windows(0)
def test_pooling_family(backend, shape, kernel, stride, padding, dilation, layout):
    rng, rank = np.random.default_rng(0), len(shape) - 2
    x = laid_out(rng.integers(-9, 9, shape).astype(np.float32), layout)
    x.flat[rng.integers(x.size, size=3)] = np.nan
    window = {"kernel_size": kernel, "stride": stride, "padding": padding, "dilation": dilation}

    def identical(rule, tensors, **arguments):
        expected = solved(NumpyBackend(), rule, rank, tensors, **arguments)
        for got, want in zip(solved(backend, rule, rank, tensors, **arguments), expected, strict=True):
            assert_identical(got, want)
        return expected

    identical(problems.max_pool, {"input": x}, **window)
    identical(problems.max_pool, {"input": x * 0}, **window)  # nothing but ties between the two zeros
    output, indices = identical(problems.max_pool, {"input": x}, **window, return_indices=True)
    identical(problems.max_unpool, {"input": output, "indices": indices}, output_size=shape)
    identical(problems.max_unpool_backward, {"grad_output": x, "indices": indices})
    tensors = {"grad_output": output, "indices": indices}
    check_sums(backend, problems.max_pool_backward, rank, tensors, input_shape=shape, **window)


@compiled_backends
@windows(1)
def test_convolution_family(backend, shape, kernel, stride, padding, dilation, layout):
    rng, rank = np.random.default_rng(0), len(shape) - 2
    window = {"stride": stride, "padding": padding, "dilation": dilation}
    x = laid_out(ordinary_values(rng, shape, "float32"), layout)
    weight = ordinary_values(rng, (shape[1], 1, *np.broadcast_to(kernel, rank)), "float32")
    bias = ordinary_values(rng, shape[1], "float32")
    check_sums(backend, problems.depthwise_conv, rank, {"input": x, "weight": weight, "bias": bias}, **window)

    output = problems.depthwise_conv(rank, TensorSpec.of(x), TensorSpec.of(weight), **window).outputs["output"]
    gradient = laid_out(ordinary_values(rng, output.shape, "float32"), layout)
    tensors = {"grad_output": gradient, "input": x, "weight": weight}
    check_sums(backend, problems.depthwise_conv_backward, rank, tensors, **window)


@pytest.mark.parametrize("backend", ["llvm"], indirect=True)
@pytest.mark.parametrize("mode", every_other_if_quick(["zeros", "replicate", "reflect", "circular"]))
@pytest.mark.parametrize(
    ("shape", "kernel"), [((1, 3, 12, 900), 3), ((2, 4, 11, 70), 5), ((1, 3, 14, 40), 9), ((1, 1, 9, 2300), 5)]
)
def test_convolving_a_picture(backend, shape, kernel, mode):
    rng = np.random.default_rng(0)
    shapes = {"input": shape, "weight": (shape[1], 1, kernel, kernel), "bias": shape[1]}
    tensors = {name: ordinary_values(rng, size, "float32") for name, size in shapes.items()}
    tensors["input"] = laid_out(tensors["input"], "channels_last")
    check_sums(backend, problems.depthwise_conv, 2, tensors, padding="same", padding_mode=mode)


@layouts
@pytest.mark.parametrize("kernel", [5, 7, 9, 31])
def test_a_weight_that_is_not_finite_still_meets_the_padding(backend, kernel, layout):
    weight = np.ones((3, 1, kernel, kernel), np.float32)
    weight[1, 0, 0, 0] = np.inf
    tensors = {"input": laid_out(np.ones((3, 3, 20, 40), np.float32), layout), "weight": weight}
    (output,) = solved(backend, problems.depthwise_conv, 2, tensors, padding="same")
    rows, columns = np.ogrid[:20, :40]
    assert (np.isnan(output[:, 1]) == (np.minimum(rows, columns) < kernel // 2)).all()
    assert np.isfinite(output[:, ::2]).all()


@pytest.mark.parametrize("stride", [2**30, 2**31 - 1])
def test_a_window_of_nearly_all_padding_costs_only_its_real_taps(backend, stride):
    x = np.array([[[[1, 5, 2], [7, 0, 7]]]], np.float32)
    window = {"kernel_size": 2**31 - 1, "stride": stride, "padding": 2**30 - 1, "return_indices": True}
    output, indices = solved(backend, problems.max_pool, 2, {"input": x}, **window)
    assert (output.tolist(), indices.tolist()) == ([[[[7]]]], [[[[3]]]])


def test_a_window_of_more_taps_than_64_bits_count(backend):
    x = np.array([[[[[1, 3], [3, 1]]]]], np.float32)
    window = {"kernel_size": 2**22 + 1, "stride": 2, "padding": 2**21}
    assert solved(backend, problems.std_pool, 3, {"input": x}, **window)[0].item() == 1
    assert solved(backend, problems.min_pool, 3, {"input": x}, **window, nodata=1, min_count=2)[0].item() == 3
    assert solved(backend, problems.median_pool, 3, {"input": x}, **window)[0].item() == 1


def test_zero_strides_repeat_a_value(backend):
    x = np.broadcast_to(np.arange(40, dtype=np.float32), (2, 3, 4, 40))
    output, indices = solved(backend, problems.max_pool, 2, {"input": x}, kernel_size=2, return_indices=True)
    assert (output == np.arange(1, 40, 2)).all()
    assert (indices == np.arange(1, 40, 2) + np.array([[0], [80]])).all()


def test_an_empty_batch_has_zero_weight_gradients(backend):
    shapes = {"grad_output": (0, 2, 3), "input": (0, 2, 4), "weight": (2, 1, 2)}
    tensors = {name: np.ones(shape, np.float32) for name, shape in shapes.items()}
    grad_input, grad_weight, grad_bias = solved(backend, problems.depthwise_conv_backward, 1, tensors)
    assert (grad_input.shape, grad_weight.tolist(), grad_bias.tolist()) == ((0, 2, 4), [[[0, 0]]] * 2, [0, 0])


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_half_types_sum_in_float32_and_round_once(backend, dtype):
    big = np.finfo("float16").max if dtype == "float16" else 2.0**20
    x = np.array([[[big, 1, -big]]], dtype)
    (output,) = solved(backend, problems.depthwise_conv, 1, {"input": x, "weight": np.ones((1, 1, 3), dtype)})
    assert output.item() == 1
