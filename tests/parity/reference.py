"""PyTorch's answers, on NumPy arrays."""

import ml_dtypes
import numpy as np
import torch
from torch.nn import functional


def tensor(array):
    # Not the SDK's own conversion, which is under test.
    if array.dtype == ml_dtypes.bfloat16:
        return torch.from_numpy(array.astype("float32", order="C")).bfloat16()
    return torch.from_numpy(array.copy())


def array(tensor):
    if tensor.dtype == torch.bfloat16:
        return tensor.detach().float().numpy().astype(ml_dtypes.bfloat16)
    return tensor.detach().numpy()


def wide(array):
    return torch.from_numpy(array.astype("float64", order="C"))


def max_pool(rank, x, **window):
    return getattr(functional, f"max_pool{rank}d")(x, **window, return_indices=True)


def max_unpool(rank, x, indices, **window):
    return getattr(functional, f"max_unpool{rank}d")(x, indices, **window)


def depthwise_conv(rank, x, weight, bias=None, **window):
    return getattr(functional, f"conv{rank}d")(x, weight, bias, **window, groups=x.shape[-rank - 1])


def padded(x, pairs, value):
    return functional.pad(x, [cells for pair in reversed(pairs) for cells in pair], value=value)


def gradients(forward, inputs, grad_output):
    """By autograd, in float64."""
    leaves = [wide(value).requires_grad_() for value in inputs]
    return [array(gradient) for gradient in torch.autograd.grad(forward(*leaves), leaves, wide(grad_output))]


def has_window_of_padding(sizes, outs, kernel_size, stride, padding, dilation, **_):
    """Whether some pooling window holds no real tap, which PyTorch accepts and opserve refuses."""
    for size, out, kernel, step, pad, gap in zip(sizes, outs, kernel_size, stride, padding, dilation, strict=True):
        taps = np.arange(out)[:, None] * step - pad + np.arange(kernel) * gap
        if not ((taps >= 0) & (taps < size)).any(axis=1).all():
            return True
    return False
