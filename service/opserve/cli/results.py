"""What an operator makes of its input's description."""

from collections.abc import Mapping, Sequence
from typing import Any

from opserve_core.arguments import per_axis
from opserve_core.geometry.windows import Axis, stride_or_kernel
from opserve_core.operators import OPERATORS
from opserve_core.operators.problem import Problem

from . import coordinates
from .arrangement import Arrangement
from .description import Description
from .flags import window_fields


def _windows(problem: Problem, flags: Mapping[str, Any]) -> Sequence[Axis] | None:
    """From the input's cells to the result's, if that is known."""
    if problem.family.is_gradient:
        return None
    if problem.family.has_window:
        return problem.axes[-problem.rank :]
    fields = window_fields(OPERATORS[problem.name], flags)
    if fields.get("kernel_size") is None:
        return None
    # Unpooling goes back along the pooling's windows.
    kernel = per_axis(fields["kernel_size"], "kernel_size", problem.rank)
    strides, padding = (
        stride_or_kernel(fields.get("stride"), kernel),
        per_axis(fields["padding"], "padding", problem.rank, 0),
    )
    sizes, counts = (
        problem.data_format.spatial_part(spec.shape) for spec in (problem.outputs["output"], problem.inputs["input"])
    )
    return [
        Axis(size, length, stride, before=before, out=count).transposed()
        for size, length, stride, before, count in zip(sizes, kernel, strides, padding, counts, strict=True)
    ]


def result_description(problem: Problem, arrangement: Arrangement, flags: Mapping[str, Any]) -> Description:
    description = arrangement.description
    if (moves := _windows(problem, flags)) is None:
        return description.without("spacings", "projection", "coordinates", "nodata")
    if "nodata" in OPERATORS[problem.name].definition.fields() and (
        description.nodata is not None or description.spacings
    ):
        description = description._replace(nodata=problem.missing and problem.missing.nodata)
    places = [arrangement.order[at] if arrangement.order else at for at in problem.data_format.spatial]
    windows = dict(zip(places, moves, strict=True))
    description = description.pooled({at: window for at, window in windows.items() if at in description.spacings})

    shape = arrangement.file_spec("output", problem.outputs["output"]).shape
    lengths = dict(zip(description.names, shape, strict=False))
    named_windows = {name: windows[at] for at, name in enumerate(description.names) if at in windows}
    kept = {
        name: moved
        for name, coordinate in description.coordinates.items()
        if (moved := coordinates.pooled(coordinate, named_windows))
        and moved.values.shape == tuple(map(lengths.get, moved.axis_names))
    }
    lost = (f"coordinate {name}" for name in description.coordinates if name not in kept)
    return description._replace(coordinates=kept).dropping(*lost)
