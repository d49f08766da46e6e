"""This module builds whole networks, with random weights."""

import itertools

import torch
from torch import nn

from examples.resnet18 import resnet18


def conv_unit(inputs, outputs, kernel=1, stride=1, groups=1, activation=nn.ReLU, rank=2):
    conv = getattr(nn, f"Conv{rank}d")(inputs, outputs, kernel, stride, kernel // 2, groups=groups, bias=False)
    return [conv, getattr(nn, f"BatchNorm{rank}d")(outputs), *([activation(inplace=True)] if activation else [])]


def classifier(channels):
    return [nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(channels, 1000)]


class Residual(nn.Sequential):
    def forward(self, x):
        return x + super().forward(x)


class SqueezeAndExcite(nn.Sequential):
    def __init__(self, channels, squeezed):
        layers = nn.Conv2d(channels, squeezed, 1), nn.SiLU(), nn.Conv2d(squeezed, channels, 1), nn.Sigmoid()
        super().__init__(nn.AdaptiveAvgPool2d(1), *layers)

    def forward(self, x):
        return x * super().forward(x)


def inverted_residuals(stages, activation, excites):
    """Each stage is its expansion, kernel, channels, number of blocks and first stride."""
    layers, inputs = conv_unit(3, 32, 3, 2, activation=activation), 32
    for expansion, kernel, outputs, blocks, first_stride in stages:
        for stride in [first_stride] + [1] * (blocks - 1):
            hidden = inputs * expansion
            block = conv_unit(inputs, hidden, activation=activation) if expansion > 1 else []
            block += conv_unit(hidden, hidden, kernel, stride, hidden, activation)
            block += [SqueezeAndExcite(hidden, inputs // 4)] if excites else []
            block += conv_unit(hidden, outputs, activation=None)
            layers.append((Residual if (stride, inputs) == (1, outputs) else nn.Sequential)(*block))
            inputs = outputs
    return nn.Sequential(*layers, *conv_unit(inputs, 1280, activation=activation), *classifier(1280))


def mobilenet_v2():
    stages = [(1, 3, 16, 1, 1), (6, 3, 24, 2, 2), (6, 3, 32, 3, 2), (6, 3, 64, 4, 2), (6, 3, 96, 3, 1)]
    return inverted_residuals([*stages, (6, 3, 160, 3, 2), (6, 3, 320, 1, 1)], nn.ReLU6, excites=False)


def efficientnet_b0():
    stages = [(1, 3, 16, 1, 1), (6, 3, 24, 2, 2), (6, 5, 40, 2, 2), (6, 3, 80, 3, 2), (6, 5, 112, 3, 1)]
    return inverted_residuals([*stages, (6, 5, 192, 4, 2), (6, 3, 320, 1, 1)], nn.SiLU, excites=True)


class OverChannels(nn.Sequential):
    def forward(self, x):
        return super().forward(x.permute(0, 2, 3, 1)).permute(0, 3, 1, 2)


def convnext_tiny():
    layers = [nn.Conv2d(3, 96, 4, 4), OverChannels(nn.LayerNorm(96))]
    for width, blocks in [(96, 3), (192, 3), (384, 9), (768, 3)]:
        if width > 96:
            layers += [OverChannels(nn.LayerNorm(width // 2)), nn.Conv2d(width // 2, width, 2, 2)]
        for _ in range(blocks):
            mixing = nn.LayerNorm(width), nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width)
            layers.append(Residual(nn.Conv2d(width, width, 7, padding=3, groups=width), OverChannels(*mixing)))
    return nn.Sequential(*layers, *classifier(768))


class SegNet(nn.Module):
    """This network has SegNet-Basic's four levels of 64 channels, with 3 x 3 filters."""

    def __init__(self):
        super().__init__()
        self.encoders = nn.ModuleList(nn.Sequential(*conv_unit(inputs, 64, 3)) for inputs in (3, 64, 64, 64))
        self.decoders = nn.ModuleList(nn.Sequential(*conv_unit(64, 64, 3, activation=None)) for _ in range(4))
        self.pool, self.unpool = nn.MaxPool2d(2, return_indices=True), nn.MaxUnpool2d(2)
        self.head = nn.Conv2d(64, 12, 1)

    def forward(self, x):
        winners = []
        for encoder in self.encoders:
            x, indices = self.pool(encoder(x))
            winners.append(indices)
        for decoder in self.decoders:
            x = decoder(self.unpool(x, winners.pop()))
        return self.head(x)


class UNet3d(nn.Module):
    def __init__(self, widths=(1, 16, 32, 64)):
        super().__init__()

        def level(inputs, outputs):
            return nn.Sequential(*conv_unit(inputs, outputs, 3, rank=3), *conv_unit(outputs, outputs, 3, rank=3))

        self.encoders = nn.ModuleList(itertools.starmap(level, itertools.pairwise(widths)))
        rising = list(itertools.pairwise(widths[:0:-1]))
        self.raisers = nn.ModuleList(nn.ConvTranspose3d(wide, narrow, 2, 2) for wide, narrow in rising)
        self.decoders = nn.ModuleList(itertools.starmap(level, rising))
        self.pool, self.head = nn.MaxPool3d(2), nn.Conv3d(widths[1], 2, 1)

    def forward(self, x):
        skipped = []
        for encoder in self.encoders[:-1]:
            skipped.append(x := encoder(x))
            x = self.pool(x)
        x = self.encoders[-1](x)
        for raiser, decoder in zip(self.raisers, self.decoders, strict=True):
            x = decoder(torch.cat([skipped.pop(), raiser(x)], 1))
        return self.head(x)


# Each network comes with the shape of one input.
MODELS = {
    "ResNet-18": (resnet18, (3, 224, 224)),
    "MobileNetV2": (mobilenet_v2, (3, 224, 224)),
    "EfficientNet-B0": (efficientnet_b0, (3, 224, 224)),
    "ConvNeXt-T": (convnext_tiny, (3, 224, 224)),
    "SegNet": (SegNet, (3, 128, 128)),
    "3D U-Net": (UNet3d, (1, 32, 32, 32)),
}
