"""The formats for pictures. Each is a module with three functions.

`read` gives an `Image`. `fit` says what the format can hold of a result's description, or refuses it before the work.
`write` takes an `Image` whose description came from `fit`.
"""

import os
from pathlib import Path
from typing import Any, BinaryIO

from opserve_core.dtypes import BFLOAT16
from opserve_core.tensors import TensorSpec

from . import jpeg, png, tiff
from .description import Description, Image
from .stored_arrays import Blamed

FORMATS: dict[str, Any] = {".png": png, ".tif": tiff, ".tiff": tiff}
ONLY_READ = (".jpg", ".jpeg")


def _files_beside(path: Path, suffix: str) -> list[str]:
    """In which GDAL finds a place on the map, a missing value or a mask. They are not read."""
    names = [f"{path.stem}{suffix[:2]}{suffix[-1]}w", f"{path.stem}.wld", f"{path.name}.aux.xml", f"{path.name}.msk"]
    return [f"side file {name}" for name in names if os.path.exists(path.with_name(name))]


def read(
    suffix: str, file: BinaryIO, path: Path | None, member: str | None, keeps_indices: bool, blamed: Blamed
) -> Image:
    """A pipe has no `path`."""
    if suffix in ONLY_READ:
        array, description = jpeg.read(file)
    elif suffix == ".png":
        array, description = png.read(file, keeps_indices)
    else:
        array, description = tiff.read(path or file, member, blamed)
    description = description.dropping(*_files_beside(path, suffix) if path else ())
    return Image(array, description._replace(keeps_indices=keeps_indices))


def fit(suffix: str, spec: TensorSpec, description: Description) -> Description:
    if spec.dtype == BFLOAT16 or "Y" not in (description.axes or "") or 0 in spec.shape:
        raise ValueError(f"an image cannot hold {spec.dtype}{list(spec.shape)}; write a .npy")
    fitted: Description = FORMATS[suffix].fit(spec, description)
    return fitted
