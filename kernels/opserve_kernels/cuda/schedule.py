"""This module holds a problem's launches, and the steps that several operators' schedules share."""

from collections.abc import Mapping, Sequence

from numpy.typing import DTypeLike

from opserve_core.arrays.specs import TensorSpec, dense_volume
from opserve_core.geometry.footprints import Footprint
from opserve_core.geometry.windows import Axis
from opserve_core.operators.problem import Problem

from .launches import ABSENT, UNIT, Grid, Launch, Operand, type_macros
from .tiles import ACCESS_BYTES, ThreadTile, TileKind, choose_tile, tiled

# A kernel raises this flag when it meets an index that it cannot place.
FLAG = Operand("flag", TensorSpec(UNIT, "int32"))


class LaunchSchedule:
    """A schedule holds the launches for one problem, given how many bytes each tensor's address is aligned to.

    A `shortcut` that leaves the flag down has solved the whole problem. Otherwise the `steps` run.
    """

    def __init__(self, problem: Problem, alignments: Mapping[str, int], *, uses_tiles: bool = False) -> None:
        self.problem, self.alignments, self._uses_tiles = problem, dict(alignments), uses_tiles
        self.cost = problem.taps  # The cells that all threads read together. It decides between algorithms.
        self.serial_reads = 0  # The most cells that one thread of a pooling reads, where that can be many.
        self.shortcuts: list[Launch] = []
        self.steps: list[Launch] = []
        self.scratch: dict[str, TensorSpec] = {}
        self.zeroed: set[str] = set()
        self.tables: dict[str, Footprint] = {}  # Each run uploads these host arrays.

    @property
    def launches(self) -> list[Launch]:
        return self.shortcuts + self.steps

    def operand(self, name: str) -> Operand:
        spec = self.problem.inputs.get(name) or self.problem.outputs.get(name)
        if spec is None:
            return ABSENT
        if name.endswith("bias"):
            return Operand(name, TensorSpec((1, *spec.shape, 1, 1, 1), spec.dtype, (0, *spec.strides, 0, 0, 0)))
        spec = self.problem.volume(name)
        if name.endswith("weight"):  # Its filters go on the channel axis, as in every other tensor.
            spec = TensorSpec((1, spec.shape[0], *spec.shape[2:]), spec.dtype, (0, spec.strides[0], *spec.strides[2:]))
        return Operand(name, spec)

    def add_scratch(self, shape: Sequence[int], dtype: DTypeLike, channels_last: bool) -> Operand:
        name = f"scratch{len(self.scratch)}"
        self.scratch[name], self.alignments[name] = dense_volume(shape, dtype, channels_last), ACCESS_BYTES
        return Operand(name, self.scratch[name])

    def add_table(self, table: Footprint) -> Operand:
        name, volume = f"table{len(self.tables)}", table[None, None]
        self.tables[name] = volume
        return Operand(name, TensorSpec.of(volume))

    def tile(self, kind: TileKind, axes: Sequence[Axis], fine: Operand, multiplier: int = 1) -> ThreadTile | None:
        return choose_tile(kind, axes, fine.spec, multiplier) if self._uses_tiles else None

    def add_step(self, launch: Launch, tile: ThreadTile | None = None) -> None:
        self.steps.append(tiled(launch, tile, self.alignments) if tile else launch)

    def add_fold(self, source: Operand, target: Operand) -> None:
        """Sum the source's batch down to the target's. With equal batches, that is a copy."""
        macros = type_macros(source.spec.dtype, result=target.spec.dtype)
        self.add_step(Launch("fold.cu", macros, [source, target], Grid(target.spec.shape, source.is_channels_last)))
