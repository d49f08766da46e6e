"""An input's axes as OME-Zarr wants them: a time, a channel or another kind, and then two or three of space."""

from opserve_core.data_formats import data_format_of, likelier_format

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
    slots = [letter if letter in _USUAL_AXES else "C" for letter in axes]
    if len(set(slots)) < len(slots) or len(set(slots) & set("ZYX")) < 2:
        named = ", ".join(map(str, description.names))
        raise ValueError(
            f"its axes {named}, of {list(shape)}, do not fit OME-Zarr, which takes 2 or 3 of space, a time and one "
            "other; say what they are with --data-format"
        )
    own_names = description.axis_names or (None,) * len(axes)
    names = tuple(own or SPELLINGS.get(letter, ("c",))[0] for own, letter in zip(own_names, axes, strict=True))
    order = sorted(range(len(axes)), key=lambda at: _USUAL_AXES.index(slots[at]))
    return order, description._replace(axes=axes, axis_names=names).transposed(order)
