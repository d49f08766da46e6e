"""Run ResNet-18's stem pooling, and a pool and unpool round trip, through a running service; compare with PyTorch.

    pip install torch scikit-image huggingface_hub safetensors
    python examples/resnet_stem.py [PHOTO]

The weights are timm/resnet18.a1_in1k (Apache-2.0), 47 MB from the Hugging Face Hub on the first run.
"""

import argparse
import sys
from pathlib import Path

import photograph
import torch
from huggingface_hub import hf_hub_download
from safetensors.torch import load_file
from torch.nn import functional

from opserve_client import Client, OpserveError, nn

IMAGENET_MEAN = torch.tensor([0.485, 0.456, 0.406]).view(3, 1, 1)
IMAGENET_STD = torch.tensor([0.229, 0.224, 0.225]).view(3, 1, 1)


def stem_activations(photo: torch.Tensor) -> torch.Tensor:
    """What the network's first convolution, batch norm and ReLU hand to its pooling."""
    weights = load_file(hf_hub_download("timm/resnet18.a1_in1k", "model.safetensors"))
    resized = functional.interpolate(photo[None] / 255, (224, 224), mode="bicubic", antialias=True)
    features = functional.conv2d((resized - IMAGENET_MEAN) / IMAGENET_STD, weights["conv1.weight"], stride=2, padding=3)
    statistics = [weights[f"bn1.{name}"] for name in ("running_mean", "running_var", "weight", "bias")]
    return functional.batch_norm(features, *statistics).relu()


def check(what: str, ours: torch.Tensor, theirs: torch.Tensor) -> None:
    torch.testing.assert_close(ours, theirs, rtol=0, atol=0)
    print(f"{what} {tuple(ours.shape)}: equal to PyTorch's")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("photo", nargs="?", type=Path, help="default: one that scikit-image ships")
    parser.add_argument("--url", help="default: OPSERVE_URL, else http://127.0.0.1:8000")
    options = parser.parse_args()

    activations = stem_activations(torch.from_numpy(photograph.load(options.photo)))
    print(f"activations {tuple(activations.shape)}: {(activations == 0).float().mean():.0%} are zero, so ties abound")
    with Client(options.url) as ops:
        pooled, indices = nn.MaxPool2d(3, stride=2, padding=1, return_indices=True, ops=ops)(activations)
        restored = nn.MaxUnpool2d(3, stride=2, padding=1, ops=ops)(pooled, indices, activations.shape)

    want, want_indices = functional.max_pool2d(activations, 3, 2, 1, return_indices=True)
    check("pooled values", pooled, want)
    check("indices", indices, want_indices)
    check("round trip", restored, functional.max_unpool2d(want, want_indices, 3, 2, 1, activations.shape))


if __name__ == "__main__":
    try:
        main()
    except OpserveError as error:
        sys.exit(str(error))
