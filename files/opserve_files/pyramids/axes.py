"""This module puts an input's axes as OME-Zarr wants them: a time, a channel or another kind, and then space."""

from dataclasses import replace

from opserve_core.arrays.stored import spec_of
from opserve_core.geometry.data_formats import data_format_of, likelier_format, may_be_colour_picture
from opserve_core.images.axes import UNNAMED, names_of
from opserve_core.images.image import Image
from opserve_core.images.lazy import transposed

from ..description import Source
from ..formats.zarr import ome, ome_names

USUAL_AXES = "TCZYX"
_FORMAT_LETTERS = str.maketrans("NDHW", "TZYX")


def note_on_reading(image: Image) -> list[str]:
    """Say how an array that may have its channels last is read."""
    shape = image.shape
    if image.axes or not (likelier := likelier_format(shape, 3) or likelier_format(shape, 2)):
        return []
    names = ", ".join(USUAL_AXES[-len(shape) :].lower())
    return [f"--input {list(shape)} is read as {names}. If its channels are last, give --data-format {likelier}."]


def with_data_format(source: Source, data_format: str | None) -> Source:
    image = source.image
    if data_format is None:
        check_is_no_picture(image)
        return source
    letters = data_format_of(image.shape, "input", 3 if "D" in data_format.upper() else 2, data_format).letters
    return source._replace(image=replace(image, axes=letters.translate(_FORMAT_LETTERS), names=None))


def check_is_no_picture(image: Image) -> None:
    if not image.axes and may_be_colour_picture(spec_of(image.cells), 2):
        batch = "N" * (len(image.shape) - 3)
        planes = "CDHW" if batch else "DHW"
        rule = f"give --data-format {batch}HWC for pixels of {image.shape[-1]} colours, or {planes} for a volume"
        raise ValueError(f"its shape {list(image.shape)} can be read in two ways; {rule}")


def _with_kinds(axes: str) -> str:
    """Return axes in which unnamed ones stand in for space, as they do in `run`, and then for a channel and a time."""
    letters = ["C" if letter == "S" else letter for letter in axes]
    absent = [letter for letter in "XYZCT" if letter not in letters]
    unnamed = [at for at, letter in enumerate(axes) if letter in UNNAMED]
    for at, letter in zip(reversed(unnamed), absent, strict=False):
        letters[at] = letter
    return "".join(letters)


def in_ome_order(source: Source) -> Source:
    """Return a source with its axes named and ordered for OME-Zarr, unpacked, and with one value for every hole."""
    image, description, shape = source.image, source.description, source.image.shape
    if not 2 <= len(shape) <= len(USUAL_AXES) or 0 in shape:
        raise ValueError(f"its shape is {list(shape)}, and a pyramid needs 2 to 5 axes, none of them empty")
    axes = _with_kinds(image.axes or USUAL_AXES[-len(shape) :])
    # An axis of any other kind may take the place of the channels.
    if (order := ome.order_of("".join(letter if letter in USUAL_AXES else "C" for letter in axes))) is None:
        raise ValueError(
            f"its axes {', '.join(map(str, names_of(image)))}, of {list(shape)}, do not fit OME-Zarr, which takes y "
            "and x, and perhaps z, a time and one other; say what they are with --data-format"
        )
    names, encoding = ome_names(image.names, axes), image.decoded
    has_alpha = image.alpha is not None and axes[image.alpha.axis] == "C"
    ordered = Image(
        transposed(image.cells_as(encoding), order),
        "".join(axes[at] for at in order),
        tuple(names[at] for at in order),
        missing=() if encoding.nodata is None else (encoding.nodata,),
        alpha=image.alpha._replace(axis=order.index(image.alpha.axis)) if image.alpha and has_alpha else None,
    )
    spacings = {place: description.spacings[at] for place, at in enumerate(order) if at in description.spacings}
    return source._replace(image=ordered, description=replace(description, spacings=spacings))
