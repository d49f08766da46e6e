"""PNG and TIFF files. Their axes have TIFF's letters: Z, Y and X, S for a pixel's samples, C for channels."""

import functools
from typing import Any, BinaryIO

import numpy as np
from numpy.typing import NDArray

from opserve_core.data_formats import MOST_COLOURS
from opserve_core.dtypes import BFLOAT16, Dtype

from .extras import library

PNG, TIFFS = ".png", (".tif", ".tiff")
SUFFIXES = (PNG, *TIFFS)


_library = functools.partial(library, extra="images")


def read(file: BinaryIO, suffix: str) -> tuple[NDArray[Any], str]:
    """The pixels, and their axes."""
    if suffix == PNG:
        pixels = _library("imagecodecs").png_decode(file.read())
        return pixels, "YXS"[: pixels.ndim]
    with _library("tifffile").TiffFile(file) as tiff:
        if len(tiff.series) != 1:
            raise ValueError(f"it holds {len(tiff.series)} series of images; save the one that you want alone")
        return tiff.series[0].asarray(), tiff.series[0].axes


def check_holds(suffix: str, shape: tuple[int, ...], dtype: Dtype, axes: str) -> None:
    _library("imagecodecs" if suffix == PNG else "tifffile")
    if dtype == BFLOAT16 or "Y" not in axes or 0 in shape:
        raise ValueError(f"an image cannot hold {dtype}{list(shape)}; write a .npy")
    if suffix != PNG:
        return
    if dtype not in ("bool", "uint8", "uint16"):
        raise ValueError(f"a PNG holds uint8, uint16 or bool, and the result is {dtype}; write a .tif or a .npy")
    others = [(letter, length) for letter, length in zip(axes, shape, strict=True) if letter not in "YX" and length > 1]
    if len(others) > 1 or any(letter not in "SC" or length > MOST_COLOURS for letter, length in others):
        rule = f"a PNG holds one picture of up to {MOST_COLOURS} colours"
        raise ValueError(f"{rule}, and the result is {list(shape)}; write a .tif or a .npy")


def write(file: BinaryIO, suffix: str, pixels: NDArray[Any], axes: str) -> None:
    """For pixels that have passed `check_holds`."""
    if suffix == PNG:
        picture = np.moveaxis(pixels, (axes.index("Y"), axes.index("X")), (0, 1))
        picture = np.ascontiguousarray(picture.reshape(*picture.shape[:2], -1))
        file.write(_library("imagecodecs").png_encode(picture * np.uint8(255) if picture.dtype == bool else picture))
        return
    samples = pixels.shape[axes.index("S")] if "S" in axes else 1
    if samples > 1 and pixels.dtype == bool:  # one bit a sample is for grey pictures alone
        pixels = pixels * np.uint8(255)
    _library("tifffile").imwrite(
        file,
        pixels,
        photometric="rgb" if samples in (3, 4) else "minisblack",
        planarconfig=None if samples == 1 else "contig" if axes.endswith("S") else "separate",
        metadata={"axes": axes},
    )
