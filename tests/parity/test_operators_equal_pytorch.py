"""Every operator, rank and dtype against PyTorch, forward and backward, in process and through HTTP."""

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from opserve_core.arrays.dtypes import ALL_DTYPES, FLOAT_DTYPES
from tests.compare import assert_identical, assert_sums_close
from tests.kernels.strategies import EDGES, LAYOUTS, awkward_values, generators, laid_out, ordinary_values
from tests.parity import reference
from tests.parity.reference import array, tensor, wide

pytestmark = [pytest.mark.parity, pytest.mark.parametrize("rank", [1, 2, 3])]

# Each example may compile a kernel, and each test runs for every rank and dtype.
few = settings(max_examples=settings().max_examples // 20)
POOLED_BY_PYTORCH = [dtype for dtype in ALL_DTYPES if dtype.name not in ("bool", "uint16", "uint32", "uint64")]


def draw_case(rng, rank, pooling):
    """A shape and a window that PyTorch and opserve both accept."""
    kernel = rng.integers(1, 6 if rank < 3 else 4, rank)
    stride, dilation = rng.integers(1, 4, rank), rng.choice([1, 1, 2], rank)
    padding = rng.integers(0, (kernel // 2 if pooling else kernel) + 1)
    sizes = np.maximum(dilation * (kernel - 1) + 1 - 2 * padding, dilation) + rng.integers(0, 6, rank)
    sizes[-1] += rng.choice(EDGES)
    shape = (*[(), (1,), (2,)][rng.integers(3)], int(rng.choice([1, 2, 3, 9])), *sizes.tolist())
    window = {"kernel_size": kernel, "stride": stride, "padding": padding, "dilation": dilation}
    return shape, {name: tuple(values.tolist()) for name, values in window.items()}


@pytest.mark.parametrize("dtype", POOLED_BY_PYTORCH, ids=str)
@few
@given(rng=generators)
def test_pool(ops, rank, dtype, rng):
    shape, window = draw_case(rng, rank, pooling=True)
    window["ceil_mode"] = bool(rng.integers(2))
    layout, with_indices = rng.choice(LAYOUTS), rng.random() < 0.7
    for values in (ordinary_values, awkward_values, awkward_values):
        x = values(rng, shape, dtype)
        got = getattr(ops, f"max_pool{rank}d")(laid_out(x, layout), **window, return_indices=with_indices)
        want = reference.max_pool(rank, tensor(x), **window)
        for ours, theirs in zip(got if with_indices else [got], want, strict=False):
            assert_identical(ours, array(theirs))


@pytest.mark.parametrize("dtype", FLOAT_DTYPES, ids=str)
@few
@given(rng=generators)
def test_pool_backward(ops, rank, dtype, rng):
    shape, window = draw_case(rng, rank, pooling=True)
    window["ceil_mode"] = bool(rng.integers(2))
    x = ordinary_values(rng, shape, dtype)
    indices = array(reference.max_pool(rank, wide(x), **window)[1])
    gradient = ordinary_values(rng, indices.shape, dtype)
    got = getattr(ops, f"max_pool{rank}d_backward")(laid_out(gradient, rng.choice(LAYOUTS)), indices, shape, **window)
    (exact,), (magnitude,) = (
        reference.gradients(lambda leaf: reference.max_pool(rank, leaf, **window)[0], [x], values)
        for values in (gradient, abs(gradient))
    )
    assert got.dtype == dtype
    assert_sums_close(got, exact, magnitude)


@pytest.mark.parametrize("dtype", POOLED_BY_PYTORCH, ids=str)
@few
@given(rng=generators)
def test_unpool_and_its_backward(ops, rank, dtype, rng):
    shape, window = draw_case(rng, rank, pooling=True)
    del window["dilation"]
    shape = (*shape[:-rank], *np.maximum(shape[-rank:], window["kernel_size"]).tolist())
    indices = reference.max_pool(rank, torch.from_numpy(rng.random(shape)), **window)[1]
    x, gradient = ordinary_values(rng, indices.shape, dtype), ordinary_values(rng, shape, dtype)

    def theirs(leaf):  # in float64, which holds these values exactly: PyTorch does not unpool integers
        return reference.max_unpool(rank, leaf, indices, **window, output_size=shape[-rank:])

    ours, layout = getattr(ops, f"max_unpool{rank}d"), rng.choice(LAYOUTS)
    want = array(theirs(wide(x))).astype(dtype)
    assert_identical(ours(laid_out(x, layout), array(indices), **window, output_size=shape), want)
    assert_identical(ours(x, array(indices).astype("int32"), output_size=shape[-rank:]), want)
    got = getattr(ops, f"max_unpool{rank}d_backward")(laid_out(gradient, layout), array(indices))
    assert_identical(got, reference.gradients(theirs, [x], gradient)[0].astype(dtype))


def draw_conv(rng, rank, dtype):
    shape, window = draw_case(rng, rank, pooling=False)
    channels = shape[-rank - 1] * int(rng.choice([1, 1, 2, 3]))
    shapes = [shape, (channels, 1, *window.pop("kernel_size")), (channels,)]
    return [ordinary_values(rng, shape, dtype) for shape in shapes], window


@pytest.mark.parametrize("dtype", FLOAT_DTYPES, ids=str)
@few
@given(rng=generators)
def test_conv(ops, rank, dtype, rng):
    tensors, window = draw_conv(rng, rank, dtype)
    tensors, layout = tensors[: rng.choice([2, 3])], rng.choice(LAYOUTS)
    got = getattr(ops, f"depthwise_conv{rank}d")(*(laid_out(value, layout) for value in tensors), **window)
    exact, magnitude = (
        array(reference.depthwise_conv(rank, *map(wide, values), **window)) for values in (tensors, map(abs, tensors))
    )
    assert got.dtype == dtype
    assert_sums_close(got, exact, magnitude)


@pytest.mark.parametrize("dtype", FLOAT_DTYPES, ids=str)
@few
@given(rng=generators)
def test_conv_backward(ops, rank, dtype, rng):
    tensors, window = draw_conv(rng, rank, dtype)

    def theirs(*leaves):
        return reference.depthwise_conv(rank, *leaves, **window)

    gradient = ordinary_values(rng, theirs(*map(wide, tensors)).shape, dtype)
    results = getattr(ops, f"depthwise_conv{rank}d_backward")(gradient, *tensors[:2], **window)
    exact = reference.gradients(theirs, tensors, gradient)
    magnitudes = reference.gradients(theirs, map(abs, tensors), abs(gradient))
    for got, want, magnitude in zip(results, exact, magnitudes, strict=True):
        assert got.dtype == dtype
        assert_sums_close(got, want, magnitude)


@few
@given(rng=generators)
def test_padding_pairs_equal_explicit_padding(ops, rank, rng):
    x = ordinary_values(rng, (2, 3, *rng.integers(4, 9, rank)), "float32")
    weight = ordinary_values(rng, (3, 1, *[3] * rank), "float32")
    pairs = rng.integers(0, 3, (rank, 2)).tolist()
    pooled = reference.max_pool(rank, reference.padded(tensor(x), pairs, -np.inf), kernel_size=3, stride=2)[0]
    assert_identical(getattr(ops, f"max_pool{rank}d")(x, 3, 2, pairs), array(pooled))
    convolved = reference.depthwise_conv(rank, reference.padded(wide(x), pairs, 0), wide(weight), stride=2)
    got = getattr(ops, f"depthwise_conv{rank}d")(x, weight, None, 2, pairs)
    np.testing.assert_allclose(got, array(convolved), atol=1e-5, rtol=1e-6)


@pytest.mark.filterwarnings("ignore:Using padding='same' with even kernel")
@few
@given(rng=generators, name=st.sampled_from(["same", "valid"]))
def test_named_padding(ops, rank, rng, name):
    x, weight = rng.standard_normal((1, 2, *[8] * rank)), rng.standard_normal((4, 1, *rng.integers(1, 5, rank)))
    window = {"padding": name, "dilation": int(rng.integers(1, 3))}
    want = reference.depthwise_conv(rank, tensor(x), tensor(weight), **window)
    np.testing.assert_allclose(getattr(ops, f"depthwise_conv{rank}d")(x, weight, **window), array(want), atol=1e-12)
