"""What a back end is given."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, NamedTuple

from opserve_core.arrays.specs import Array, TensorSpec
from opserve_core.geometry.data_formats import DataFormat, channels_first
from opserve_core.geometry.footprints import Footprint, taps_in
from opserve_core.geometry.padding_modes import PaddingMode
from opserve_core.geometry.windows import Axis

from .missing import Missing

if TYPE_CHECKING:
    from .call import Call


class Divisor(NamedTuple):
    """An average divides a window's sum by `fixed` or, if that is 0, by the number of its cells."""

    fixed: int = 0
    counts_padding: bool = False  # what ceil_mode adds past the padding never counts


def is_parameter(name: str) -> bool:
    """Whether a tensor is a weight or a bias, or a gradient of one. Those have no data format."""
    return name.endswith(("weight", "bias"))


@dataclass(frozen=True, eq=False)
class Problem:
    """One checked call, with no data and no device."""

    name: str  # of the operator, as its route spells it
    definition: "type[Call]"
    rank: int
    data_format: DataFormat  # of every tensor but a weight and a bias
    inputs: Mapping[str, TensorSpec]
    outputs: Mapping[str, TensorSpec]
    axes: tuple[Axis, ...]  # depth, height, width, with unit axes in front for lower ranks; all unit with no window
    has_window: bool
    taps: int  # the arithmetic that it takes: for a window, outputs x taps
    padding_mode: PaddingMode
    divisor: Divisor
    footprint: Footprint | None  # over the axes; None is the whole box
    missing: Missing | None

    @property
    def taps_per_window(self) -> int:
        return taps_in(self.axes, self.footprint)

    @property
    def output_bytes(self) -> int:
        return sum(spec.nbytes for spec in self.outputs.values())

    def format_of(self, name: str) -> DataFormat:
        """Of an input or output that is not a bias."""
        return channels_first(self.rank) if is_parameter(name) else self.data_format

    def volume(self, name: str) -> TensorSpec:
        return self.format_of(name).volume(self.inputs.get(name) or self.outputs[name])

    def volumes(self, arrays: Mapping[str, Array]) -> dict[str, Array]:
        """Views of its arrays as `(N, C, D, H, W)`. A bias stays as it is."""
        return {
            name: array if name.endswith("bias") else self.format_of(name).view(array) for name, array in arrays.items()
        }
