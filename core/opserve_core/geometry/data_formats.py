"""This module says which of a tensor's axes are the batch, the channels and the spatial ones."""

import math
from collections.abc import Sequence
from typing import NamedTuple, TypeVar

from opserve_core.arguments import as_list, integer
from opserve_core.arrays.dtypes import FLOAT_DTYPES
from opserve_core.arrays.specs import Array, TensorSpec, as_volume
from opserve_core.errors import ArgumentError, shown

VOLUME_LETTERS = "NCDHW"
MOST_COLOURS = 4
LEAST_PICTURE_SIDE = 16
MOST_AXES = 8

_Entry = TypeVar("_Entry")


class DataFormat(NamedTuple):
    # There is one letter for each axis, as in "NHWC". Each axis that `axes` carries through is an N, as in "NHNWN".
    letters: str

    @property
    def spatial(self) -> tuple[int, ...]:
        return tuple(at for at, letter in enumerate(self.letters) if letter not in "NC")

    @property
    def batch(self) -> tuple[int, ...]:
        return tuple(at for at, letter in enumerate(self.letters) if letter == "N")

    @property
    def order(self) -> list[int]:
        """Return its axes in this order: the batch, the channels, and then the spatial ones."""
        return sorted(range(len(self.letters)), key=lambda at: VOLUME_LETTERS.index(self.letters[at]))

    def spatial_part(self, per_axis: Sequence[_Entry]) -> tuple[_Entry, ...]:
        return tuple(per_axis[at] for at in self.spatial)

    def with_spatial(self, per_axis: Sequence[_Entry], entries: Sequence[_Entry]) -> tuple[_Entry, ...]:
        replaced = dict(zip(self.spatial, entries, strict=True))
        return tuple(replaced.get(at, entry) for at, entry in enumerate(per_axis))

    def channels(self, shape: Sequence[int]) -> int:
        return self.volume_order(shape, 1)[1]

    def resized(self, shape: Sequence[int], sizes: Sequence[int], channels: int | None = None) -> tuple[int, ...]:
        """Return the shape with other spatial sizes, and perhaps another number of channels."""
        lengths = list(self.with_spatial(shape, sizes))
        if channels is not None and "C" in self.letters:
            lengths[self.letters.index("C")] = channels
        return tuple(lengths)

    def volume_order(self, per_axis: Sequence[int], absent: int) -> tuple[int, ...]:
        """Reorder a shape, strides or coordinates to `(N, C, D, H, W)`. Of several batch axes it keeps the last."""
        named = dict(zip(self.letters, per_axis, strict=True))
        return tuple(named.get(letter, absent) for letter in VOLUME_LETTERS)

    def own_order(self, per_volume_axis: Sequence[_Entry]) -> tuple[_Entry, ...]:
        """Reorder entries from `(N, C, D, H, W)` to this format, which reverses `volume_order`."""
        return tuple(per_volume_axis[VOLUME_LETTERS.index(letter)] for letter in self.letters)

    def volume(self, spec: TensorSpec) -> TensorSpec:
        assert len(self.batch) <= 1, "several batch axes have no one stride"
        return as_volume(self.volume_order(spec.shape, 1), spec.dtype, self.volume_order(spec.strides, 0))

    def view(self, array: Array) -> Array:
        """Return the same memory, over `(N, C, D, H, W)`. Several batch axes are joined, which may take a copy."""
        images = math.prod(array.shape[at] for at in self.batch)
        return array.transpose(self.order).reshape((images, *self.volume_order(array.shape, 1)[1:]))

    def place_in_view(self, place: Sequence[int], shape: Sequence[int]) -> tuple[int, ...]:
        """Return where `view` has a cell of an array of this shape."""
        image = 0
        for at in self.batch:
            image = image * shape[at] + place[at]
        return image, *self.volume_order(place, 0)[1:]

    def own_place(self, place_in_view: Sequence[int], shape: Sequence[int]) -> tuple[int, ...]:
        """Return where an array of this shape has a cell of its `view`, which reverses `place_in_view`."""
        place, image = list(self.own_order(place_in_view)), place_in_view[0]
        for at in reversed(self.batch):
            image, place[at] = divmod(image, shape[at])
        return tuple(place)

    def check_not_empty(self, shape: Sequence[int], field: str) -> None:
        if any(length == 0 and letter != "N" for length, letter in zip(shape, self.letters, strict=True)):
            raise ArgumentError(f"{field} has shape {shown(list(shape))}; only the batch axis may be empty", field)


def channels_first(rank: int) -> DataFormat:
    return DataFormat("NC" + VOLUME_LETTERS[-rank:])


def format_names(rank: int) -> list[str]:
    """Return the names of the formats of a rank. Of those with the same number of axes, the first is the default."""
    spatial = VOLUME_LETTERS[-rank:]
    return [batch + name for batch in ("", "N") for name in (f"C{spatial}", f"{spatial}C", spatial)]


def data_format_of(shape: Sequence[int], field: str, rank: int, name: object) -> DataFormat:
    """Return the format called `name`, or the default one for None, after checking it against a tensor's shape."""
    known = format_names(rank)
    fitting = [letters for letters in known if len(letters) == len(shape)]
    subject = f"{field} has shape {shown(list(shape))}"
    if name is not None and not (isinstance(name, str) and name.strip().upper() in known):
        raise ArgumentError(f"data_format {shown(name)} is unknown; use {', '.join(known)}", "data_format")
    if name is None and not fitting:
        spatial = ", ".join(VOLUME_LETTERS[-rank:])
        raise ArgumentError(f"{subject}; use (N, C, {spatial}), (C, {spatial}) or ({spatial})", field)
    letters = fitting[0] if name is None else name.strip().upper()
    if letters not in fitting:
        advice = f"use {' or '.join(fitting)}" if fitting else f"this operator takes {rank} to {rank + 2} axes"
        raise ArgumentError(f"data_format {letters} has {len(letters)} axes, but {subject}; {advice}", "data_format")
    data_format = DataFormat(letters)
    data_format.check_not_empty(shape, field)
    return data_format


def format_along(shape: Sequence[int], field: str, rank: int, axes: object) -> DataFormat:
    """Return the format in which windows move along `axes`, checked against a tensor's shape."""
    count, entries = len(shape), [axes] if (listed := as_list(axes)) is None else listed
    if not rank <= count <= MOST_AXES:
        raise ArgumentError(f"{field} has {count} axes; with axes, this operator takes {rank} to {MOST_AXES}", field)
    if len(entries) != rank:
        raise ArgumentError(f"axes {shown(axes)} names {len(entries)}, but a {rank}d window moves along {rank}", "axes")
    places = [integer(entry, "axes", -count, count - 1) % count for entry in entries]
    if places != sorted(set(places)):
        rule = f"must be different and in ascending order, but in {count} axes they are {places}"
        raise ArgumentError(f"axes {shown(axes)} {rule}", "axes")
    if not all(shape[at] for at in places):
        raise ArgumentError(f"{field} has shape {shown(list(shape))}; a window cannot move along an empty axis", field)
    letters = dict(zip(places, VOLUME_LETTERS[-rank:], strict=True))
    return DataFormat("".join(letters.get(at, "N") for at in range(count)))


def likelier_format(shape: Sequence[int], rank: int) -> str | None:
    """Return the format to advise for a shape that seems to have its channels last, and None for any other."""
    if len(shape) in (rank + 1, rank + 2) and shape[-1] <= MOST_COLOURS < shape[-rank - 1]:
        return f"N{VOLUME_LETTERS[-rank:]}C"[-len(shape) :]
    return None


def may_be_colour_picture(spec: TensorSpec, rank: int) -> bool:
    """Return whether a tensor looks so much like RGB or RGBA pixels that no default may read it as planes.

    A float tensor of four axes does not, because the small feature maps of a network have such shapes.
    """
    has_picture_axes = len(spec.shape) == 3 or (len(spec.shape) == 4 and spec.dtype not in FLOAT_DTYPES)
    return rank == 2 and has_picture_axes and spec.shape[-1] in (3, 4) and min(spec.shape[-3:-1]) >= LEAST_PICTURE_SIDE
