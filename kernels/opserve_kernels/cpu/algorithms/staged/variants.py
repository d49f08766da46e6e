"""What every staged kernel is told: a variant is compiled in, and the sizes are read at run time."""

from dataclasses import dataclass
from typing import Any, NamedTuple

from opserve_core.arrays.dtypes import Dtype
from opserve_core.geometry.padding_modes import PaddingMode
from opserve_core.geometry.windows import Axis

from ...jit.elements import Spacings
from ...windows import NO_PARAMETERS, Parameters

MOST_TABLES = 7


class StageVariant(NamedTuple):
    dtype: Dtype  # as which cells are read and written
    index_dtype: Dtype | None
    channels: int  # that are interleaved in a row
    spacings: Spacings
    padding_mode: PaddingMode
    rows_at_once: int = 1  # a last unit with fewer starts further up
    converts_to: Dtype | None = None  # This is the results' type, if it is not that of the cells.


class Table(NamedTuple):
    """Of 64-bit integers, whose meaning is the algorithm's."""

    address: Any = 0
    length: Any = 0


@dataclass(frozen=True)
class StageSizes:
    """Integers when planned, run-time values inside a kernel. Strides count elements, over the planes and the axes."""

    planes: tuple[Any, ...] = (0,) * 3  # the last changes faster than a unit's place in its plane
    axes: tuple[Any, ...] = (Axis(),) * 3
    parameters: Parameters = NO_PARAMETERS
    source: tuple[Any, ...] = (0,) * 6
    target: tuple[Any, ...] = (0,) * 6
    indices: tuple[Any, ...] = (0,) * 6
    positions: tuple[Any, ...] = (0,) * 3  # how far an index moves at each cell
    unit: tuple[Any, ...] = (0,) * 3  # its outputs along each axis
    # A unit's cells, and its results, in scratch memory: how many elements in all, in a slice, and in a row.
    staged: tuple[Any, ...] = (0,) * 3
    results: tuple[Any, ...] = (0,) * 3
    taps: Any = 0  # of a window
    tables: tuple[Table, ...] = (Table(),) * MOST_TABLES

    def grid(self) -> list[Any]:
        slices, rows, columns = [
            (axis.out + length - 1) // length for axis, length in zip(self.axes, self.unit, strict=True)
        ]
        return [*self.planes[:2], slices, columns, rows, self.planes[2]]
