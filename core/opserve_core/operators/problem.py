"""A problem is one checked call, with no data and no device. It is all that a back end is given."""

import enum
from collections.abc import Mapping
from dataclasses import dataclass

from opserve_core.arrays.dtypes import FLOAT_DTYPES, Dtype
from opserve_core.arrays.specs import Array, TensorSpec
from opserve_core.geometry.data_formats import DataFormat, channels_first
from opserve_core.geometry.footprints import Footprint, taps_in
from opserve_core.geometry.padding_modes import PaddingMode
from opserve_core.geometry.windows import Axis
from opserve_core.statistics.base import Statistic
from opserve_core.statistics.mean import Divisor, Mean

from .missing import Missing
from .operands import Arithmetic, Operation


class Family(enum.Enum):
    """A family is a kind of computation. Back ends tell problems apart by it, and never by an operator's name."""

    POOLING = enum.auto()
    EXTREME_GRADIENT = enum.auto()  # The gradient of a pooling that has indices.
    AVERAGE_GRADIENT = enum.auto()
    UNPOOLING = enum.auto()
    UNPOOLING_GRADIENT = enum.auto()
    CONVOLUTION = enum.auto()
    CONVOLUTION_GRADIENT = enum.auto()
    GAUSSIAN = enum.auto()  # Its axes say how far the filter reaches, and its `sigmas` give the weights.
    ELEMENTWISE = enum.auto()  # A pipeline's step of arithmetic.
    # No operator is of these two. They are steps into which a problem with holes is lowered, and work cell by cell.
    HOLE_FINDING = enum.auto()  # The output is true where the input has a hole.
    # The output, which already holds results, gets a hole where the input has one, and any indices get -1. Unless the
    # problem keeps holes, the output's other cells that equal its nodata move to the next value.
    HOLE_MARKING = enum.auto()

    @property
    def is_gradient(self) -> bool:
        return self.name.endswith("_GRADIENT")

    @property
    def has_window(self) -> bool:
        cell_by_cell = Family.ELEMENTWISE, Family.HOLE_FINDING, Family.HOLE_MARKING
        return self not in (Family.UNPOOLING, Family.UNPOOLING_GRADIENT, *cell_by_cell)

    @property
    def indices_point_into(self) -> str | None:
        """Name the tensor whose planes the input `indices` number, if this family takes indices."""
        return _INDEXED_TENSORS.get(self)

    def is_exact(self, statistic: Statistic | type[Statistic] | None) -> bool:
        """Return whether every back end gives the same bits. The others' floating-point results are sums."""
        if self is Family.POOLING and statistic is not None:
            return statistic.is_exact
        return self in (Family.UNPOOLING, Family.UNPOOLING_GRADIENT, Family.ELEMENTWISE)


_INDEXED_TENSORS = {
    Family.UNPOOLING: "output",
    Family.UNPOOLING_GRADIENT: "grad_output",
    Family.EXTREME_GRADIENT: "grad_input",
}


def is_parameter(name: str) -> bool:
    """Return whether a tensor is a weight or a bias, or a gradient of one. Those have no data format."""
    return name.endswith(("weight", "bias"))


@dataclass(frozen=True, eq=False)
class Problem:
    """A problem describes the tensors of one call, and the windows that lead from its inputs to its outputs."""

    name: str  # The operator, as its route spells it. It is for messages.
    family: Family
    statistic: Statistic | None  # What a pooling computes, or the mean whose gradient this is.
    rank: int
    data_format: DataFormat  # It holds for every tensor but a weight and a bias.
    inputs: Mapping[str, TensorSpec]
    outputs: Mapping[str, TensorSpec]
    axes: tuple[Axis, ...]  # Depth, height and width. Lower ranks, and families with no window, have unit axes.
    taps: int  # The arithmetic that it takes: for a window, the outputs times the window's cells.
    padding_mode: PaddingMode
    footprint: Footprint | None  # It lies over the three axes. None stands for the whole box.
    missing: Missing | None
    arithmetic: Arithmetic | None = None  # What an elementwise problem computes.
    sigmas: tuple[float, ...] = ()  # A Gaussian has one for each of the three axes.

    @property
    def pooled_statistic(self) -> Statistic | None:
        """Return the statistic if this is a pooling, and None for every other family."""
        return self.statistic if self.family is Family.POOLING else None

    @property
    def is_separable(self) -> bool:
        """Return whether its windows can be merged from their parts, in a few steps for each cell."""
        return self.statistic is not None and self.statistic.is_separable

    @property
    def is_exact(self) -> bool:
        return self.family.is_exact(self.statistic)

    @property
    def divisor(self) -> Divisor:
        """Return the divisor of a mean, or of its gradient."""
        return self.statistic.divisor if isinstance(self.statistic, Mean) else Divisor()

    @property
    def converts_to(self) -> Dtype | None:
        """Return the type of `output` if it differs from that of `input`, and otherwise None."""
        source, target = self.inputs.get("input"), self.outputs.get("output")
        return target.dtype if source and target and target.dtype != source.dtype else None

    @property
    def refuses_nan(self) -> bool:
        """Return whether it converts floats to integers, and so must refuse a NaN when it meets one."""
        if self.arithmetic is None or self.arithmetic.operation is not Operation.ASTYPE:
            return False
        return self.inputs["input"].dtype in FLOAT_DTYPES and self.outputs["output"].dtype not in FLOAT_DTYPES

    @property
    def taps_per_window(self) -> int:
        return taps_in(self.axes, self.footprint)

    @property
    def output_bytes(self) -> int:
        return sum(spec.nbytes for spec in self.outputs.values())

    def format_of(self, name: str) -> DataFormat:
        """Return the data format of an input or an output, other than a bias."""
        return channels_first(self.rank) if is_parameter(name) else self.data_format

    def volume(self, name: str) -> TensorSpec:
        """Describe an input or an output as `(N, C, D, H, W)`."""
        return self.format_of(name).volume(self.inputs.get(name) or self.outputs[name])

    def volumes(self, arrays: Mapping[str, Array]) -> dict[str, Array]:
        """Return views of its arrays as `(N, C, D, H, W)`. A bias stays as it is."""
        return {
            name: array if name.endswith("bias") else self.format_of(name).view(array) for name, array in arrays.items()
        }
