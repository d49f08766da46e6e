"""The functions and the array layers take PyTorch's tensors, and refuse those whose meaning they would lose."""

import asyncio

import astropy.units
import numpy as np
import pytest
import torch
from astropy.nddata import CCDData
from torch import nn
from torch.testing._internal.two_tensor import TwoTensor

import opserve_kernels
from opserve_client import AsyncClient, InvalidArgumentError, adept
from opserve_client import nn as array_layers

pytestmark = pytest.mark.parity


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


def test_pytorchs_own_types_serve_as_arguments(client):
    x = torch.rand(1, 2, 4, 4)
    y, indices = client.max_pool2d(
        x, torch.tensor(2), return_indices=True, indices_dtype=torch.int32, device=torch.device("cpu")
    )
    assert indices.dtype == torch.int32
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


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.bool], ids=str)
def test_the_plain_functions_read_and_write_tensors_and_give_arrays(dtype):
    x, out = torch.randn(2, 3, 8, 8).relu().to(dtype).transpose(2, 3), torch.empty(2, 3, 4, 4, dtype=dtype)
    result = opserve_kernels.max_pool2d(x, 2, out=out)
    assert (type(result), result.ctypes.data) == (np.ndarray, out.data_ptr())
    assert torch.equal(out.float(), nn.MaxPool2d(2)(x.float()))


def test_a_lazily_negated_tensor_is_not_read_without_its_sign():
    with pytest.raises(ValueError, match="resolve_neg"):
        opserve_kernels.max_pool1d(torch.tensor([1j, 2j]).conj().imag, 2)


def test_an_array_layer_refuses_a_tensor_that_needs_a_gradient(ops):
    x, conv = torch.rand(1, 2, 4, 4, requires_grad=True), array_layers.DepthwiseConv2d(2, 2, 3, ops=ops)
    for layer in (array_layers.MaxPool2d(2, ops=ops), adept.MaxPool2d(2, ops=ops), conv):
        with pytest.raises(ValueError, match="detach"):
            layer(x)
        assert layer(x.detach()).shape[:2] == (1, 2)
    conv.weight = torch.rand(2, 1, 3, 3, requires_grad=True)
    with pytest.raises(ValueError, match="detach") as refusal:
        conv(x.detach())
    assert refusal.value.field == "weight"
