"""`torch.ops.opserve.*` behave as PyTorch's own operators do, in shapes, types, layouts and autocast."""

import httpx
import pytest
import torch
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

import opserve_client.torch as ours
from opserve_client import Client, InvalidArgumentError
from opserve_client.torch import convert
from tests.parity.networks import LAYERS, assert_same_with_gradients, each_layer, each_rank, pair, sample

pytestmark = [pytest.mark.parity, pytest.mark.usefixtures("fresh_start")]


class Recorder(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        if operator.namespace == "opserve":
            self.calls.append((operator, args))
        return operator(*args, **(kwargs or {}))


@each_layer
@pytest.mark.parametrize(("rank", "channels_last"), [(1, True), (2, False), (3, True)])
def test_opcheck(ops, build, rank, channels_last):
    x = sample(rank, channels_last)
    exported = torch.export.export(convert(build(rank), ops=ops), (x,)).module()
    with Recorder() as recorder:
        exported(x).sum().backward()
    assert len(recorder.calls) >= 2
    for operator, arguments in recorder.calls:
        is_forward = "backward" not in operator.name()
        leaves = [
            value.detach().requires_grad_(is_forward and value.is_floating_point()) if torch.is_tensor(value) else value
            for value in arguments
        ]
        torch.library.opcheck(operator, tuple(leaves))


@each_layer
@each_rank
def test_meta_tensors_need_no_service(build, rank):
    original, converted = pair(build(rank), Client(transport=httpx.MockTransport(pytest.fail)))
    x = sample(rank)
    result = converted.to("meta")(x.to("meta"))
    assert (result.shape, result.is_meta) == (original(x).shape, True)


def test_meta_tensors_are_checked():
    with pytest.raises(ValueError, match="padding 2 on the height"):
        ours.MaxPool2d(2, padding=2)(torch.empty(1, 1, 8, 8, device="meta"))
    with pytest.raises(InvalidArgumentError, match="4 channels"):
        ours.DepthwiseConv2d(4, 4, 3, device="meta")(torch.empty(1, 2, 8, 8, device="meta"))


@each_layer
@each_rank
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_autocast_gives_pytorchs_types(ops, build, rank, dtype):
    original, converted = pair(build(rank), ops)
    x = sample(rank)
    with torch.autocast("cpu"):
        got, want = converted(x.to(dtype)), original(x.to(dtype))
    torch.testing.assert_close(got, want, rtol=0.02, atol=0.02)
    got.sum().backward()
    assert all(tensor.grad.dtype == torch.float32 for tensor in (x, *converted.parameters()))


@each_layer
@each_rank
@pytest.mark.parametrize("with_gradients", [False, True])
def test_channels_last_is_kept_where_pytorch_has_it(ops, build, rank, with_gradients):
    layout = [torch.contiguous_format, torch.channels_last, torch.channels_last_3d][rank - 1]
    with torch.set_grad_enabled(with_gradients):
        assert convert(build(rank), ops=ops)(sample(rank, channels_last=True)).is_contiguous(memory_format=layout)


@pytest.mark.parametrize(
    "field",
    ["axes", "footprint", "padding_mode", "nodata", "min_count", "holes", "output_dtype", "output_layout", "out"],
)
def test_a_field_that_pytorch_lacks_is_refused(field):
    with pytest.raises(ValueError, match=f"takes no {field}"):
        torch.ops.opserve.avg_pool1d(torch.ones(1, 4), None, repr({"kernel_size": 2, field: 1}), "opserve_kernels")


@pytest.mark.parametrize("name", ["median_pool1d", "mode_pool2d", "quantile_pool2d"])
def test_an_operator_without_a_gradient_is_not_registered(name):
    assert not hasattr(torch.ops.opserve, name)


@pytest.mark.parametrize("name", ["max", "average", "adaptive max", "adaptive average", "conv", "unpool by default"])
@pytest.mark.parametrize("width", [3, 8])  # the wider input gives results, and so gradients, of such a shape
def test_a_shape_like_a_colour_pictures_is_read_as_pytorch_reads_it(ops, kernel_calls, name, width):
    original, converted = pair(nn.Conv2d(16, 16, 3, 2, 1, groups=16) if name == "conv" else LAYERS[name](2), ops)
    x = torch.randn(16, 36, width, requires_grad=True)
    for model in (converted, torch.export.export(converted, (x,)).module()):
        assert_same_with_gradients(model, original, x)
    assert len(kernel_calls) >= 4


@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last], ids=str)
def test_a_batch_of_narrow_integer_planes_keeps_its_layout(ops, layout):
    x = torch.randint(256, (2, 16, 16, 4), dtype=torch.uint8).contiguous(memory_format=layout)
    layer, want = ours.MaxPool2d(2, return_indices=True, ops=ops), nn.MaxPool2d(2, return_indices=True)(x.float())
    torch.testing.assert_close(layer(x), (want[0].byte(), want[1]), check_stride=True)
    assert [result.stride() for result in layer(x.to("meta"))] == [result.stride() for result in want]
