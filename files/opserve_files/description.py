"""This module has what a file says beyond what the steps need to know, in terms that every format can read or write."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from opserve_core.images.grids import Grid, Resampling
from opserve_core.images.image import Band, Image
from opserve_core.images.planning import Result

from .units import converted

WHITE = 65535  # This is the brightest value in a palette.
_MEANINGLESS_DPI = (72, 96)  # Programs write these when they know no resolution.


class Spacing(NamedTuple):
    """A spacing says where the cells lie along one axis."""

    size: float = 1.0  # It is negative where coordinates fall, as they do down a map.
    origin: float = 0.0  # This is the first cell's centre.
    unit: str | None = None  # It is spelled as in OME-Zarr, such as micrometer.

    def resampled(self, resampling: Resampling) -> "Spacing":
        return Spacing(self.size * resampling.step, self.origin + self.size * resampling.first, self.unit)


class Channel(NamedTuple):
    name: str = ""
    attributes: Mapping[str, Any] = {}  # These include OME-Zarr's `color` and `window`.


class Colours(NamedTuple):
    """This says how a pixel's samples are shown, in TIFF's words."""

    photometric: str = "minisblack"  # Others are miniswhite, rgb, palette and separated, which is CMYK.
    samples: int = 1  # This counts the extra ones too.
    extra_samples: tuple[str, ...] = ()  # Each is unassalpha, assocalpha (premultiplied) or unspecified.
    palette: NDArray[np.uint16] | None = None  # It has rows of red, green and blue, for every value of the type.
    opacities: bytes = b""  # These belong to the first colours of a PNG's palette.
    bits: int | None = None  # A sample has this many, if that is fewer than its type has.

    @classmethod
    def usual(cls, samples: int) -> "Colours":
        """Return grey or RGB, with alpha if one sample is over. A PNG has no others."""
        return cls("rgb" if samples >= 3 else "minisblack", samples, ("unassalpha",) * (1 - samples % 2))

    @property
    def special_meaning(self) -> str | None:
        """Name what nobody would guess from the cells alone."""
        known = {"miniswhite": "white as 0", "palette": "palette", "separated": "CMYK colours"}
        if self.photometric not in ("minisblack", "rgb"):
            return known.get(self.photometric, f"{self.photometric} colours")
        return "premultiplied alpha" if "assocalpha" in self.extra_samples else None

    def alpha(self, sample_axis: int | None) -> Band | None:
        """Return the band that holds an alpha by which the colours have not been multiplied."""
        if sample_axis is None or "unassalpha" not in self.extra_samples:
            return None
        return Band(sample_axis, self.samples - len(self.extra_samples) + self.extra_samples.index("unassalpha"))


class Storage(NamedTuple):
    """This says how a file's cells are stored, so that a result can be stored alike."""

    compression: str | None = None  # It has TIFF's name if it is one of TIFF's, and is otherwise "deflate".
    has_predictor: bool = False
    tile: tuple[int, int] | None = None
    overviews: tuple[int, ...] = ()  # Each is smaller than the image by this factor.


@dataclass(frozen=True)
class Description:
    convention: str | None = None  # A result follows it where it can: ome, imagej, geotiff, png or picture.
    spacings: Mapping[int, Spacing] = field(default_factory=dict)  # The keys are the axes' places.
    crs: str | None = None  # This is the map's reference system, as WKT.
    channels: tuple[Channel, ...] = ()
    attributes: Mapping[str, Any] = field(default_factory=dict)
    colours: Colours | None = None
    orientation: int = 1  # This is the tag of TIFF and Exif, in which 1 is upright.
    profile: bytes = b""  # This is an ICC profile.
    is_labels: bool = False
    storage: Storage = field(default_factory=Storage)
    native: Any = None  # Only the format that read this part understands it, and writes it back.
    native_parts: tuple[str, ...] = ()  # These name what that part holds, for a note when another format is written.
    dropped: tuple[str, ...] = ()  # These name what the file says and no result does.

    def spacing(self, axis: int) -> Spacing:
        return self.spacings.get(axis, Spacing())

    def dropping(self, *parts: str | None) -> "Description":
        return replace(self, dropped=(*self.dropped, *filter(None, parts)))

    def on_grid(self, grid: Grid) -> "Description":
        """Return the description of a result whose cells lie on this grid."""
        if grid is None:
            return replace(self, spacings={}, crs=None).dropping(*self.parts_among("spacings", "crs"))
        spacings = {at: spacing.resampled(grid.get(at, Resampling())) for at, spacing in self.spacings.items()}
        return replace(self, spacings=spacings)

    def parts_among(self, *keys: str) -> list[str]:
        """Name those of these parts that say something."""
        parts = {
            "spacings": self.spacings and "cell sizes and origin",
            "crs": self.crs and "reference system",
            "channel_names": any(channel.name for channel in self.channels) and "channel names",
            "channel_attributes": any(channel.attributes for channel in self.channels) and "channel attributes",
            "attributes": self.attributes and "attributes",
            "colours": self.colours and self.colours.special_meaning,
            "orientation": self.orientation != 1 and "orientation",
            "profile": self.profile and "colour profile",
        }
        return [name for key in keys if isinstance(name := parts[key], str) and name]

    def lost_without(self, *kept: str) -> list[str]:
        """Name what is lost in a file that holds only these parts, of which one may be `native`."""
        keys = ("spacings", "crs", "channel_names", "channel_attributes", "attributes", "colours", "orientation")
        lost = self.parts_among(*(key for key in (*keys, "profile") if key not in kept))
        return list(dict.fromkeys([*lost, *(() if "native" in kept else self.native_parts), *self.dropped]))

    def with_resolution(self, axes: str, dots: tuple[float, float], unit: str | None) -> "Description":
        """Return it with a picture's dots per unit, across and down, as the sizes of its cells."""
        across, down = map(float, dots)
        if not (across > 0 and down > 0):
            return self
        if unit is None:
            return self.dropping("pixels' aspect ratio" if across != down else None)
        if across == down and (across == 1 or round(converted(across, "inch", unit)) in _MEANINGLESS_DPI):
            return self
        if "X" not in axes or "Y" not in axes:
            return self.dropping("resolution")
        sizes = {axes.index("X"): Spacing(1 / across, 0.0, unit), axes.index("Y"): Spacing(1 / down, 0.0, unit)}
        return replace(self, spacings=sizes)

    def resolution(self, axes: str, unit: str) -> tuple[float, ...]:
        """Return a picture's dots per unit, across and down. Other cell sizes have an origin, and give nothing."""
        if self.convention not in ("png", "picture") or len(self.spacings) != 2:
            return ()
        spacings = (self.spacing(axes.index(letter)) for letter in "XY")
        return tuple(1 / converted(spacing.size, spacing.unit, unit) for spacing in spacings)


class Source(NamedTuple):
    """A source is an opened input."""

    image: Image
    description: Description = Description()
    path: Path | None = None  # This is the file, or the folder of the Zarr array.


class Product(NamedTuple):
    """A product is a result on its way into a file."""

    source: Source
    result: Result
    description: Description
    axes: str  # There is a letter for each axis, even if the source named none.

    @property
    def shape(self) -> tuple[int, ...]:
        return self.result.shape

    def lost_without(self, *kept: str) -> list[str]:
        """Name what is lost in a file that holds only these parts, of which one may be `nodata`."""
        nodata = self.result.unpacked.nodata
        hides_holes = nodata is not None and nodata == nodata and "nodata" not in kept
        return self.description.lost_without(*kept) + ([f"missing value, which is {nodata}"] if hides_holes else [])


def channel_axis(axes: str | None) -> int | None:
    return next((axes.index(letter) for letter in "CS" if axes and letter in axes), None)


def sample_axis(axes: str, shape: tuple[int, ...], colours: Colours | None) -> int | None:
    """Return where a pixel's samples lie: last, or in planes before Y. Some writers name them as channels."""
    samples = colours.samples if colours else 1
    places = [at for at in (len(axes) - 1, len(axes) - 3) if at >= 0]
    return next((at for at in places if axes[at] == "S" or (axes[at] == "C" and shape[at] == samples > 1)), None)


def with_depth(axes: str) -> str:
    """Return a stack's axes, with its one unnamed axis as its depth."""
    unnamed = axes.replace("I", "Q")
    return unnamed.replace("Q", "Z") if "Z" not in axes and unnamed.count("Q") == 1 else axes
