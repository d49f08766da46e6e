"""This module lists layers of real networks, and makes the same call on opserve and on PyTorch."""

import functools
import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, Literal, Self


@dataclass(frozen=True)
class Layer:
    network: str
    operator: Literal["pool", "pool+indices", "unpool", "conv", "average", "adaptive average", "adaptive max"]
    shape: tuple[int, ...]  # of the input; for unpooling, of the tensor that was pooled
    kernel: int  # for adaptive pooling, the output's size
    stride: int = 1
    padding: int = 0
    dilation: int = 1

    @property
    def rank(self) -> int:
        return len(self.shape) - 2

    @property
    def is_adaptive(self) -> bool:
        return self.operator.startswith("adaptive")

    @property
    def is_sum(self) -> bool:
        return self.operator.endswith(("conv", "average"))

    @property
    def label(self) -> str:
        window = f"k{self.kernel} s{self.stride}" + (f" d{self.dilation}" if self.dilation > 1 else "")
        if self.is_adaptive:
            window = f"to {self.kernel}"
        return f"{self.network}, {self.operator} {window}, {'x'.join(map(str, self.shape))}"

    @property
    def is_small_window(self) -> bool:
        """Return whether it is k2 or k3 on planes of 28 x 28 and up, and so should run as fast as memory does."""
        return self.operator != "unpool" and self.kernel <= 3 and min(self.shape[-2:]) >= 28

    def with_elements(self, count: int) -> Self:
        """Return the same layer, with the batch that brings its input nearest to `count` elements."""
        return replace(self, shape=(max(1, round(count / math.prod(self.shape[1:]))), *self.shape[1:]))

    def torch_inputs(self, dtype: str, channels_last: bool = False, device: str = "cpu") -> list[Any]:
        """Return seeded tensors, in the order in which `call` takes them."""
        import torch

        torch.manual_seed(0)
        x = torch.randn(self.shape, device=device)
        tensors = [x * 30 + 128 if dtype == "uint8" else x]
        if self.operator == "unpool":
            tensors = list(replace(self, operator="pool+indices").call(torch.nn.functional, x))
        elif self.operator == "conv":
            weight = torch.randn(self.shape[1], 1, *[self.kernel] * self.rank, device=device)
            tensors += [weight / self.kernel ** (self.rank / 2), torch.randn(self.shape[1], device=device)]
        tensors = [t.to(getattr(torch, dtype)) if t.is_floating_point() else t for t in tensors]
        if channels_last:
            layout = torch.channels_last if self.rank == 2 else torch.channels_last_3d
            tensors = [t.contiguous(memory_format=layout) if t.ndim > 1 else t for t in tensors]
        return tensors

    def bound(self, ops: Any, *tensors: Any, **options: Any) -> Callable[[], Any]:
        """Return the call on `torch.nn.functional`, `opserve_kernels` or a `Client`, ready to be timed."""
        steps = (self.stride, self.padding, self.dilation)
        name, arguments, keywords = {
            "pool": ("max_pool", (self.kernel, *steps), {}),
            "pool+indices": ("max_pool", (self.kernel, *steps), {"return_indices": True}),
            "unpool": ("max_unpool", (self.kernel, *steps[:2]), {"output_size": self.shape[2:]}),
            "conv": ("depthwise_conv", steps, {}),
            "average": ("avg_pool", (self.kernel, *steps[:2]), {}),
            "adaptive average": ("adaptive_avg_pool", (self.kernel,), {}),
            "adaptive max": ("adaptive_max_pool", (self.kernel,), {}),
        }[self.operator]
        if not hasattr(ops, f"{name}{self.rank}d"):
            name, keywords = "conv", {"groups": self.shape[1]}
        return functools.partial(getattr(ops, f"{name}{self.rank}d"), *tensors, *arguments, **keywords, **options)

    def call(self, ops: Any, *tensors: Any, **options: Any) -> tuple[Any, ...]:
        results = self.bound(ops, *tensors, **options)()
        return results if isinstance(results, tuple) else (results,)


LAYERS = [
    Layer("ResNet stem", "pool+indices", (8, 64, 112, 112), 3, 2, 1),
    Layer("ResNet stem", "pool", (8, 64, 112, 112), 3, 2, 1),
    Layer("VGG", "pool+indices", (2, 64, 224, 224), 2, 2),
    Layer("VGG", "pool", (16, 512, 28, 28), 2, 2),
    Layer("VGG", "pool", (32, 512, 14, 14), 2, 2),
    Layer("AlexNet", "pool+indices", (16, 96, 55, 55), 3, 2),
    Layer("AlexNet", "pool", (32, 256, 27, 27), 3, 2),
    Layer("Inception", "pool", (8, 256, 28, 28), 3, 1, 1),
    Layer("YOLO SPPF", "pool", (16, 512, 20, 20), 5, 1, 2),
    Layer("YOLO SPP", "pool", (8, 512, 19, 19), 13, 1, 6),
    Layer("3D U-Net", "pool+indices", (1, 32, 32, 64, 64), 2, 2),
    Layer("3D ResNet", "pool", (1, 64, 16, 56, 56), 3, 2, 1),
    Layer("M5 audio", "pool+indices", (16, 128, 1996), 4, 4),
    Layer("SegNet", "unpool", (2, 64, 180, 240), 2, 2),
    Layer("SegNet", "unpool", (8, 512, 22, 30), 2, 2),
    Layer("MobileNet", "conv", (8, 144, 56, 56), 3, 1, 1),
    Layer("MobileNet", "conv", (4, 96, 112, 112), 3, 2, 1),
    Layer("MobileNet", "conv", (16, 384, 14, 14), 3, 1, 1),
    Layer("MobileNet", "conv", (32, 960, 7, 7), 3, 1, 1),
    Layer("DeepLab", "conv", (4, 960, 33, 33), 3, 1, 2, 2),
    Layer("EfficientNet", "conv", (16, 240, 28, 28), 5, 1, 2),
    Layer("EfficientNet", "conv", (8, 144, 56, 56), 5, 2, 2),
    Layer("ConvNeXt", "conv", (8, 96, 56, 56), 7, 1, 3),
    Layer("ConvNeXt", "conv", (16, 768, 7, 7), 7, 1, 3),
    Layer("RepLKNet", "conv", (1, 128, 56, 56), 31, 1, 15),
    Layer("X3D", "conv", (1, 54, 16, 56, 56), 3, 1, 1),
    Layer("Conformer", "conv", (8, 256, 1000), 31, 1, 15),
]

AVERAGES = [
    Layer("DenseNet", "average", (8, 128, 56, 56), 2, 2),
    Layer("DenseNet", "average", (16, 512, 14, 14), 2, 2),
    Layer("ResNet-D", "average", (8, 512, 28, 28), 2, 2),
    Layer("Inception v3", "average", (8, 288, 35, 35), 3, 1, 1),
    Layer("Inception v3", "average", (16, 1280, 8, 8), 3, 1, 1),
    Layer("Inception v3 head", "average", (16, 768, 17, 17), 5, 3),
    Layer("PoolFormer", "average", (8, 64, 56, 56), 3, 1, 1),
    Layer("ShuffleNet", "average", (8, 240, 28, 28), 3, 2, 1),
    Layer("I3D", "average", (2, 1024, 8, 7, 7), 2, 1),
    Layer("ResNet", "adaptive average", (32, 2048, 7, 7), 1),
    Layer("Squeeze-excite", "adaptive average", (8, 144, 56, 56), 1),
    Layer("PSPNet", "adaptive average", (1, 2048, 65, 65), 3),
    Layer("PSPNet", "adaptive average", (1, 2048, 65, 65), 6),
    Layer("VGG at 320", "adaptive average", (16, 512, 10, 10), 7),
    Layer("GoogLeNet head", "adaptive average", (16, 512, 14, 14), 4),
    Layer("SPP-net", "adaptive max", (16, 256, 13, 13), 6),
    Layer("CBAM", "adaptive max", (8, 256, 56, 56), 1),
]

ONE_INPUT = [
    Layer("MobileNet", "conv", (1, 32, 112, 112), 3, 1, 1),
    Layer("MobileNet", "conv", (1, 144, 56, 56), 3, 1, 1),
    Layer("MobileNet", "conv", (1, 192, 28, 28), 3, 2, 1),
    Layer("MobileNet", "conv", (1, 384, 14, 14), 3, 1, 1),
    Layer("MobileNet", "conv", (1, 960, 7, 7), 3, 1, 1),
    Layer("EfficientNet", "conv", (1, 672, 14, 14), 5, 1, 2),
    Layer("EfficientNet", "conv", (1, 1152, 7, 7), 5, 1, 2),
    Layer("ConvNeXt", "conv", (1, 192, 28, 28), 7, 1, 3),
    Layer("ConvNeXt", "conv", (1, 768, 7, 7), 7, 1, 3),
    Layer("Conformer", "conv", (1, 256, 250), 31, 1, 15),
    Layer("ResNet stem", "pool", (1, 64, 112, 112), 3, 2, 1),
    Layer("VGG", "pool", (1, 512, 14, 14), 2, 2),
    Layer("YOLO SPPF", "pool", (1, 256, 20, 20), 5, 1, 2),
    Layer("DenseNet", "average", (1, 256, 28, 28), 2, 2),
    Layer("Inception v3", "average", (1, 768, 17, 17), 3, 1, 1),
    Layer("ResNet", "adaptive average", (1, 2048, 7, 7), 1),
    Layer("Squeeze-excite", "adaptive average", (1, 144, 56, 56), 1),
    Layer("Squeeze-excite", "adaptive average", (1, 480, 14, 14), 1),
    Layer("CBAM", "adaptive max", (1, 512, 28, 28), 1),
]
