"""This module says where a result's cells lie among those of its input."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

from opserve_core.arguments import per_axis
from opserve_core.geometry.windows import Axis, is_on_input_grid, stride_or_kernel
from opserve_core.graph import Step
from opserve_core.operators.problem import Family, Problem


class Resampling(NamedTuple):
    """Along one axis, cell `i` of a result lies at `first + step * i`, counted in cells of the input."""

    first: float = 0.0
    step: float = 1.0

    @classmethod
    def of_window(cls, window: Axis) -> "Resampling":
        """Return the centres of a window's places."""
        return cls((window.extent / 2 - window.before) / window.parts - 0.5, window.stride / window.parts)

    def then(self, later: "Resampling") -> "Resampling":
        return Resampling(self.first + self.step * later.first, self.step * later.step)

    @property
    def corner(self) -> float:
        """Return where the result's first cell begins, if the input's first cell begins at 0."""
        return self.first + 0.5 - self.step / 2

    def places(self, count: int) -> NDArray[np.float64]:
        return self.first + self.step * np.arange(count)

    def sample(self, values: NDArray[Any], axis: int, count: int) -> NDArray[Any] | None:
        """Return coordinates at the result's cells, or None if they are labels that have nothing between two cells."""
        places, values = self.places(count), np.moveaxis(values, axis, -1)
        length = values.shape[-1]
        if np.isin(places, np.arange(length)).all():
            return np.moveaxis(values[..., places.astype(int)], -1, axis)
        below = np.clip(places.astype(int), 0, max(length - 2, 0))
        low, high, share = values[..., below], values[..., (below + 1) % length], places - below
        if values.dtype.kind in "iuf":
            between = (low * (1 - share) + high * share).astype(values.dtype if values.dtype.kind == "f" else float)
        elif values.dtype.kind in "mM" or hasattr(values.flat[0], "calendar"):  # The latter are cftime's dates.
            between = low + (high - low) * share
        else:
            return None
        return np.moveaxis(np.asarray(between), -1, axis)


def moved_transform(numbers: Sequence[float], across: Resampling, down: Resampling) -> list[float]:
    """Return GDAL's six numbers that lead from a column and a row to the map, for a result with such cells."""
    rows = [
        (start + by_column * across.corner + by_row * down.corner, by_column * across.step, by_row * down.step)
        for start, by_column, by_row in (numbers[:3], numbers[3:])
    ]
    return [float(number) for row in rows for number in row]


# A grid has an entry for each axis along which the cells have moved. It is None if nobody can tell where they lie.
Grid: TypeAlias = Mapping[int, Resampling] | None


def _windows(step: Step, problem: Problem) -> Sequence[Axis] | None:
    if problem.family.is_gradient:
        return None
    if problem.family is not Family.UNPOOLING:
        return problem.axes[len(problem.axes) - problem.rank :] if problem.family.has_window else ()
    if step.options.get("kernel_size") is None:
        return None
    # Unpooling goes back along the pooling's windows.
    kernel = per_axis(step.options["kernel_size"], "kernel_size", problem.rank)
    strides = stride_or_kernel(step.options.get("stride"), kernel)
    padding = per_axis(step.options.get("padding") or 0, "padding", problem.rank, 0)
    sizes, counts = (
        problem.data_format.spatial_part(spec.shape) for spec in (problem.outputs["output"], problem.inputs["input"])
    )
    return [
        Axis(size, length, stride, before=before, out=count).transposed()
        for size, length, stride, before, count in zip(sizes, kernel, strides, padding, counts, strict=True)
    ]


def keeps_grid(step: Step, problem: Problem) -> bool:
    """Return whether a step's result is on its input's grid."""
    return (windows := _windows(step, problem)) is not None and is_on_input_grid(windows)


def grid_after(grid: Grid, step: Step, problem: Problem) -> Grid:
    """Return the grid of a step's result, given that of its input."""
    if grid is None or (windows := _windows(step, problem)) is None:
        return None
    if is_on_input_grid(windows):
        return grid
    moved = {
        at: grid.get(at, Resampling()).then(Resampling.of_window(window))
        for at, window in zip(problem.data_format.spatial, windows, strict=True)
        if window.out != window.size or Resampling.of_window(window) != Resampling()
    }
    return {**grid, **moved}
