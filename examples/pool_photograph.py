"""Pool a photograph through a running service, check the answer against PyTorch, and save a picture of it.

pip install torch scikit-image
python examples/pool_photograph.py [PHOTO]
"""

import argparse
import sys
from pathlib import Path

import numpy as np
import photograph
import torch
from PIL import Image

from opserve_client import Client, OpserveError


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("photo", nargs="?", type=Path, help="default: one that scikit-image ships")
    parser.add_argument("--url", help="default: OPSERVE_URL, else http://127.0.0.1:8000")
    parser.add_argument("--out", type=Path, default=Path("out/pooled.png"), help="default: %(default)s")
    options = parser.parse_args()

    # float32 k3 s2 is a window whose tuned kernel the service compiles before it is ready.
    photo = np.ascontiguousarray(photograph.load(options.photo), np.float32)
    with Client(options.url) as ops:
        pooled, indices = ops.max_pool2d(photo, 3, stride=2, padding=1, return_indices=True)
        winners = ops.max_unpool2d(pooled, indices, output_size=photo.shape)

    want, want_indices = torch.nn.functional.max_pool2d(torch.from_numpy(photo), 3, 2, 1, return_indices=True)
    np.testing.assert_array_equal(pooled, want.numpy(), strict=True)
    np.testing.assert_array_equal(indices, want_indices.numpy(), strict=True)
    print(f"pooled {photo.shape} to {pooled.shape}: values and indices equal PyTorch's")

    at_its_own_size = np.pad(pooled, [(0, 0), (0, photo.shape[1] - pooled.shape[1]), (0, 0)], constant_values=255)
    panels = np.concatenate([photo, at_its_own_size, winners], axis=2)
    options.out.parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray(panels.transpose(1, 2, 0).astype(np.uint8)).save(options.out)
    print(f"saved {options.out}: the photograph, pooled, and each maximum put back at its index")


if __name__ == "__main__":
    try:
        main()
    except OpserveError as error:
        sys.exit(str(error))
