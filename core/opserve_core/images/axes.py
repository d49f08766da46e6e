"""This module chooses the axes that a step's window moves along, from an image's names for them."""

import re
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from opserve_core.arguments import as_list
from opserve_core.errors import ArgumentError, shown, suggestion
from opserve_core.geometry.data_formats import VOLUME_LETTERS, data_format_of, format_along, format_names
from opserve_core.graph import Step

from .image import Image

# The letters are TIFF's. The first spelling of each is the one that is written.
SPELLINGS = {
    "X": ("x", "width", "col", "column", "lon", "longitude", "rlon", "easting"),
    "Y": ("y", "height", "row", "lat", "latitude", "rlat", "northing"),
    "Z": ("z", "depth"),
    "T": ("t", "time", "frame", "timepoint", "date"),
    "C": ("c", "channel", "ch", "band", "colour", "color", "wavelength"),
    "S": ("s", "rgb", "rgba"),
    "R": ("position", "tile", "scene"),
    "M": ("mosaic",),
    "A": ("angle",),
    "P": ("phase",),
    "H": ("lifetime",),
    "E": ("lambda",),
}
UNNAMED = "QI"  # I stands for a TIFF's pages.
_LETTERS = {name + plural: letter for letter, names in SPELLINGS.items() for name in names for plural in ("", "s")}


def letter_for(name: object) -> str:
    """Return the letter for an axis's name. It goes by the first word that is known, so `valid_time` is a time."""
    return next((_LETTERS[word] for word in re.findall("[a-z]+", str(name).lower()) if word in _LETTERS), "Q")


def names_of(image: Image) -> tuple[str | None, ...]:
    """Return an image's own names for its axes, or else the usual ones."""
    return image.names or tuple(SPELLINGS.get(letter, (None,))[0] for letter in image.axes or "")


class Roles(NamedTuple):
    """These are the places of an image's axes in one step."""

    batch: Sequence[int]
    channel: Sequence[int]  # There is one or none.
    spatial: Sequence[int]  # They are in the order of the step's window values.

    def fields(self, step: Step, order: Sequence[int]) -> dict[str, Any] | None:
        """Return the fields that tell a step these roles, for an array in this order, if it has such fields."""
        letters = dict(zip(self.spatial, VOLUME_LETTERS[-len(self.spatial) :], strict=True))
        letters |= dict.fromkeys(self.batch, "N") | dict.fromkeys(self.channel, "C")
        if (name := "".join(letters[at] for at in order)) in format_names(len(self.spatial)):
            return {"data_format": name}
        places = [order.index(at) for at in self.spatial]
        return {"axes": places} if _takes_axes(step) and places == sorted(places) else None

    @property
    def order(self) -> list[int]:
        return [*self.batch, *self.channel, *self.spatial]


def _takes_axes(step: Step) -> bool:
    return "axes" in step.operator.definition.fields()


def _candidates(axes: str, rank: int) -> list[int]:
    """Return the axes that may be depth, height and width. Unnamed ones stand in, from the last, for an absent one."""
    is_signal = rank < 3 and "X" not in axes and "Y" not in axes  # It extends in time, as a spectrogram does too.
    if is_signal and rank == 1 and (along := re.search("T", axes) or re.search("Z", axes)):
        return [along.start()]
    spare = [at for at, letter in enumerate(axes) if letter in UNNAMED]
    spare += [axes.index("T")] if is_signal and "T" in axes else []
    found = [axes.index(letter) if letter in axes else spare.pop() if spare else None for letter in "XYZ"]
    return [at for at in reversed(found) if at is not None]


def _place_of(entry: object, image: Image) -> object:
    if not isinstance(entry, str):
        return entry
    if entry not in (names := names_of(image)):
        raise ArgumentError(f"axes has {shown(entry)}; {suggestion(entry, list(filter(None, names)))}", "axes")
    return names.index(entry)


def with_axes_by_place(step: Step, image: Image) -> Step:
    """Return the step with numbers for any of the image's names in its `axes`."""
    axes = step.options.get("axes")
    entries = re.split(r"\s*,\s*", axes) if isinstance(axes, str) else as_list(axes) or []
    if not any(isinstance(entry, str) for entry in entries):
        return step
    return step._replace(options={**step.options, "axes": [_place_of(entry, image) for entry in entries]})


def names_its_axes(step: Step) -> bool:
    return step.options.get("axes") is not None or step.options.get("data_format") is not None


def roles_in(step: Step, image: Image) -> Roles:
    """Return the roles of an image's axes: those that the step gives them, or else those that their names do."""
    shape, rank, options = image.shape, step.operator.rank, step.options
    if names_its_axes(step) or not image.axes:
        if options.get("axes") is None:
            given = data_format_of(shape, "input", rank, options.get("data_format"))
        else:
            given = format_along(shape, "input", rank, options["axes"])
        return Roles(given.batch, [at for at, letter in enumerate(given.letters) if letter == "C"], given.spatial)
    axes, candidates = image.axes, _candidates(image.axes, rank)
    spatial = sorted(candidates[-rank:]) if image.names else candidates[-rank:]  # A picture's order is z, y, x.
    others = sorted(set(range(len(axes))) - set(spatial), key=lambda at: (axes[at] in "SC", at))
    if len(spatial) < rank or (len(others) > 2 and not _takes_axes(step)):
        fits = candidates and (len(axes) - len(candidates) <= 2 or _takes_axes(step))
        advice = f"use a {len(candidates)}d operator" if fits else "save fewer of them"
        if rank <= len(axes) <= rank + 2:
            advice += ", or say what they are with data_format"
        elif len(axes) > rank and _takes_axes(step):
            advice += ", or choose among them with axes"
        named = ", ".join(map(str, image.names)) if image.names else axes
        raise ArgumentError(
            f"input: its axes {named}, of {list(shape)}, do not fit a {rank}d operator; {advice}", "input"
        )
    has_channels = len(others) > 1 or any(axes[at] in ("SCQ" if image.names else "SC") for at in others)
    return Roles(others[:-1], others[-1:], spatial) if has_channels else Roles(others, [], spatial)


def arranged(step: Step, roles: Roles, order: Sequence[int]) -> Step:
    """Return the step with the fields that say which axes are spatial, for arrays that are in this order."""
    if (fields := roles.fields(step, order)) is None:
        raise ArgumentError("an earlier step needs the input's axes in another order; run them apart", "input")
    others: Mapping[str, Any] = {name: value for name, value in step.options.items() if name != "axes"}
    return step._replace(options={**others, "data_format": None, **fields})
