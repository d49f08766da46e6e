"""`convert` changes who computes, and nothing else."""

import copy
import logging

import pytest
import torch
from torch import nn
from torch.nn.utils import parametrizations, prune

import opserve_client.torch as ours
import opserve_kernels
from harness.models import MODELS
from opserve_client import AsyncClient, InvalidArgumentError
from opserve_client.torch import convert, revert

pytestmark = [pytest.mark.parity, pytest.mark.usefixtures("kernel_calls")]


def depthwise(kind=nn.Conv2d, **options):
    return kind(4, 4, 3, groups=4, **options)


@pytest.mark.parametrize("name", MODELS)
def test_whole_networks_keep_their_state_and_answers(name):
    torch.manual_seed(0)
    build, (channels, *sides) = MODELS[name]
    model = build().double()
    original, parameters = copy.deepcopy(model), list(model.parameters())
    assert convert(model, ops=opserve_kernels) is model
    assert list(map(id, model.parameters())) == list(map(id, parameters))
    assert list(model.state_dict()) == list(original.state_dict())
    assert list(map(type, model.modules())) == list(map(type, original.modules()))
    x = torch.randn(3, channels, *(64 if len(sides) == 2 else 16 for _ in sides), dtype=torch.float64)
    got, want = (torch.autograd.grad(each(x).square().sum(), [*each.parameters()]) for each in (model, original))
    torch.testing.assert_close(got, want, rtol=1e-5, atol=1e-5)


def test_hooks_go_on_working_and_can_be_removed(ops):
    layer, seen = depthwise(), []
    model = nn.Sequential(layer, layer).eval()
    handles = [
        layer.register_forward_pre_hook(lambda module, _: seen.append(("before", module))),
        layer.register_forward_hook(lambda module, *_: seen.append(("after", module))),
        layer.register_full_backward_hook(lambda module, *_: seen.append(("back", module))),
    ]
    convert(model, ops=ops)
    x = torch.randn(1, 4, 9, 9, requires_grad=True)
    model(x).sum().backward()
    assert seen == [(when, model[0]) for when in ("before", "after", "before", "after", "back", "back")]
    assert not model[1].training
    for handle in handles:
        handle.remove()
    model(x)
    assert len(seen) == 6


def test_a_pruned_layer_stays_pruned(kernel_calls):
    layer, x = prune.random_unstructured(depthwise(), "weight", 0.5), torch.randn(1, 4, 9, 9)
    want = layer(x)
    torch.testing.assert_close(convert(layer, ops=opserve_kernels)(x), want)
    assert kernel_calls == ["depthwise_conv2d"]


class Doubling(nn.MaxPool2d):
    def forward(self, x):
        return 2 * super().forward(x)


class Standardised(nn.Conv2d):
    def _conv_forward(self, x, weight, bias):
        return super()._conv_forward(x, weight - weight.mean(), bias)


class Halving(nn.AvgPool2d):
    """It only chooses the arguments."""

    def __init__(self):
        super().__init__(2)


def patched():
    layer = nn.MaxPool2d(2)
    layer.forward = torch.relu
    return layer


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@pytest.mark.parametrize(
    ("build", "reason"),
    [
        (lambda: Doubling(2), "its own forward"),
        (patched, "its own forward"),
        (lambda: depthwise(Standardised), "its own _conv_forward"),
        (lambda: parametrizations.weight_norm(depthwise()), "parametrizations"),
        (lambda: nn.Conv2d(4, 4, 3, groups=2), "not depthwise"),
        (lambda: depthwise(dtype=torch.complex64), "complex64"),
        (lambda: nn.LazyConv2d(4, 3), "its own"),
        (lambda: nn.AdaptiveAvgPool2d((0, None)), "empty"),
        (lambda: torch.jit.script(nn.AvgPool2d(2)), "TorchScript"),
    ],
)
def test_what_cannot_be_reproduced_is_left_and_logged(caplog, build, reason):
    model = nn.Sequential(layer := build(), Halving())
    attributes = dict(vars(layer))
    with caplog.at_level(logging.INFO, "opserve_client.torch"):
        convert(model, ops=opserve_kernels)
    assert vars(layer).keys() == attributes.keys()
    assert caplog.messages[0].startswith("left 0 ") and reason in caplog.messages[0]
    assert caplog.messages[1:] == ["converted 1 (Halving): calls of the layer itself may now run on opserve"]


@pytest.mark.parametrize(
    ("model", "ops", "field"),
    [(len, None, "model"), (nn.ReLU(), "a URL", "ops"), (nn.ReLU(), AsyncClient(), "ops")],
)
def test_a_wrong_argument_is_named(model, ops, field):
    with pytest.raises(InvalidArgumentError) as refusal:
        convert(model, ops)
    assert refusal.value.field == field


def test_a_wrapper_of_forward_survives_revert_and_stops_calling_opserve(kernel_calls):
    layer, x = convert(nn.MaxPool2d(2), opserve_kernels), torch.randn(1, 4, 8, 8)
    layer.inner = layer.forward
    layer.forward = lambda x: 2 * layer.inner(x)
    assert torch.equal(layer(x), revert(layer)(x))
    assert kernel_calls == ["max_pool2d"]


@pytest.mark.parametrize(("others", "named"), [((3,), {}), ((), {"kernel_size": 3})])
def test_an_argument_that_pytorchs_layer_lacks_is_refused(others, named):
    with pytest.raises(TypeError, match="forward"):
        convert(nn.MaxPool2d(2), opserve_kernels)(torch.randn(1, 4, 8, 8), *others, **named)


def test_a_layer_made_by_hand_keeps_its_ops_unless_others_are_given(wrong_server, monkeypatch):
    monkeypatch.setenv("OPSERVE_URL", wrong_server.url)
    assert convert(ours.MaxPool1d(2, ops=opserve_kernels))(torch.tensor([[1.0, 2]])).item() == 2
