"""This module says what every staged kernel is told: a variant is compiled in, and the sizes are read at run time."""

from dataclasses import dataclass
from typing import Any, NamedTuple

from opserve_core.arrays.dtypes import Dtype
from opserve_core.geometry.padding_modes import PaddingMode
from opserve_core.geometry.windows import Axis

from ...jit.elements import Spacings
from ...windows import NO_PARAMETERS, Parameters

MOST_TABLES = 7


class StageVariant(NamedTuple):
    dtype: Dtype  # Cells are read and written as this type.
    index_dtype: Dtype | None
    channels: int  # This many channels are interleaved in a row.
    spacings: Spacings
    padding_mode: PaddingMode
    rows_at_once: int = 1  # A last unit with fewer starts further up.
    converts_to: Dtype | None = None  # This is the results' type, if it is not that of the cells.


class Table(NamedTuple):
    """A table holds 64-bit integers, whose meaning is the algorithm's."""

    address: Any = 0
    length: Any = 0


@dataclass(frozen=True)
class StageSizes:
    """These sizes are integers when planned, and run-time values inside a kernel.

    Strides count elements, over the planes and the axes.
    """

    planes: tuple[Any, ...] = (0,) * 3  # The last changes faster than a unit's place in its plane.
    axes: tuple[Any, ...] = (Axis(),) * 3
    parameters: Parameters = NO_PARAMETERS
    source: tuple[Any, ...] = (0,) * 6
    target: tuple[Any, ...] = (0,) * 6
    indices: tuple[Any, ...] = (0,) * 6
    positions: tuple[Any, ...] = (0,) * 3  # An index moves this far at each cell.
    unit: tuple[Any, ...] = (0,) * 3  # A unit has this many outputs along each axis.
    # These count a unit's cells, and its results, in scratch memory: the elements in all, in a slice, and in a row.
    staged: tuple[Any, ...] = (0,) * 3
    results: tuple[Any, ...] = (0,) * 3
    taps: Any = 0  # A window has this many.
    tables: tuple[Table, ...] = (Table(),) * MOST_TABLES

    def grid(self) -> list[Any]:
        slices, rows, columns = [
            (axis.out + length - 1) // length for axis, length in zip(self.axes, self.unit, strict=True)
        ]
        return [*self.planes[:2], slices, columns, rows, self.planes[2]]
