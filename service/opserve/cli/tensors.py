"""The tensors that a command's flags name."""

from collections.abc import Iterable, Mapping
from typing import Any

from opserve_core.data_formats import data_format_of, likelier_format
from opserve_core.operators import Operator
from opserve_core.problem import is_parameter

from ..settings import flag
from .arrangement import Arrangement, Tensors, arrange
from .description import Image
from .files import blaming, load
from .palettes import has_labels, painted
from .usage import Mistake, note


def say_if_misread(field: str, shape: tuple[int, ...], rank: int) -> None:
    """For a tensor that was given no data format."""
    if (likelier := likelier_format(shape, rank)) and 0 not in shape:
        read_as = data_format_of(shape, field, rank, None)
        sizes = " x ".join(map(str, read_as.spatial_part(shape)))
        note(
            f"{flag(field)} {list(shape)} is read as {read_as.letters}: {read_as.channels(shape)} channels of "
            f"{sizes}. If its channels are last, give --data-format {likelier}."
        )


def _ready_for_sums(image: Image, culprit: str) -> Image:
    colours = image.description.colours
    if colours and colours.photometric == "cielab":
        raise Mistake(f"{culprit}: CIELAB mixes signed and unsigned samples, which cannot be summed; save it as RGB")
    if not has_labels(colours):
        return image
    note(f"{culprit} is read as RGB, as a mean of its palette's indices would be meaningless.")
    return painted(image)


def load_tensors(operator: Operator, fields: Iterable[str], flags: Mapping[str, Any]) -> tuple[Tensors, Arrangement]:
    """The tensors of the fields that have a flag. The first file that names its axes speaks for all."""
    images = {field: load(flags[field], field) for field in fields if flags[field] is not None}
    data_format = flags["data_format"]
    if not operator.definition.is_exact:
        if data_format and any(has_labels(image.description.colours) for image in images.values()):
            data_format = data_format.upper().replace("C", "N") + "C"  # the colours become an axis
        images = {field: _ready_for_sums(image, f"{flag(field)} {flags[field]}") for field, image in images.items()}
    named = (field for field, image in images.items() if image.description.axes and not is_parameter(field))
    field = next(named, next(iter(images)))
    array, description = images[field]
    if data_format is None and description.axes:
        with blaming(f"{flag(field)} {flags[field]}"):
            arrangement = arrange(description, array.shape, operator.rank)
    else:
        arrangement = Arrangement(data_format, description)
        if data_format is None:
            say_if_misread(field, array.shape, operator.rank)
    return arrangement.for_operator({field: image.array for field, image in images.items()}), arrangement
