"""opserve refuses what PyTorch refuses and nothing else, but for the departures that are tested here by name."""

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import opserve_kernels
from opserve_client import InvalidArgumentError
from opserve_kernels import ArgumentError, TensorSpec
from tests import problems
from tests.kernels.strategies import generators
from tests.parity import reference

pytestmark = pytest.mark.parity

REFUSALS = (ArgumentError, InvalidArgumentError)
many = settings(max_examples=settings().max_examples * 5)
ranks = st.sampled_from([1, 2, 3])


@pytest.fixture(scope="module")
def output_shape(ops):
    """An operator's output shape, or None if it refuses. Nothing runs, so that hundreds of windows stay quick."""

    def ask(family, rank, *arrays, **window):
        try:
            if ops is opserve_kernels:
                problem = getattr(problems, family)(rank, *map(TensorSpec.of, arrays), **window)
                return problem.outputs["output"].shape
            return getattr(ops.shape, f"{family}{rank}d")(*arrays, **window).shape
        except REFUSALS:
            return None

    return ask


def pytorchs_shape(call):
    try:
        return tuple(call().shape)
    except (RuntimeError, ValueError):
        return None


def near(rng, count, least, most):
    """Mostly from `least` to `most`, and now and then one less."""
    return tuple(least - 1 if rng.random() < 0.03 else int(rng.integers(least, most + 1)) for _ in range(count))


def draw_input(rng, rank):
    return np.zeros(near(rng, rank + rng.choice([1, 2]), 1, 9), "float32")


def draw_window(rng, rank):
    return {"stride": near(rng, rank, 1, 4), "padding": near(rng, rank, 0, 1 + rng.integers(2))}


@many
@given(rank=ranks, rng=generators)
def test_pool(output_shape, rank, rng):
    x, window = draw_input(rng, rank), draw_window(rng, rank)
    window |= {"kernel_size": near(rng, rank, 1, 5), "dilation": near(rng, rank, 1, 2), "ceil_mode": rng.random() < 0.5}
    want = pytorchs_shape(lambda: reference.max_pool(rank, torch.from_numpy(x), **window)[0])
    if want and reference.has_window_of_padding(x.shape[-rank:], want[-rank:], **window):
        want = None
    assert output_shape("max_pool", rank, x, **window) == want


@many
@given(rank=ranks, rng=generators)
def test_conv(output_shape, rank, rng):
    x, window = draw_input(rng, rank), draw_window(rng, rank) | {"dilation": near(rng, rank, 1, 2)}
    x = x if x.size else np.zeros((2,) * x.ndim, "float32")  # PyTorch checks less of an empty input
    channels = x.shape[-rank - 1] * rng.integers(1, 3) + (rng.random() < 0.1)
    weight = np.zeros((channels, 1 + (rng.random() < 0.05), *rng.integers(1, 5, rank)), "float32")
    bias = np.zeros(channels + (rng.random() < 0.05), "float32")
    want = pytorchs_shape(lambda: reference.depthwise_conv(rank, *map(torch.from_numpy, (x, weight, bias)), **window))
    assert output_shape("depthwise_conv", rank, x, weight, bias, **window) == want


@many
@given(rank=ranks, rng=generators)
def test_unpool(output_shape, rank, rng):
    x = draw_input(rng, rank)
    indices = np.zeros(x.shape, "int64")
    kernel, stride, padding = rng.integers(1, 4, rank), rng.integers(1, 4, rank), rng.integers(0, 3, rank)
    window = {"kernel_size": kernel, "stride": stride, "padding": padding}
    if rng.random() < 0.5:
        window["output_size"] = (np.array(x.shape[-rank:]) - 1) * stride + kernel - 2 * padding + rng.integers(-2, 3)
    window = {name: values.tolist() for name, values in window.items()}
    want = pytorchs_shape(lambda: reference.max_unpool(rank, torch.from_numpy(x), torch.from_numpy(indices), **window))
    if want and 0 in want[-rank:] and x.size:
        want = None  # every index is outside an empty plane, but there PyTorch does not look
    if x.shape[-rank - 1] == 0:
        want = None  # PyTorch takes the channels of an unbatched input for a batch, which may be empty
    assert output_shape("max_unpool", rank, x, indices, **window) == want


X, ZEROS = np.ones((1, 1, 2, 2), "float32"), np.zeros((1, 1, 2, 2), "int64")


def both(ops, name, arrays, window):
    rank, family = int(name[-2]), name[:-2]
    return (
        lambda: getattr(ops, name)(*arrays, **window),
        lambda: getattr(reference, family)(rank, *map(torch.from_numpy, arrays), **window),
    )


@pytest.mark.parametrize(
    ("name", "arrays", "window", "field"),
    [
        ("max_pool2d", [X[0, 0, 0]], {"kernel_size": 1}, "input"),
        ("max_pool2d", [X[None]], {"kernel_size": 1}, "input"),
        ("max_pool2d", [X], {"kernel_size": (1, 1, 1)}, "kernel_size"),
        ("max_pool2d", [X], {"kernel_size": 1.5}, "kernel_size"),
        ("max_unpool2d", [X, ZEROS + 16], {"kernel_size": 2}, "indices"),
        ("max_unpool2d", [X, ZEROS - 1], {"kernel_size": 2}, "indices"),
        ("max_unpool2d", [X, ZEROS[..., :1]], {"kernel_size": 2}, "indices"),
        ("max_unpool2d", [X, X], {"kernel_size": 2}, "indices"),
        ("depthwise_conv2d", [X, X.astype("float64")], {}, "weight"),
        ("depthwise_conv2d", [X, X], {"padding": "full"}, "padding"),
    ],
)
def test_both_refuse(ops, name, arrays, window, field):
    ours, theirs = both(ops, name, arrays, window)
    with pytest.raises((RuntimeError, TypeError, ValueError, IndexError)):
        theirs()
    with pytest.raises(REFUSALS) as refusal:
        ours()
    assert refusal.value.field == field


@pytest.mark.parametrize(
    ("name", "arrays", "window", "field"),
    [
        ("max_pool2d", [X], {"kernel_size": 2, "padding": 1, "dilation": 3}, "dilation"),
        ("max_unpool2d", [X, ZEROS], {"kernel_size": 0, "stride": 2}, "kernel_size"),
        ("max_unpool2d", [X, ZEROS], {"kernel_size": 2, "padding": -1}, "padding"),
        ("max_unpool2d", [X, ZEROS], {"kernel_size": 2, "output_size": (7, 7, 4, 4)}, "output_size"),
    ],
)
def test_only_opserve_refuses(ops, name, arrays, window, field):
    ours, theirs = both(ops, name, arrays, window)
    theirs()
    with pytest.raises(REFUSALS) as refusal:
        ours()
    assert refusal.value.field == field


@pytest.mark.parametrize("arrays", [(X.astype("uint8"), ZEROS), (X, ZEROS.astype("int32"))])
def test_only_pytorch_refuses(ops, arrays):
    ours, theirs = both(ops, "max_unpool2d", arrays, {"kernel_size": 2})
    with pytest.raises(RuntimeError):
        theirs()
    assert ours().ravel().tolist() == [1] + [0] * 15
