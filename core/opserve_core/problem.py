"""What a back end is given."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING

from .tensors import Array, TensorSpec, volume, volume_shape
from .windows import Axis

if TYPE_CHECKING:
    from .operators.call import Call

MOST_ATTRIBUTES = 4


@dataclass(frozen=True, eq=False)
class Problem:
    """One checked call, with no data and no device."""

    name: str  # of the operator, as its route spells it
    definition: "type[Call]"
    rank: int
    inputs: Mapping[str, TensorSpec]
    outputs: Mapping[str, TensorSpec]
    axes: tuple[Axis, ...]  # depth, height, width, with unit axes in front for lower ranks; all unit with no window
    has_window: bool
    taps: int  # the arithmetic that it takes: for a window, outputs x taps
    attributes: tuple[int, ...]  # the operator's own, as a named tuple that its definition describes

    @property
    def output_bytes(self) -> int:
        return sum(spec.nbytes for spec in self.outputs.values())

    def volume(self, name: str) -> TensorSpec:
        """An input or output (not a bias) as `(N, C, D, H, W)`."""
        return volume(self.inputs.get(name) or self.outputs[name], self.rank)

    def volumes(self, arrays: Mapping[str, Array]) -> dict[str, Array]:
        """Views of its arrays as `(N, C, D, H, W)`. A bias stays as it is."""
        return {
            name: array if array.ndim == 1 else array.reshape(volume_shape(array.shape, self.rank))
            for name, array in arrays.items()
        }


def padded_attributes(attributes: tuple[int, ...]) -> tuple[int, ...]:
    """As compiled kernels take them: always the same number."""
    return attributes + (0,) * (MOST_ATTRIBUTES - len(attributes))
