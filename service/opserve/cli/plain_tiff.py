"""What any TIFF may say of its cells' sizes."""

from typing import Any

from opserve_core.tensors import TensorSpec

from .description import Description, Spacing

_UNITS = {2: "inch", 3: "centimeter"}
_MEANINGLESS = (0, 1, 72, 96)  # what programs write when they know no resolution


def described(page: Any, description: Description) -> Description:
    if page.resolutionunit not in _UNITS or any(dots in _MEANINGLESS for dots in page.resolution):
        return description
    spacings = {
        (description.axes or "").index(letter): Spacing(1 / dots, 0.0, _UNITS[page.resolutionunit])
        for letter, dots in zip("XY", page.resolution, strict=True)
    }
    return description._replace(spacings=spacings, convention="tiff")


def holds(spec: TensorSpec, description: Description) -> bool:
    return True


def fit(description: Description) -> Description:
    is_own = description.convention == "tiff"
    return description.keeping("spacings", "profile").keeping_spacings(lambda letter, _: is_own and letter in "XY")


def options(spec: TensorSpec, description: Description) -> dict[str, Any]:
    """Arguments for `tifffile.imwrite`."""
    if len(description.spacings) != 2:
        return {}
    across, down = (description.spacing((description.axes or "").index(letter)) for letter in "XY")
    return {"resolution": (1 / across.size, 1 / down.size), "resolutionunit": across.unit}
