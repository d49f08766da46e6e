"""Convert a pretrained ResNet-18, classify a photograph with both models, and time them.

    pip install torch scikit-image huggingface_hub safetensors
    python examples/convert_resnet.py [PHOTO]

The weights are timm/resnet18.a1_in1k (Apache-2.0), 47 MB from the Hugging Face Hub on the first run.
"""

import argparse
import copy
import functools
import statistics
import sys
import timeit
from pathlib import Path

import photograph
import torch
from huggingface_hub import hf_hub_download
from resnet18 import resnet18
from safetensors.torch import load_file
from torch.nn import functional

import opserve_kernels
from opserve_client import Client, OpserveError
from opserve_client.torch import convert

IMAGENET_MEAN = torch.tensor([0.485, 0.456, 0.406]).view(3, 1, 1)
IMAGENET_STD = torch.tensor([0.229, 0.224, 0.225]).view(3, 1, 1)
ROUNDS = 15


def as_batch(photo: torch.Tensor) -> torch.Tensor:
    resized = functional.interpolate(photo[None] / 255, (224, 224), mode="bicubic", antialias=True)
    return ((resized - IMAGENET_MEAN) / IMAGENET_STD).contiguous()


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("photo", nargs="?", type=Path, help="default: one that scikit-image ships")
    parser.add_argument("--url", help="a service to compute on; default: in process")
    options = parser.parse_args()
    batch = as_batch(torch.from_numpy(photograph.load(options.photo)))

    original = resnet18().eval()
    original.load_state_dict(load_file(hf_hub_download("timm/resnet18.a1_in1k", "model.safetensors")))
    converted = convert(copy.deepcopy(original), ops=Client(options.url) if options.url else opserve_kernels)
    torch.testing.assert_close(converted(batch), original(batch), rtol=1e-4, atol=1e-4)

    models = {"PyTorch": original, "converted": converted}
    seconds: dict[str, list[float]] = {name: [] for name in models}
    for _ in range(ROUNDS):  # in turns, so that a busy moment falls on both
        for name, model in models.items():
            seconds[name].append(timeit.timeit(functools.partial(model, batch), number=1))
    for name, model in models.items():
        chance, label = model(batch)[0].softmax(0).max(0)
        print(f"{name:<9}  ImageNet class {label} ({chance:.1%})  {1000 * statistics.median(seconds[name]):.1f} ms")


if __name__ == "__main__":
    try:
        main()
    except OpserveError as error:
        sys.exit(str(error))
