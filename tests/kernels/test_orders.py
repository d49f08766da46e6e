"""Every order of the axes in memory gives the oracle's results, in every way that it can be solved."""

import itertools
from unittest import mock

import numpy as np
import pytest

import opserve_kernels as ok
from harness import oracle
from opserve_core.operators.arithmetic import Astype
from opserve_kernels.lowering import axes
from opserve_kernels.lowering.order import other_ways
from tests import problems
from tests.compare import assert_identical, assert_sums_close
from tests.kernels.backends import UNTILED_BACKENDS, backend_named, solve
from tests.kernels.fenced import FencedCpuBackend

SHAPE = (2, 2, 4, 5, 6)
# No two axes have the same window, so one that is given to the wrong axis shows.
WINDOW = [(2, 1, 1, 1, 0), (3, 2, 1, 1, 1), (4, 3, 1, 0, 2)]
FIELDS = {"stride": [1, 2, 3], "padding": [(1, 0), (1, 1), (0, 2)]}
KERNEL = [2, 3, 4]
FOOTPRINT = np.random.default_rng(0).random(KERNEL) < 0.7
# These are all the orders of the spatial axes. The batch and the channels take turns in their places among them.
ORDERS = [
    tuple(np.insert(np.insert(spatial, channels, 1), batch, 0).tolist())
    for spatial, (channels, batch) in zip(
        [*itertools.permutations((2, 3, 4))] * 2,
        [(0, 0)] * 3 + [(3, 0)] * 3 + [(0, 4), (1, 0), (3, 2), (2, 4), (0, 1), (3, 4)],
        strict=True,
    )
]


def in_order(array, order):
    return np.ascontiguousarray(array.transpose(order)).transpose(np.argsort(order)) if array.ndim > 1 else array


def cells(dtype, shape=SHAPE):
    return np.random.default_rng(1).integers(0, 5, shape).astype(dtype)


@pytest.fixture(params=[*UNTILED_BACKENDS, "llvm"])
def each_way(request):
    backend = backend_named(request.param)

    def results(rule, tensors, **fields):
        """Yield the results for each order: first as it is planned, and then by each of the other ways."""
        # Each order has other windows along its rows, and so kernels of its own.
        for order in ORDERS[-1:] if request.param == "llvm" else ORDERS:
            arrays = {name: in_order(array, order) for name, array in tensors.items()}
            specs = {name: ok.TensorSpec.of(array) for name, array in arrays.items()}
            yield solve(backend, rule(3, **specs, **fields), arrays)
            problem = rule(3, **specs, **fields, output_layout="row_major")
            for program in other_ways(problem, backend):
                with (
                    mock.patch.object(axes, "_needs_regrouping", return_value=False),
                    mock.patch.object(axes, "prepare_in_memory_order", return_value=program),
                ):
                    yield solve(backend, problem, arrays)

    return results


@pytest.mark.parametrize(
    "fields", [{}, {"padding_mode": "zeros"}, {"return_indices": True}, {"footprint": FOOTPRINT}], ids="".join
)
def test_ties_between_zeros_and_between_nans_keep_their_rules(each_way, fields):
    nans = np.uint32([0x7FC00001, 0x7FC00002, 0xFFC00003]).view(np.float32)
    x = np.random.default_rng(2).choice(np.float32([0.0, -0.0, -1] * 12 + [*nans]), SHAPE)
    windows = oracle.footprint_windows(SHAPE[2:], WINDOW, False, fields.get("footprint"), fields.get("padding_mode"))
    output, indices = oracle.counted_picks(x, windows, "max")
    picked = np.take_along_axis(x.reshape(2, 2, -1), indices.reshape(2, 2, -1), 2).reshape(output.shape)
    bits = np.where(indices < 0, 0, picked.view(np.uint32))
    for got, *positions in each_way(problems.max_pool, {"input": x}, kernel_size=KERNEL, **FIELDS, **fields):
        assert_identical(got.view(np.uint32), bits)
        for each in positions:
            assert_identical(each, indices)


@pytest.mark.parametrize(("rule", "statistic"), [(problems.min_pool, "min"), (problems.median_pool, "median")])
def test_a_footprint_and_a_padding_mode_follow_their_axes(each_way, rule, statistic):
    x, fields = cells("int16"), {"footprint": FOOTPRINT, "padding_mode": "reflect"}
    want, _ = oracle.counted_picks(x, oracle.footprint_windows(SHAPE[2:], WINDOW, **fields), statistic, nodata=0)
    for (got,) in each_way(rule, {"input": x}, kernel_size=KERNEL, nodata=0, **FIELDS, **fields):
        assert_identical(got, want)


def test_means_and_their_gradient(each_way):
    x, windows = cells("float32"), oracle.mean_windows(SHAPE[2:], WINDOW)
    means = oracle.means(x, windows)
    for (got,) in each_way(problems.avg_pool, {"input": x}, kernel_size=KERNEL, **FIELDS):
        assert_sums_close(got, means, means)
    gradient = cells("float32", means.shape)
    want, fields = oracle.means_backward(gradient, windows, SHAPE), {"kernel_size": KERNEL, "input_shape": SHAPE}
    for (got,) in each_way(problems.avg_pool_backward, {"grad_output": gradient}, **fields, **FIELDS):
        assert_sums_close(got, want, want)


def test_weights_and_their_gradients_follow_their_axes(each_way):
    tensors = {"input": cells("float32"), "weight": cells("float32", (4, 1, *KERNEL))}
    bias = cells("float32", 4)
    output = oracle.depthwise_conv(*tensors.values(), bias, WINDOW)
    for (got,) in each_way(problems.depthwise_conv, tensors | {"bias": bias}, **FIELDS):
        assert_sums_close(got, output, output)
    tensors = {"grad_output": cells("float32", output.shape), **tensors}
    gradients = oracle.depthwise_conv_backward(*tensors.values(), WINDOW)
    for results in each_way(problems.depthwise_conv_backward, tensors, **FIELDS):
        for got, want in zip(results, gradients, strict=True):
            assert_sums_close(got, want, want)


def test_sigmas_follow_their_axes(each_way):
    x, sigmas = cells("float32"), [0, 0.3, 0.6]
    want = oracle.gaussian(x, sigmas)
    for (got,) in each_way(problems.gaussian, {"input": x}, sigma=sigmas):
        assert_sums_close(got, want, want)


def test_the_last_of_equal_indices_wins_in_row_major_order(each_way):
    x = np.arange(2 * 2 * 2 * 3 * 4, dtype="float32").reshape(2, 2, 2, 3, 4)
    tensors = {"input": x, "indices": cells("int64", x.shape)}
    want = oracle.max_unpool(*tensors.values(), (4, 6, 8))
    for (got,) in each_way(problems.max_unpool, tensors, kernel_size=2):
        assert_identical(got, want)


@pytest.mark.parametrize("fields", [{}, {"axes": (0, 2)}, {"data_format": "NHWC"}])
def test_a_result_follows_its_inputs_order_unless_a_layout_is_named(fields):
    x = cells("uint8", (6, 5, 8, 10))
    want = ok.max_pool2d(x, 2, **fields)
    for order in itertools.permutations(range(4)):
        result = ok.max_pool2d(in_order(x, order), 2, **fields)
        named = ok.max_pool2d(in_order(x, order), 2, output_layout="row_major", **fields)
        assert result.transpose(order).flags.c_contiguous
        assert named.flags.c_contiguous
        assert_identical(result, want)
        assert_identical(named, want)


@pytest.mark.parametrize("dtype", ["uint8", "int16", "uint32", "int64"])
def test_a_transposition_copies_every_cell(dtype):
    backend = FencedCpuBackend(least_taps=0, algorithm="transposition")
    for shape in [(16, 16), (17, 3, 35), (259, 2, 515), (20, 3, 2, 2, 19)]:
        x = np.asfortranarray(np.random.default_rng(0).integers(0, 256, shape).astype(dtype))
        problem = Astype(input=ok.TensorSpec.of(x), dtype=dtype, output_layout="row_major").problem(0)
        assert "transposition" in repr(axes.prepare(problem, backend).variants)
        assert_identical(solve(backend, problem, {"input": x})[0], x)
