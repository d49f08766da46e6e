"""What any TIFF may say of its cells' sizes."""

from typing import Any

from opserve_core.arrays.specs import TensorSpec

from . import resolutions
from .description import Description


def described(page: Any, description: Description) -> Description:
    return resolutions.described(page.resolution, resolutions.UNITS.get(page.resolutionunit), description)


def holds(spec: TensorSpec, description: Description) -> bool:
    return True


def fit(description: Description) -> Description:
    return resolutions.fit(description.keeping("spacings", "profile"))


def options(spec: TensorSpec, description: Description) -> dict[str, Any]:
    """Arguments for `tifffile.imwrite`."""
    unit = next((spacing.unit for spacing in description.spacings.values() if spacing.unit), "inch")
    dots = resolutions.dots_per(unit, description)
    return {"resolution": dots, "resolutionunit": unit} if dots else {}
