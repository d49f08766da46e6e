"""This module loads the photograph that the examples work on."""

from pathlib import Path

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageOps
from skimage import data


def load(path: Path | None) -> NDArray[np.uint8]:
    """Return the picture at `path` as `(3, H, W)` RGB.

    The default is NASA's public-domain portrait of Eileen Collins, which scikit-image ships.
    """
    if path is None:
        return data.astronaut().transpose(2, 0, 1)
    try:
        with Image.open(path) as image:
            return np.array(ImageOps.exif_transpose(image).convert("RGB")).transpose(2, 0, 1)
    except OSError as error:
        raise SystemExit(f"cannot read the picture: {error}") from None
