"""What a file says about its cells. Each format reads into one `Description`, and writes from it."""

import itertools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from opserve_core.geometry.windows import Axis

ORIENTATION_TAG, ORIENTATIONS = 274, range(1, 9)  # of TIFF and Exif; 1 is upright

SPELLINGS = {  # of each kind of axis; the first is the one that is written
    "X": ("x", "width", "col", "column", "lon", "longitude"),
    "Y": ("y", "height", "row", "lat", "latitude"),
    "Z": ("z", "depth"),
    "T": ("t", "time", "frame", "timepoint"),
    "C": ("c", "channel", "ch", "band", "colour", "color", "wavelength"),
    "S": ("s", "rgb", "rgba"),
    "R": ("position", "tile", "scene"),
    "M": ("mosaic",),
    "A": ("angle",),
    "P": ("phase",),
    "H": ("lifetime",),
    "E": ("lambda",),
}
_PARTS = {  # of a description, which a format may have no place for
    "spacings": "cell sizes and origin",
    "projection": "place on the map",
    "coordinates": "coordinates",
    "channel_names": "channel names",
    "channel_attributes": "channel attributes",
    "attributes": "attributes",
    "nodata": "missing value",
    "profile": "colour profile",
    "gamma": "gamma",
}


class Spacing(NamedTuple):
    """Where the cells lie along one axis."""

    size: float = 1.0  # negative where coordinates fall, as they do down a map
    origin: float = 0.0  # the first cell's centre
    unit: str | None = None  # as OME-Zarr spells it, such as micrometer

    def pooled(self, window: Axis) -> "Spacing":
        """A result's cell lies at its window's centre."""
        first_centre = (window.extent / 2 - window.before) / window.parts - 0.5
        return Spacing(self.size * window.stride / window.parts, self.origin + self.size * first_centre, self.unit)


class Coordinate(NamedTuple):
    """One of xarray's: an array beside the data that labels its cells."""

    axis_names: tuple[str, ...]
    values: NDArray[Any]
    attributes: Mapping[str, Any]


class Projection(NamedTuple):
    """What a GeoTIFF's X and Y mean."""

    keys: Mapping[int, Any]  # the tags that name the reference system
    is_point: bool = False  # whether a tie point is a cell's centre, and not its corner
    rotation: NDArray[np.float64] | None = None  # 4 x 4, from X and Y to the map, if they do not run along its axes


class Colours(NamedTuple):
    """How a pixel's samples are shown, in TIFF's words."""

    photometric: str = "minisblack"  # or miniswhite, rgb, palette, separated (CMYK), and others
    samples: int = 1  # in a pixel, with the extra ones
    extra_samples: tuple[str, ...] = ()  # each is unassalpha, assocalpha (premultiplied) or unspecified
    palette: NDArray[np.uint16] | None = None  # rows of red, green and blue, for every value of the dtype

    @classmethod
    def usual(cls, samples: int) -> "Colours":
        """Grey or RGB, with alpha if one sample is over. A PNG has no others."""
        return cls("rgb" if samples >= 3 else "minisblack", samples, ("unassalpha",) * (1 - samples % 2))

    @property
    def special_meaning(self) -> str | None:
        """What nobody would guess from the cells alone."""
        known = {"miniswhite": "white as 0", "palette": "palette", "separated": "CMYK colours"}
        if self.photometric not in ("minisblack", "rgb"):
            return known.get(self.photometric, f"{self.photometric} colours")
        return "premultiplied alpha" if "assocalpha" in self.extra_samples else None


class Description(NamedTuple):
    axes: str | None = None  # TIFF's letters: Z, Y and X, T for time, C for channels, S for samples, Q if unknown
    axis_names: tuple[str | None, ...] | None = None  # if the file has its own
    colours: Colours | None = None
    orientation: int = 1
    keeps_indices: bool = False  # whether a PNG with a palette is read and written as indices, and not as colours
    opacities: bytes = b""  # of the first colours of a PNG's palette
    dropped: tuple[str, ...] = ()  # what the input said and this no longer does, for a note to the user
    spacings: Mapping[int, Spacing] = {}  # by the axis's place, where known
    channel_names: tuple[str, ...] = ()
    channel_attributes: tuple[Mapping[str, Any], ...] = ()  # such as OME-Zarr's color and window
    attributes: Mapping[str, Any] = {}
    nodata: int | float | None = None
    mask: Any = None  # a TIFF's: an array with every axis but S, which is 0 where a pixel is hidden
    coordinates: Mapping[str, Coordinate] = {}
    projection: Projection | None = None
    profile: bytes = b""  # ICC
    gamma: Mapping[bytes, bytes] = {}  # a PNG's other chunks on how its colours are shown
    convention: str | None = None  # which a result follows where it can: ome, imagej, geotiff or tiff

    @property
    def stack_axes(self) -> str:
        """With a stack's one unnamed axis as its depth."""
        axes = self.axes or ""
        return axes if "Z" in axes else axes.replace("I", "Q").replace("Q", "Z", axes.count("Q") + axes.count("I") == 1)

    @property
    def channel_axis(self) -> int | None:
        return next((self.axes.index(letter) for letter in "CS" if self.axes and letter in self.axes), None)

    @property
    def channels(self) -> list[tuple[str, dict[str, Any]]]:
        """Each one's name and attributes, or none if nothing is known."""
        pairs = itertools.zip_longest(self.channel_names, self.channel_attributes)
        return [(name or "", dict(attributes or {})) for name, attributes in pairs]

    def with_channels(self, names: Sequence[str], attributes: Sequence[Mapping[str, Any]]) -> "Description":
        return self._replace(
            channel_names=tuple(names) if any(names) else (),
            channel_attributes=tuple(attributes) if any(attributes) else (),
        )

    @property
    def names(self) -> tuple[str | None, ...]:
        """Of the axes: the file's own, or else the usual ones."""
        return self.axis_names or tuple(SPELLINGS.get(letter, (None,))[0] for letter in self.axes or "")

    def spacing(self, axis: int) -> Spacing:
        return self.spacings.get(axis, Spacing())

    def pooled(self, windows: Mapping[int, Axis]) -> "Description":
        """Of the result of windows along the axes at these places. Cells of no known size count as 1 long."""
        moved = {at: self.spacing(at).pooled(window) for at, window in windows.items()}
        return self._replace(spacings={**self.spacings, **moved})

    def transposed(self, order: Sequence[int]) -> "Description":
        return self._replace(
            axes=self.axes and "".join(self.axes[at] for at in order),
            axis_names=self.axis_names and tuple(self.axis_names[at] for at in order),
            spacings={place: self.spacings[at] for place, at in enumerate(order) if at in self.spacings},
        )

    def dropping(self, *meanings: str | None) -> "Description":
        return self._replace(dropped=tuple(dict.fromkeys((*self.dropped, *filter(None, meanings)))))

    def without(self, *parts: str) -> "Description":
        blanks = {part: blank for part in parts if getattr(self, part) != (blank := self._field_defaults[part])}
        return self._replace(**blanks).dropping(*map(_PARTS.get, blanks))

    def keeping(self, *parts: str) -> "Description":
        return self.without(*(part for part in _PARTS if part not in parts))

    def keeping_spacings(self, fits: Callable[[str, Spacing], bool]) -> "Description":
        """`fits` is given the axis's letter too."""
        kept = {at: spacing for at, spacing in self.spacings.items() if fits((self.axes or "")[at], spacing)}
        return self._replace(spacings=kept).dropping(_PARTS["spacings"] if kept != self.spacings else None)

    def without_colours(self) -> "Description":
        plain = self._replace(colours=None).dropping(self.colours and self.colours.special_meaning)
        return plain.without("profile", "gamma")

    def as_plain_array(self) -> "Description":
        plain = self.without_colours().without("projection")._replace(orientation=1)
        return plain.dropping("orientation" if self.orientation != 1 else None)

    def sample_axis(self, shape: tuple[int, ...]) -> int | None:
        """Samples lie last, or in planes before Y. Some writers name them as channels."""
        axes, samples = self.axes or "", self.colours.samples if self.colours else 1
        places = [at for at in (len(axes) - 1, len(axes) - 3) if at >= 0]
        return next((at for at in places if axes[at] == "S" or (axes[at] == "C" and shape[at] == samples > 1)), None)

    def samples(self, shape: tuple[int, ...]) -> int:
        return 1 if (axis := self.sample_axis(shape)) is None else shape[axis]


class Image(NamedTuple):
    """Any array from a file, or for one."""

    array: Any
    description: Description = Description()
