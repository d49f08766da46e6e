"""The formats for pictures. Each is a module with three functions.

`read` gives an `Image`. `fit` says what the format can hold of a result's description, or refuses it before the work.
`write` takes an `Image` whose description came from `fit`.
"""

from typing import Any, BinaryIO

from opserve_core.dtypes import BFLOAT16
from opserve_core.tensors import TensorSpec

from . import png, tiff
from .description import Description, Image

FORMATS: dict[str, Any] = {".png": png, ".tif": tiff, ".tiff": tiff}


def read(suffix: str, file: BinaryIO, keeps_indices: bool) -> Image:
    array, description = png.read(file, keeps_indices) if suffix == ".png" else tiff.read(file)
    return Image(array, description._replace(keeps_indices=keeps_indices))


def fit(suffix: str, spec: TensorSpec, description: Description) -> Description:
    if spec.dtype == BFLOAT16 or "Y" not in (description.axes or "") or 0 in spec.shape:
        raise ValueError(f"an image cannot hold {spec.dtype}{list(spec.shape)}; write a .npy")
    fitted: Description = FORMATS[suffix].fit(spec, description)
    return fitted
