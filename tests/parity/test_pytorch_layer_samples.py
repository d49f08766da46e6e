"""PyTorch's own samples for its layers, before and after `convert`."""

import copy

import pytest
import torch

import opserve_kernels
from opserve_client.torch import _OUR_CLASSES, convert
from tests.parity.pytorch_samples import module_db

pytestmark = [pytest.mark.parity, pytest.mark.filterwarnings("ignore::UserWarning")]

LAYERS = {info.module_cls.__name__: info for info in module_db if info.module_cls in _OUR_CLASSES}


def results_and_two_derivatives(layer, call):
    results = layer(*call.args, **call.kwargs)
    output, leaves = results[0] if isinstance(results, tuple) else results, [call.args[0], *layer.parameters()]
    first = torch.autograd.grad(output.square().sum(), leaves, retain_graph=True)
    (gradient,) = torch.autograd.grad(output.square().sum(), leaves[0], create_graph=True)
    return results, first, torch.autograd.grad(gradient.square().sum(), leaves, materialize_grads=True)


@pytest.mark.parametrize("info", LAYERS.values(), ids=LAYERS)
def test_samples(kernel_calls, info):
    torch.manual_seed(0)
    for sample in info.module_inputs_func(info, "cpu", torch.float64, requires_grad=True, training=True):
        arguments, options = sample.constructor_input.args, dict(sample.constructor_input.kwargs)
        if "Conv" in info.module_cls.__name__:  # the samples are not depthwise
            arguments, options["groups"] = (arguments[0], 2 * arguments[0], *arguments[2:]), arguments[0]
        layer = info.module_cls(*arguments, **options).double()
        layers = convert(copy.deepcopy(layer), opserve_kernels), layer
        torch.testing.assert_close(*(results_and_two_derivatives(each, sample.forward_input) for each in layers))
    assert kernel_calls
