"""What a file says about its cells. Each format reads into one `Description`, and writes from it."""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

ORIENTATION_TAG, ORIENTATIONS = 274, range(1, 9)  # of TIFF and Exif; 1 is upright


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

    def dropping(self, *meanings: str | None) -> "Description":
        return self._replace(dropped=(*self.dropped, *filter(None, meanings)))

    def without_colours(self) -> "Description":
        return self._replace(colours=None).dropping(self.colours and self.colours.special_meaning)

    def as_plain_array(self) -> "Description":
        return self.without_colours()._replace(orientation=1).dropping("orientation" if self.orientation != 1 else None)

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
