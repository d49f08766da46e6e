"""Whatever PyTorch can do with a model, it can do with the converted one, with the same result."""

import copy
import io
import pickle
from unittest import mock

import httpx
import onnxruntime
import pytest
import torch
from torch import nn
from torch.autograd import forward_ad
from torch.testing._internal.two_tensor import TwoTensor
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

import opserve_kernels
from opserve_client import Client
from opserve_client._torch import sizes
from opserve_client.torch import convert, revert

pytestmark = [pytest.mark.parity, pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::UserWarning")]


class Unpooling(nn.Module):
    def __init__(self):
        super().__init__()
        self.pool, self.unpool = nn.AdaptiveMaxPool2d(2, return_indices=True), nn.MaxUnpool2d(2)

    def forward(self, x):
        pooled, indices = self.pool(x)
        return self.unpool(pooled, indices)


@pytest.fixture
def model():
    torch.manual_seed(0)
    conv = nn.Conv2d(2, 4, 3, padding=1, groups=2, padding_mode="reflect")
    pools = nn.MaxPool2d(2), nn.AvgPool2d(3, 1, 1), Unpooling(), nn.AdaptiveAvgPool2d((2, 2))
    return nn.Sequential(conv, nn.BatchNorm2d(4), nn.ReLU(), *pools).eval()


def sample():
    return torch.randn(2, 2, 8, 8, generator=torch.Generator().manual_seed(1))


def loss(model):
    return lambda x: model(x).square().sum()


def tangent(model, x):
    with forward_ad.dual_level(), torch.no_grad():
        return forward_ad.unpack_dual(model(forward_ad.make_dual(x, x.cos()))).tangent


def gradient_penalty(model, x):
    (gradient,) = torch.autograd.grad(loss(model)(x.requires_grad_()), x, create_graph=True)
    return torch.autograd.grad(gradient.square().sum(), [x, *model.parameters()])


def batched_gradients(model, x):
    y = model(x.requires_grad_())
    seeds = torch.stack([y, y.cos()]).detach()
    by_vmap = torch.func.vmap(lambda seed: torch.autograd.grad(y, x, seed, retain_graph=True))(seeds)
    return by_vmap, torch.autograd.grad(y, x, seeds, is_grads_batched=True)


def onnx(model, x):
    del model[5:]  # ONNX has no unpooling of PyTorch's
    torch.onnx.export(model, (x,), file := io.BytesIO(), input_names=["x"], dynamo=False)
    return onnxruntime.InferenceSession(file.getvalue()).run(None, {"x": x.numpy()})


def script(model, x):
    del model[5]  # PyTorch cannot script its unpooling
    torch.jit.save(torch.jit.script(model), file := io.BytesIO())
    return torch.jit.load(io.BytesIO(file.getvalue()))(x)


def flops(model, x):
    with FlopCounterMode(display=False) as counter:
        loss(model)(x).backward()
    return counter.get_total_flops()


def resizing(model, x):
    loss(model)(x).backward()
    tensors = x, model(x), *model.parameters(), model[0].weight.grad
    return [tensor.untyped_storage().resize_(0).size() for tensor in tensors]


def shallow_copy(model, x):
    replica = model[0]._replicate_for_data_parallel()
    replica.weight, replica.bias = 2 * model[0].weight, None
    pool = copy.copy(model[3])
    pool.kernel_size = 3
    return replica(x), pool(x)


def changed_class(model, x):
    class Doubling(nn.MaxPool2d):
        def forward(self, x):
            return 2 * super().forward(x)

    model[3].__class__ = Doubling
    with mock.patch.object(nn.AvgPool2d, "forward", lambda self, x: -x):
        return model(x)


def changed_padding(model, x):
    model[0].padding, results = (2, 2), []
    for sides in ((1, 1, 1, 1), (2, 2, 0, 0), (0, 2, 1, 0)):  # as image generators do, to make tiles
        model[0]._reversed_padding_repeated_twice = sides
        results.append(model[0](x))
    return results


def checkpoint_with_one_pass_watched(model, x):
    with FlopCounterMode(display=False):
        total = checkpoint(loss(model), x.requires_grad_(), use_reentrant=False)
    return torch.autograd.grad(total, x)


def onnx_of_a_program(model, x):
    pytest.importorskip("onnxscript")
    return torch.onnx.export(torch.export.export(model[:5], (x,)), verbose=False)(x)


def refusal(model, x):
    with pytest.raises(RuntimeError, match="to have 2 channels"):
        model(x[:, :1])


DERIVATIVES = {
    "forward mode": tangent,
    "jvp": lambda model, x: torch.func.jvp(model, (x,), (x.cos(),)),
    "grad": lambda model, x: torch.func.grad(loss(model))(x),
    "jacrev": lambda model, x: torch.func.jacrev(model)(x),
    "vmap of grad": lambda model, x: torch.func.vmap(torch.func.grad(loss(model)))(torch.stack([x, -x])),
    "gradient penalty": gradient_penalty,
    "batched gradients": batched_gradients,
    "zero gradient": lambda model, x: torch.autograd.grad(model(x.requires_grad_()).sgn().sum(), x),
    "checkpoint": lambda model, x: torch.autograd.grad(
        checkpoint(loss(model), x.requires_grad_(), use_reentrant=False), x
    ),
}
USES = DERIVATIVES | {
    "quantised": lambda model, x: model[3:5](torch.quantize_per_tensor(x, 0.1, 64, torch.quint8)).dequantize(),
    "integers": lambda model, x: model[3:5]((9 * x).long()),
    "subclass": lambda model, x: model(TwoTensor(x, -x)).b,
    "negated": lambda model, x: model[3](torch.complex(x, x).conj().imag),
    "ONNX": onnx,
    "script": script,
    "fuse": lambda model, x: torch.ao.quantization.fuse_modules(model, ["0", "1", "2"])(x),
    "classes": lambda model, x: [type(model[0]) is nn.Conv2d, type(model[3]) is nn.MaxPool2d],
    "compile": lambda model, x: [torch.compile(each, fullgraph=True, backend="eager")(x) for each in model[3:5]],
    "FLOPs": flops,
    "resizing": resizing,
    "shallow copy": shallow_copy,
    "weight norm": lambda model, x: copy.deepcopy(nn.utils.parametrizations.weight_norm(model[0]))(x),
    "changed class": changed_class,
    "changed padding": changed_padding,
    "channels-last weights": lambda model, x: model.to(memory_format=torch.channels_last)[:5](x).stride(),
    "checkpoint with one pass watched": checkpoint_with_one_pass_watched,
    "ONNX of a program": onnx_of_a_program,
    "refusal": refusal,
}


@pytest.mark.parametrize("use", USES.values(), ids=USES)
def test_a_use_gives_the_same_before_and_after(kernel_calls, ops, model, use):
    converted = convert(copy.deepcopy(model), ops)
    converted(sample())
    assert len(kernel_calls) == 6
    torch.testing.assert_close(use(converted, sample()), use(model, sample()))


@pytest.mark.parametrize("use", DERIVATIVES.values(), ids=DERIVATIVES)
def test_an_exported_model_has_every_derivative(kernel_calls, model, use):
    exported = torch.export.export(convert(copy.deepcopy(model), opserve_kernels), (sample(),)).module()
    assert "opserve" in exported.code
    torch.testing.assert_close(use(exported, sample()), use(model, sample()))


def test_convert_takes_new_ops_and_revert_leaves_no_trace(kernel_calls, model):
    attributes = [set(vars(layer)) for layer in model.modules()]
    convert(convert(model, Client(transport=httpx.MockTransport(pytest.fail))), opserve_kernels)
    copy.deepcopy(pickle.loads(pickle.dumps(model)))(sample())
    assert len(kernel_calls) == 6
    assert revert(model) is model
    assert [set(vars(layer)) for layer in model.modules()] == attributes


def test_only_a_layer_that_gains_runs_our_kernels(kernel_calls, monkeypatch, model):
    monkeypatch.setattr(sizes, "LEAST_CELLS", sample().numel())
    monkeypatch.setattr(sizes, "LEAST_CELLS_WHERE_PYTORCH_IS_FAST", 10**6)
    convert(model, opserve_kernels)(sample())
    assert kernel_calls == ["depthwise_conv2d", "max_pool2d"]
    model[0](sample().contiguous(memory_format=torch.channels_last))
    convert(nn.AdaptiveAvgPool2d(1), opserve_kernels)(sample())
    assert len(kernel_calls) == 2
