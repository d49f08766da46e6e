"""This module fits a caller's graph to the files that it is to run on."""

from collections.abc import Mapping
from typing import Any

from opserve_core.arrays.stored import spec_of
from opserve_core.errors import ArgumentError
from opserve_core.geometry.data_formats import data_format_of, likelier_format, may_be_colour_picture
from opserve_core.graph import Graph
from opserve_core.images.axes import names_its_axes
from opserve_core.images.image import Image
from opserve_core.limits import flag

from .description import Source


def with_shared_axes(graph: Graph, data_format: str | None, axes: Any) -> Graph:
    """Return a pipeline in which each step that does not say which axes are spatial takes these."""
    shared = {name: value for name, value in {"data_format": data_format, "axes": axes}.items() if value is not None}
    options = []
    for step in graph.steps:
        fields = step.operator.definition.fields()
        if "data_format" in fields and not names_its_axes(step) and shared.keys() - fields.keys():
            raise ArgumentError(
                f"{step.operator.name} takes no axes; give them to the other steps, or use data_format", "axes"
            )
        options.append({**step.options, **(shared if "data_format" in fields and not names_its_axes(step) else {})})
    return graph.with_options(options)


def with_nodata(source: Source, nodata: Any) -> Source:
    """Return a source whose holes include the cells that store this value. With "none", it has no holes."""
    return source if nodata is None else source._replace(image=source.image.with_nodata(nodata))


def note_on_reading(field: str, image: Image, rank: int, options: Mapping[str, Any]) -> str | None:
    """Say how an array that may have its channels last is read, if nothing says what its axes are."""
    if image.axes or options.get("data_format") is not None or options.get("axes") is not None or 0 in image.shape:
        return None
    if not (likelier := likelier_format(image.shape, rank)) or may_be_colour_picture(spec_of(image.cells), rank):
        return None  # The operator refuses one that looks too much like a picture.
    read_as = data_format_of(image.shape, field, rank, None)
    sizes = " x ".join(map(str, read_as.spatial_part(image.shape)))
    return (
        f"{flag(field)} {list(image.shape)} is read as {read_as.letters}: {read_as.channels(image.shape)} channels of "
        f"{sizes}. If its channels are last, give --data-format {likelier}."
    )
