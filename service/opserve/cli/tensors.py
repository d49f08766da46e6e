"""The tensors that a command's flags name."""

import math
from collections.abc import Iterable, Mapping
from typing import Any

from opserve_core.geometry.data_formats import data_format_of, likelier_format
from opserve_core.limits import flag
from opserve_core.operators import Operator
from opserve_core.operators.problem import is_parameter
from opserve_core.operators.ranks import MedianPool

from .arrangement import Arrangement, Tensors, arrange
from .description import Description, Image
from .files import blaming, load
from .masks import UNUSED_MASK, with_hidden_cells_missing
from .palettes import has_labels, painted
from .usage import Mistake, note
from .values import parse_number, parse_value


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


def _unmasked(image: Image, operator: Operator, flags: Mapping[str, Any], field: str) -> Image:
    if image.description.mask is None:
        return image
    asked = None if flags.get("nodata") is None else parse_number(flags["nodata"])
    is_turned_off = flags.get("nodata") is not None and asked is None
    if field != "input" or "nodata" not in operator.definition.fields() or is_turned_off:
        return Image(image.array, image.description.dropping(UNUSED_MASK))
    with blaming(f"{flag(field)} {flags[field]}"):
        return with_hidden_cells_missing(image, asked)


def _say_if_alpha_marks_holes(description: Description, culprit: str) -> None:
    """Unlike a mask, alpha is a band of the result, so a missing value in its cells would change the picture."""
    has_alpha = description.colours and "unassalpha" in description.colours.extra_samples
    if has_alpha and description.convention == "geotiff":
        note(f"{culprit} has an alpha band: cells that it hides count as data, unless --nodata gives their value.")


def _counted_from_the_start(axes: Any, count: int) -> Any:
    if isinstance(axes, list):
        return [_counted_from_the_start(axis, count) for axis in axes]
    return axes + count if type(axes) is int and -count <= axes < 0 else axes


def _nodata(operator: Operator, flags: Mapping[str, Any], in_file: Any, culprit: str) -> Any:
    if flags.get("nodata") is not None:
        return flags["nodata"]
    takes_nodata = "nodata" in operator.definition.fields()
    if (
        in_file is not None
        and not takes_nodata
        and not math.isnan(in_file)
        and operator.family.indices_point_into is None
    ):
        note(f"{culprit} marks missing cells with {in_file}, but {operator.name} has no --nodata: they count as data.")
    return in_file


def load_tensors(operator: Operator, fields: Iterable[str], flags: Mapping[str, Any]) -> tuple[Tensors, Arrangement]:
    """The tensors of the fields that have a flag. The first file that names its axes speaks for all."""
    keeps_indices = issubclass(operator.definition, MedianPool)
    images = {field: load(flags[field], field, keeps_indices) for field in fields if flags[field] is not None}
    data_format, axes = flags["data_format"], None if flags.get("axes") is None else parse_value(flags["axes"])
    if not operator.is_exact:
        if labels := next((image for image in images.values() if has_labels(image.description.colours)), None):
            if flags.get("nodata") is not None:
                raise Mistake("--nodata names an index, but a palette's mean is of its colours; use a mode or a median")
            # The colours become an axis.
            data_format = data_format and data_format.upper().replace("C", "N") + "C"
            axes = _counted_from_the_start(axes, labels.array.ndim)
        images = {field: _ready_for_sums(image, f"{flag(field)} {flags[field]}") for field, image in images.items()}
    images = {field: _unmasked(image, operator, flags, field) for field, image in images.items()}
    named = (field for field, image in images.items() if image.description.axes and not is_parameter(field))
    field = next(named, next(iter(images)))
    array, description = images[field]
    culprit = f"{flag(field)} {flags[field]}"
    if axes is not None:
        arrangement = Arrangement(data_format, description, axes=axes)
    elif data_format is None and description.axes:
        with blaming(culprit):
            arrangement = arrange(description, array.shape, operator.rank, takes_axes="axes" in flags)
    else:
        arrangement = Arrangement(data_format, description)
        if data_format is None:
            say_if_misread(field, array.shape, operator.rank)
    arrangement = arrangement._replace(nodata=_nodata(operator, flags, description.nodata, culprit))
    if arrangement.nodata is None:
        _say_if_alpha_marks_holes(description, culprit)
    return arrangement.for_operator({field: image.array for field, image in images.items()}), arrangement
