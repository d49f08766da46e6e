"""The SDK as a PyTorch user meets it: tensors in and out, and modules that train."""

import asyncio
import copy
import inspect

import astropy.units
import numpy as np
import pytest
import torch
from astropy.nddata import CCDData
from torch.testing._internal.two_tensor import TwoTensor

import opserve_client.nn
import opserve_client.torch as remote
import opserve_kernels
from opserve_client import AsyncClient, InvalidArgumentError

pytestmark = pytest.mark.parity

ranks = pytest.mark.parametrize("rank", [1, 2, 3])


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def assert_equal(got, want):
    torch.testing.assert_close(got, want, rtol=0, atol=0)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16, torch.uint8], ids=str)
@pytest.mark.parametrize(
    "view",
    [
        lambda x: x,
        lambda x: x.contiguous(memory_format=torch.channels_last),
        lambda x: x[:, 1:, ::2, 1:],
        lambda x: x[:1].expand(3, -1, -1, -1),
        lambda x: x[:0],
    ],
    ids=["contiguous", "channels_last", "sliced", "expanded", "empty"],
)
def test_tensors_come_back_as_tensors(client, dtype, view):
    x = view((torch.rand(2, 3, 8, 9) * 100).to(dtype))
    want = torch.nn.functional.max_pool2d(x.contiguous(), 2, return_indices=True)
    assert_equal(client.max_pool2d(x, 2, return_indices=True), want)


@ranks
@pytest.mark.parametrize(
    ("name", "arguments"),
    [("AvgPool", (3, 2, 1, True, False)), ("AdaptiveAvgPool", (4,)), ("AdaptiveMaxPool", (4,))]
    + [("Conv", (2, 4, 3, 2, 2, 1, 2, True, mode)) for mode in ("reflect", "replicate", "circular")],
)
def test_the_familys_layers_train_as_pytorchs_do(ops, rank, name, arguments):
    theirs = getattr(torch.nn, f"{name}{rank}d")(*arguments)
    ours = getattr(remote, f"{name.replace('Conv', 'DepthwiseConv')}{rank}d")(*arguments, ops=ops)
    ours.load_state_dict(theirs.state_dict())
    x = torch.randn(2, 2, *[7] * rank, requires_grad=True)
    got, want = (
        (y := layer(x), *torch.autograd.grad(y.square().sum(), [x, *layer.parameters()])) for layer in (ours, theirs)
    )
    torch.testing.assert_close(got, want, rtol=1e-4, atol=1e-4)
    ours.data_format = "N" + "DHW"[-rank:] + "C"
    torch.testing.assert_close(ours(x.movedim(1, -1)), want[0].movedim(1, -1))


def test_pytorchs_own_types_serve_as_arguments(client):
    x = torch.rand(1, 2, 4, 4, requires_grad=True)
    y, indices = client.max_pool2d(
        x, torch.tensor(2), return_indices=True, indices_dtype=torch.int32, device=torch.device("cpu")
    )
    assert (indices.dtype, y.requires_grad) == (torch.int32, False)
    assert client.max_unpool2d(y, indices, output_size=x.shape).shape == x.shape
    assert client.shape.max_pool2d(torch.empty(1, 2, 4, 4, dtype=torch.bfloat16, device="meta"), 2) == (
        (1, 2, 2, 2),
        "bfloat16",
    )


def test_the_first_tensor_decides_the_kind(client):
    x, weight = torch.rand(1, 2, 4, 4), torch.rand(2, 1, 3, 3)
    assert isinstance(client.depthwise_conv2d(x, weight.numpy()), torch.Tensor)
    assert isinstance(client.depthwise_conv2d(x.numpy(), weight), np.ndarray)


def test_pipelines_and_the_async_client_return_tensors(server_url):
    async def pool_twice(x):
        async with AsyncClient(server_url) as ops:
            steps = ops.pipeline()
            return await steps.run(steps.max_pool2d(steps.max_pool2d(x, 2), 2))

    x = torch.rand(1, 2, 8, 8).bfloat16()
    assert_equal(asyncio.run(pool_twice(x)), torch.nn.functional.max_pool2d(x, 4))


NOT_PLAIN_VALUES = {
    "meta": lambda x: x.to("meta"),
    "complex": lambda x: x.cfloat(),
    "is sparse": lambda x: x.to_sparse(),
    "is sparse; make it dense": lambda x: x.to_sparse_csr(),
    "is quantised": lambda x: torch.quantize_per_tensor(x, 0.5, 0, torch.qint8),
    "is nested": lambda x: torch.nested.nested_tensor([x, x]),
    "is nested; give": lambda x: torch.nested.nested_tensor([x, x], layout=torch.jagged),
    "is masked": lambda x: torch.masked.masked_tensor(x, x > 0),
    "ZeroTensor": lambda x: torch._efficientzerotensor(x.shape),
    "subclass": lambda x: TwoTensor(x, -x),
    "has a unit": lambda x: x.numpy() * astropy.units.m,
    "is masked, and": lambda x: CCDData(x.numpy(), unit="", mask=x.numpy() > 0),
}


@pytest.mark.filterwarnings("ignore::UserWarning")  # PyTorch calls several of these prototypes
@pytest.mark.parametrize("cause", NOT_PLAIN_VALUES)
def test_a_tensor_that_is_not_plain_values_is_refused(ops, cause):
    with pytest.raises((InvalidArgumentError, opserve_kernels.ArgumentError), match=cause) as refusal:
        ops.max_pool2d(NOT_PLAIN_VALUES[cause](torch.eye(4)), 2)
    assert refusal.value.field == "input"


@ranks
@pytest.mark.parametrize("package", [opserve_client.nn, remote], ids=["nn", "torch"])
@pytest.mark.parametrize("family", ["MaxPool", "AdaptiveMaxPool", "AdaptiveAvgPool", "MaxUnpool", "DepthwiseConv"])
def test_layers_have_pytorchs_arguments_and_defaults(package, family, rank):
    def defaults(layer):
        parameters = inspect.signature(layer).parameters.values()
        return [(p.name, None if p.name == "groups" else p.default) for p in parameters if p.kind != p.KEYWORD_ONLY]

    theirs = getattr(torch.nn, f"{family.removeprefix('Depthwise')}{rank}d")
    assert defaults(getattr(package, f"{family}{rank}d")) == defaults(theirs)


def leaf(rank):
    return torch.randn(1, 2, *[(9,), (4, 5), (3, 3, 3)][rank - 1], dtype=torch.float64, requires_grad=True)


@ranks
def test_gradcheck_pool_and_unpool(ops, rank):
    x = leaf(rank)
    assert torch.autograd.gradcheck(getattr(remote, f"MaxPool{rank}d")(3, 2, 1, ceil_mode=True, ops=ops), x)
    y, indices = getattr(remote, f"MaxPool{rank}d")(2, return_indices=True, ops=ops)(x)
    assert (indices.dtype, indices.requires_grad) == (torch.int64, False)
    unpool = getattr(remote, f"MaxUnpool{rank}d")(2, ops=ops)
    assert torch.autograd.gradcheck(lambda y: unpool(y, indices, x.shape), y.detach().requires_grad_())


@ranks
@pytest.mark.parametrize("bias", [True, False])
def test_gradcheck_conv(ops, rank, bias):
    layer = getattr(remote, f"DepthwiseConv{rank}d")(2, 4, 2, 2, "same", bias=bias, dtype=torch.float64, ops=ops)
    parameters = dict(layer.named_parameters())

    def forward(x, *values):
        return torch.func.functional_call(layer, dict(zip(parameters, values, strict=True)), (x,))

    assert len(parameters) == 1 + bias
    assert torch.autograd.gradcheck(forward, (leaf(rank), *parameters.values()))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_outputs_may_be_changed_in_place(ops, dtype):
    x = torch.randn(2, 3, 6, 6).to(dtype, memory_format=torch.channels_last).requires_grad_()
    layers = remote.MaxPool2d(2, ops=ops), torch.nn.MaxPool2d(2)
    assert_equal(*(torch.autograd.grad(layer(x).relu_().sum(), x) for layer in layers))


@pytest.mark.parametrize("kind", [remote.MaxPool2d, remote.MinPool2d, remote.AvgPool2d])
def test_second_derivatives_and_tangents(client, kind):
    assert torch.autograd.gradgradcheck(kind(2, ops=client), leaf(2), fast_mode=True)
    assert torch.autograd.gradcheck(kind(2, ops=client), leaf(2), fast_mode=True, check_forward_ad=True)


def test_modules_start_copy_and_load_like_pytorchs(ops):
    ours = remote.DepthwiseConv2d(3, 6, 3, padding=1, ops=ops)
    torch.manual_seed(0)
    theirs = torch.nn.Conv2d(3, 6, 3, padding=1, groups=3)
    torch.testing.assert_close(ours.state_dict(), theirs.state_dict())
    theirs.reset_parameters()
    twin = copy.deepcopy(ours)
    twin.load_state_dict(theirs.state_dict())
    x = torch.randn(2, 3, 5, 5)
    torch.testing.assert_close(twin(x), theirs(x))
    assert not torch.equal(ours.weight, twin.weight)
    assert twin.bfloat16()(x.bfloat16()).dtype == torch.bfloat16
    assert repr(ours) == "DepthwiseConv2d(3, 6, kernel_size=(3, 3), stride=1, padding=1, dilation=1)"


class Autoencoder(torch.nn.Module):
    def __init__(self, conv, pool, unpool, **options):
        super().__init__()
        self.encode = conv(2, 4, 3, padding=1, groups=2, **options)
        self.pool, self.unpool = pool(2, return_indices=True, **options), unpool(2, **options)
        self.decode = conv(4, 4, 3, padding=1, groups=4, **options)

    def forward(self, x):
        decoded = self.decode(self.unpool(*self.pool(self.encode(x).relu_())))
        return decoded.unflatten(1, (2, 2)).sum(2)


def train(model, images):
    optimizer, losses = torch.optim.Adam(model.parameters(), lr=0.03), []
    for _ in range(60):
        optimizer.zero_grad()
        loss = torch.nn.functional.mse_loss(model(images), images)
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
    return losses


def test_an_autoencoder_trains_to_the_same_loss(server_url, monkeypatch):
    monkeypatch.setenv("OPSERVE_URL", server_url)
    images = torch.nn.functional.interpolate(torch.rand(4, 2, 4, 4, dtype=torch.float64), 16, mode="bicubic")
    theirs = Autoencoder(torch.nn.Conv2d, torch.nn.MaxPool2d, torch.nn.MaxUnpool2d).double()
    ours = Autoencoder(remote.DepthwiseConv2d, remote.MaxPool2d, remote.MaxUnpool2d).double()
    ours.load_state_dict(theirs.state_dict())
    losses = train(ours, images)
    np.testing.assert_allclose(losses, train(theirs, images), rtol=1e-9)
    assert losses[-1] < images.var() / 2  # it has learned more than their mean


def test_the_gradient_of_a_sum_is_a_broadcast():
    layer = remote.DepthwiseConv2d(4, 4, 3, padding=1, ops=opserve_kernels)
    layer(torch.randn(2, 4, 16, 16)).sum().backward()
    assert layer.bias.grad.tolist() == [512] * 4
