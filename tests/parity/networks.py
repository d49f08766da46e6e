"""Small layers and networks that several test files convert."""

import copy

import pytest
import torch
from torch import nn

from opserve_client.torch import convert


class Unpooling(nn.Module):
    def __init__(self, rank, is_told_the_size=True):
        super().__init__()
        self.pool = getattr(nn, f"MaxPool{rank}d")(2, return_indices=True, ceil_mode=not is_told_the_size)
        self.unpool, self.is_told_the_size = getattr(nn, f"MaxUnpool{rank}d")(2), is_told_the_size

    def forward(self, x):
        pooled, indices = self.pool(x)
        return self.unpool(pooled, indices, output_size=x.shape if self.is_told_the_size else None)


LAYERS = {
    "max": lambda rank: getattr(nn, f"MaxPool{rank}d")(3, 2, 1, ceil_mode=True),
    "average": lambda rank: getattr(nn, f"AvgPool{rank}d")(3, 2, 1, count_include_pad=False),
    "adaptive max": lambda rank: getattr(nn, f"AdaptiveMaxPool{rank}d")((3, None, 1)[:rank]),
    "adaptive average": lambda rank: getattr(nn, f"AdaptiveAvgPool{rank}d")(2),
    "conv": lambda rank: getattr(nn, f"Conv{rank}d")(4, 8, 3, 2, 1, groups=4, padding_mode="reflect"),
    "same conv": lambda rank: getattr(nn, f"Conv{rank}d")(4, 4, 3, padding="same", groups=4, bias=False),
    "unpool": Unpooling,
    "unpool by default": lambda rank: Unpooling(rank, is_told_the_size=False),
}
each_layer = pytest.mark.parametrize("build", LAYERS.values(), ids=LAYERS)
each_rank = pytest.mark.parametrize("rank", [1, 2, 3])


def sample(rank, channels_last=False, batch=2, side=7):
    x = torch.randn(batch, *range(side, side + rank), 4).movedim(-1, 1)
    return (x if channels_last else x.contiguous()).requires_grad_()


def network():
    names = ["same conv", "unpool", "unpool by default", "max", "average", "conv", "adaptive max"]
    return nn.Sequential(*(LAYERS[name](2) for name in names))


def pair(model, ops):
    return model, convert(copy.deepcopy(model), ops=ops)


def output_and_gradients(model, x):
    output = model(x)
    return output, *torch.autograd.grad(output.square().sum(), [x, *model.parameters()])


def assert_same_with_gradients(got, want, x):
    torch.testing.assert_close(output_and_gradients(got, x), output_and_gradients(want, x), rtol=1e-4, atol=1e-4)
