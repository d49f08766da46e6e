"""The layers of `opserve_client.torch` take the arguments of PyTorch's, and train as those do."""

import copy
import inspect

import numpy as np
import pytest
import torch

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


def test_a_layer_follows_its_arguments_from_call_to_call():
    x, indices, unpool = torch.ones(1, 1, 2), torch.tensor([[[0, 3]]]), remote.MaxUnpool1d(2, ops=opserve_kernels)
    assert [unpool(x, indices, np.array([size])).shape[-1] for size in (4, 5)] == [4, 5]
    conv = remote.DepthwiseConv1d(1, 1, 1, bias=False, ops=opserve_kernels).requires_grad_(False)
    for value, padding in ((2, 0), (3, 0), (3, 1)):
        conv.padding = padding
        conv.weight.fill_(value)
        assert conv(x).tolist() == [[[0] * padding + [value] * 2 + [0] * padding]]


def test_an_integer_image_is_convolved_with_float_weights():
    layer = remote.DepthwiseConv1d(1, 1, 1, bias=False, ops=opserve_kernels)
    torch.nn.init.constant_(layer.weight, 1.5)
    for autocasts in (False, True):
        with torch.autocast("cpu", enabled=autocasts):
            assert layer(torch.tensor([[1, 200]], dtype=torch.uint8)).tolist() == [[2, 255]]


def test_pytorchs_operators_stand_in_without_changing_an_answer_or_a_check():
    x = torch.tensor([[[0, 1, 200, 100]]], dtype=torch.uint8)
    assert torch.func.vmap(remote.MinPool2d((1, 2), ops=opserve_kernels))(x[None]).tolist() == [[[[0, 100]]]]
    with pytest.raises(InvalidArgumentError, match="4 channels"):
        torch.func.vmap(remote.DepthwiseConv1d(4, 4, 1, ops=opserve_kernels))(torch.ones(1, 1, 2, 3))


def test_padding_counts_as_in_pytorch_but_same_padding_keeps_a_flat_input_flat(ops):
    x = torch.full((1, 3), 6.0)
    assert remote.AvgPool1d(3, 1, 1, ops=ops)(x).tolist() == [[4, 6, 4]]
    assert remote.AvgPool1d(3, 1, "same", ops=ops)(x).tolist() == [[6, 6, 6]]
    assert remote.AvgPool1d(3, 1, "same", count_include_pad=True, ops=ops)(x).tolist() == [[4, 6, 4]]


def test_ops_that_give_no_tensors_are_refused(client):
    for ops in (client.pipeline(), AsyncClient(client.url), client.url):
        with pytest.raises(InvalidArgumentError, match="ops is a Client"):
            remote.MaxPool2d(2, ops=ops)
