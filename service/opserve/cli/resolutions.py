"""A picture's dots per inch or centimetre, as the sizes of its cells."""

from collections.abc import Sequence

from .description import Description, Spacing
from .units import converted

UNITS = {2: "inch", 3: "centimeter"}  # by the codes of TIFF and Exif
_MEANINGLESS = (72, 96)  # in dots per inch: what programs write when they know no resolution


def described(dots: Sequence[float], unit: str | None, description: Description) -> Description:
    """`dots` are across and down. Without a unit they give only the pixels' shape."""
    across, down = map(float, dots)
    if not (across > 0 and down > 0):
        return description
    if unit is None:
        return description.dropping("pixels' aspect ratio" if across != down else None)
    if across == down and (across == 1 or round(converted(across, "inch", unit)) in _MEANINGLESS):
        return description
    axes = description.axes or ""
    if "X" not in axes or "Y" not in axes:
        return description.dropping("resolution")
    spacings = {axes.index("X"): Spacing(1 / across, 0.0, unit), axes.index("Y"): Spacing(1 / down, 0.0, unit)}
    return description._replace(spacings=spacings, convention="tiff")


def fit(description: Description) -> Description:
    """Other cell sizes come with an origin, for which a resolution has no place."""
    return description.keeping_spacings(lambda letter, _: description.convention == "tiff" and letter in "XY")


def dots_per(unit: str, description: Description) -> list[float]:
    """Across and down, or nothing. The description is one that `fit` gave."""
    if len(description.spacings) != 2:
        return []
    spacings = (description.spacing((description.axes or "").index(letter)) for letter in "XY")
    return [1 / converted(spacing.size, spacing.unit, unit) for spacing in spacings]
