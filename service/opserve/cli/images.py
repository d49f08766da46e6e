"""The formats for pictures. Each is a module with three functions.

`read` gives an `Image`. `fit` says what the format can hold of a result's description, or refuses it before the work.
`write` takes an `Image` whose description came from `fit`.
"""

import os
from pathlib import Path
from typing import Any, BinaryIO

from opserve_core.arrays.dtypes import BFLOAT16
from opserve_core.arrays.specs import TensorSpec

from . import jpeg, png, tiff
from .description import Description, Image
from .stored_arrays import Blamed

FORMATS: dict[str, Any] = {".png": png, ".tif": tiff, ".tiff": tiff}
ONLY_READ = (".jpg", ".jpeg")
_JPEG_MAGIC, _PNG_MAGIC = b"\xff\xd8\xff", b"\x89PNG"
MAGICS = (_JPEG_MAGIC, _PNG_MAGIC, b"II*\0", b"MM\0*", b"II+\0", b"MM\0+")  # the others are TIFF's and BigTIFF's


def _files_beside(path: Path) -> list[str]:
    """In which GDAL finds a place on the map, a missing value or a mask. They are not read."""
    names = [
        f"{path.stem}{path.suffix[:2]}{path.suffix[-1:]}w",
        f"{path.stem}.wld",
        f"{path.name}.aux.xml",
        f"{path.name}.msk",
    ]
    return [f"side file {name}" for name in names if os.path.exists(path.with_name(name))]


def read(
    start: bytes, file: BinaryIO, path: Path | None, member: str | None, keeps_indices: bool, blamed: Blamed
) -> Image:
    """Its first bytes, `start`, tell the format. A pipe has no `path`."""
    if start.startswith(_JPEG_MAGIC):
        array, description = jpeg.read(file)
    elif start.startswith(_PNG_MAGIC):
        array, description = png.read(file, keeps_indices)
    else:
        array, description = tiff.read(path or file, member, blamed)
    description = description.dropping(*_files_beside(path) if path else ())
    return Image(array, description._replace(keeps_indices=keeps_indices))


def fit(suffix: str, spec: TensorSpec, description: Description) -> Description:
    if spec.dtype == BFLOAT16 or "Y" not in (description.axes or "") or 0 in spec.shape:
        raise ValueError(f"an image cannot hold {spec.dtype}{list(spec.shape)}; write a .npy")
    fitted: Description = FORMATS[suffix].fit(spec, description)
    return fitted
