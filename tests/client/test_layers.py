import copy
import pickle

import numpy as np
import pytest

import opserve_kernels
from harness import oracle
from opserve_client import Client, InvalidArgumentError, adept, nn
from tests.compare import assert_identical
from tests.wrong_server import wrong_server  # noqa: F401

ranks = pytest.mark.parametrize("rank", [1, 2, 3])


@pytest.fixture(params=["default", "client", "in_process"])
def ops(request, monkeypatch):
    if request.param == "in_process":
        yield opserve_kernels
    elif request.param == "default":
        monkeypatch.setenv("OPSERVE_URL", request.getfixturevalue("server_url"))
        yield None
    else:
        with Client(request.getfixturevalue("server_url")) as client:
            yield client


def image(rank):
    return np.random.default_rng(0).standard_normal((2, 3, *[6] * rank), "float32")


@ranks
def test_pool_and_unpool(ops, rank):
    x = image(rank)
    y, indices = getattr(nn, f"MaxPool{rank}d")(3, 2, 1, 1, True, False, ops=ops)(x)
    for got, want in zip((y, indices), oracle.max_pool(x, [(3, 2, 1, 1, 1)] * rank), strict=True):
        assert_identical(got, want)
    restored = getattr(nn, f"MaxUnpool{rank}d")(3, 2, 1, ops=ops).forward(y, indices, output_size=x.shape)
    assert_identical(restored, oracle.max_unpool(y, indices, x.shape[2:]))


@ranks
def test_conv(ops, rank):
    x, layer = image(rank), getattr(nn, f"DepthwiseConv{rank}d")(3, 6, 3, 2, 1, ops=ops)
    want = oracle.depthwise_conv(x, *layer.parameters(), [(3, 2, 1, 1, 1)] * rank)
    np.testing.assert_allclose(copy.deepcopy(layer)(x), want, atol=1e-5)


def test_stride_defaults_to_the_kernel_but_in_adept_to_one(ops):
    assert nn.MaxPool2d(3, ops=ops)(image(2)).shape == (2, 3, 2, 2)
    assert adept.MaxPool2d(kernel=3, ops=ops)(image(2)).shape == (2, 3, 4, 4)


def test_to_chooses_the_device(ops):
    layer = nn.MaxPool2d(2, ops=ops)
    assert layer.to("cuda:63") is layer
    with pytest.raises(ValueError, match="cuda:63"):
        layer(image(2))
    assert layer.to("cpu")(image(2)).shape == (2, 3, 3, 3)


def test_parameters_and_modes():
    layer = nn.DepthwiseConv2d(8, 16, (3, 5), dtype="float16")
    assert [(name, value.shape, value.dtype.name) for name, value in layer.named_parameters()] == [
        ("weight", (16, 1, 3, 5), "float16"),
        ("bias", (16,), "float16"),
    ]
    assert 0.9 < np.abs(layer.weight).max() * 15**0.5 < 1.001
    assert_identical(pickle.loads(pickle.dumps(layer)).weight, layer.weight)
    assert len(list(nn.DepthwiseConv1d(2, 2, 3, bias=False).parameters())) == 1
    assert list(nn.MaxPool3d(2).parameters()) == []
    assert [layer.training, layer.eval().training, layer.train().training] == [True, False, True]


def test_repr_shows_the_geometry():
    layers = [nn.MaxPool2d(3, 2, 1), nn.MaxUnpool1d(2).to(0), nn.DepthwiseConv2d(4, 8, 3, padding="same", bias=False)]
    assert list(map(repr, layers)) == [
        "MaxPool2d(kernel_size=3, stride=2, padding=1, dilation=1, ceil_mode=False)",
        "MaxUnpool1d(kernel_size=2, stride=2, padding=0, device=0)",
        "DepthwiseConv2d(4, 8, kernel_size=(3, 3), stride=1, padding='same', dilation=1, bias=False)",
    ]


@pytest.mark.parametrize(
    "mistake",
    [
        {"in_channels": 0},
        {"out_channels": 6},
        {"kernel_size": (3, 3, 3)},
        {"kernel_size": 1.5},
        {"groups": 1},
        {"padding_mode": "mirror"},
        {"dtype": "int32"},
        {"ops": "a URL"},
    ],
    ids=str,
)
def test_a_convolutions_bad_argument_is_refused(mistake):
    with pytest.raises(InvalidArgumentError, match="DepthwiseConv2d") as refusal:
        nn.DepthwiseConv2d(**{"in_channels": 4, "out_channels": 8, "kernel_size": 3} | mistake)
    assert [refusal.value.field] == list(mistake)


def test_an_input_with_other_channels_is_refused():
    with pytest.raises(InvalidArgumentError, match="6 channels"):
        nn.DepthwiseConv2d(6, 6, 3, ops=opserve_kernels)(image(2))


class ClientSubclass(Client):
    pass


@pytest.mark.parametrize("kind", [Client, ClientSubclass])
def test_a_pickled_layer_names_no_server_and_keeps_its_options(kind, wrong_server, server_url, monkeypatch):  # noqa: F811
    monkeypatch.setenv("OPSERVE_URL", server_url)
    saved = pickle.dumps(nn.MaxPool2d(2, ops=kind(wrong_server.url)))
    assert b"127.0.0.1" not in saved
    assert pickle.loads(saved)(image(2)).shape == (2, 3, 3, 3)
    with pytest.raises(InvalidArgumentError, match="cuda:63"):
        pickle.loads(pickle.dumps(nn.MaxPool2d(2, ops=kind(wrong_server.url, device="cuda:63"))))(image(2))
    assert not wrong_server.requests


def test_an_average_has_the_functions_default_divisor(ops):
    x = np.full((1, 3), 6, "float32")
    assert nn.AvgPool1d(3, 1, "same", ops=ops)(x).tolist() == [[6, 6, 6]]
    assert nn.AvgPool1d(3, 1, 1, ops=ops)(x).tolist() == [[4, 6, 4]]


@pytest.mark.parametrize("kind", [nn.MaxPool2d, adept.MaxPool2d])
def test_a_colour_picture_needs_a_data_format(ops, kind):
    picture = np.zeros((16, 16, 3), "uint8")
    with pytest.raises(ValueError, match="data_format"):
        kind(2, 2, ops=ops)(picture)
    assert kind(2, 2, ops=ops, data_format="HWC")(picture).shape == (8, 8, 3)
