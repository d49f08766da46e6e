"""An input's axes as OME-Zarr wants them: a time, a channel or another kind, and then two or three of space."""

from opserve_core.geometry.data_formats import data_format_of, likelier_format

from .. import ome_zarr
from ..description import SPELLINGS, Description
from ..usage import note

_USUAL_AXES = "TCZYX"
_FORMAT_LETTERS = str.maketrans("NDHW", "TZYX")


def _given_axes(shape: tuple[int, ...], data_format: str) -> str:
    rank = 3 if "D" in data_format.upper() else 2
    return data_format_of(shape, "input", rank, data_format).letters.translate(_FORMAT_LETTERS)


def _usual_axes(shape: tuple[int, ...]) -> str:
    axes = _USUAL_AXES[-len(shape) :]
    if likelier := likelier_format(shape, 3) or likelier_format(shape, 2):
        names = ", ".join(axes.lower())
        note(f"--input {list(shape)} is read as {names}. If its channels are last, give --data-format {likelier}.")
    return axes


def _with_kinds(axes: str) -> str:
    """Unnamed axes stand in for space as they do in `run`, and then for a channel and a time."""
    letters = ["C" if letter == "S" else letter for letter in axes]
    absent = [letter for letter in "XYZCT" if letter not in letters]
    unnamed = [at for at, letter in enumerate(axes) if letter in "QI"]
    for at, letter in zip(reversed(unnamed), absent, strict=False):
        letters[at] = letter
    return "".join(letters)


def in_ome_order(
    description: Description, shape: tuple[int, ...], data_format: str | None
) -> tuple[list[int], Description]:
    """The order in which to take the file's axes, and the description that they then have."""
    if not 2 <= len(shape) <= len(_USUAL_AXES) or 0 in shape:
        raise ValueError(f"its shape is {list(shape)}, and a pyramid needs 2 to 5 axes, none of them empty")
    if data_format is not None:
        description = description._replace(axes=_given_axes(shape, data_format), axis_names=None)
    axes = _with_kinds(description.axes or _usual_axes(shape))
    places = "".join(letter if letter in _USUAL_AXES else "C" for letter in axes)  # any kind may take the channels'
    if (order := ome_zarr.order_of(Description(places))) is None:
        named = ", ".join(map(str, description.names))
        raise ValueError(
            f"its axes {named}, of {list(shape)}, do not fit OME-Zarr, which takes y and x, and perhaps z, a time "
            "and one other; say what they are with --data-format"
        )
    description = ome_zarr.fit(description._replace(axes=axes).as_plain_array())
    if len(description.channels) != (shape[axes.index("C")] if "C" in axes else 1):
        description = description.without("channel_names", "channel_attributes")
    own_names = description.axis_names or (None,) * len(axes)
    names = tuple(own or SPELLINGS.get(letter, ("c",))[0] for own, letter in zip(own_names, axes, strict=True))
    return order, description._replace(axis_names=names).transposed(order)
