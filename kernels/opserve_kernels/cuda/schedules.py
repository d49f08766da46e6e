"""Which kernels solve each kind of problem, in what order, and with what scratch memory."""

import math
from collections.abc import Mapping, Sequence

import numpy as np
from numpy.typing import DTypeLike

from ..geometry import Axis
from ..problems import Problem
from ..tensors import TensorSpec, dense_volume, is_channels_last, sum_dtype, volume
from .calls import ABSENT, UNIT, Grid, KernelCall, Operand, type_macros
from .tiles import Family, Tile, choose_tile, tile_call, tile_grid

FLAG = Operand("flag", TensorSpec(UNIT, "int32"))  # raised by a kernel that meets an index it cannot place

# A weight gradient is summed in parts, and the parts in a tree. Both depend on the shapes alone, so the order is fixed.
REDUCTION_THREADS = 1 << 17  # about what a large GPU runs at once
FAN_IN = 64


def _channels_last(operand: Operand) -> bool:
    return is_channels_last(operand.spec, 3)


def _each_cell(operand: Operand) -> Grid:
    return Grid(operand.spec.shape, _channels_last(operand))


def _unsigned(dtype: np.dtype[np.generic]) -> np.dtype[np.generic]:
    """Unpooling only moves bits, so dtypes of one size share its kernels."""
    return np.dtype(f"u{dtype.itemsize}")


def _guess_windows(sizes: Sequence[int], outs: Sequence[int]) -> list[list[Axis]]:
    """Pooling windows that may have made an unpooling's indices: side by side, then with one more cell each way."""
    strides = [max(1, (2 * size + out) // (2 * out)) for size, out in zip(sizes, outs, strict=True)]
    return [
        [
            Axis(size, stride + 2 * halo * (size > 1), stride, before=halo * (size > 1), out=out)
            for size, stride, out in zip(sizes, strides, outs, strict=True)
        ]
        for halo in (0, 1)
    ]


class Schedule:
    """The launches for one problem, given how many bytes each tensor's address is aligned to.

    A `shortcut` that leaves the flag down has done the whole job. Otherwise the `steps` run.
    """

    def __init__(self, problem: Problem, alignments: Mapping[str, int], specialise: bool) -> None:
        self._problem, self._alignments, self._specialise = problem, alignments, specialise
        self.shortcuts: list[KernelCall] = []
        self.steps: list[KernelCall] = []
        self.scratch: dict[str, TensorSpec] = {}
        self.zeroed: set[str] = set()
        getattr(self, f"_{problem.kind}")()

    def _operand(self, name: str) -> Operand:
        spec = self._problem.inputs.get(name) or self._problem.outputs.get(name)
        if spec is None:
            return ABSENT
        if name.endswith("bias"):
            return Operand(name, TensorSpec((1, *spec.shape, 1, 1, 1), spec.dtype, (0, *spec.strides, 0, 0, 0)))
        spec = self._problem.volume(name)
        if name.endswith("weight"):  # with its filters on the channel axis, like every other tensor
            spec = TensorSpec((1, spec.shape[0], *spec.shape[2:]), spec.dtype, (0, spec.strides[0], *spec.strides[2:]))
        return Operand(name, spec)

    def _scratch(self, shape: Sequence[int], dtype: DTypeLike, channels_last: bool, *, zeroed: bool = False) -> Operand:
        name = f"scratch{len(self.scratch)}"
        self.scratch[name] = dense_volume(shape, dtype, channels_last)
        if zeroed:
            self.zeroed.add(name)
        return Operand(name, self.scratch[name])

    def _fold(self, source: Operand, target: Operand) -> None:
        """Sum the source's batch down to the target's. With equal batches, that is a copy."""
        macros = {**type_macros(source.spec.dtype), "RESULT": target.spec.dtype.name}
        jobs = Grid(target.spec.shape, _channels_last(source))
        self.steps.append(KernelCall("fold", macros, [source, target], jobs))

    def _tile(self, family: Family, axes: Sequence[Axis], fine: Operand, multiplier: int = 1) -> Tile | None:
        if not self._specialise:
            return None
        channels = fine.spec.shape[1] if multiplier == 1 else 1
        return choose_tile(family, axes, fine.spec.dtype.itemsize, _channels_last(fine), channels)

    def _pool(self) -> None:
        input, output, indices = map(self._operand, ("input", "output", "indices"))
        axes, macros = self._problem.axes, type_macros(input.spec.dtype, indices.spec.dtype)
        jobs = Grid(output.spec.shape, _channels_last(input))
        step = KernelCall("pool", macros, [input, output, indices], jobs, axes=axes)
        if tile := self._tile("pool", axes, input):
            jobs = tile_grid(tile, output.spec.shape[:2], output.spec.shape[2:])
            macros |= {"INDEXED": int(indices is not ABSENT)}
            call = tile_call("pool", macros, tile, axes, jobs, self._alignments, fine=input, coarse=[output, indices])
            step = call
        self.steps.append(step)

    def _route_shortcut(self, axes: Sequence[Axis], values: Operand, target: Operand, *, add: bool) -> None:
        if tile := self._tile("route", axes, target):
            indices = self._operand("indices")
            dtype = values.spec.dtype if add else _unsigned(values.spec.dtype)
            macros = {**type_macros(dtype, indices.spec.dtype), "ADD": int(add)}
            # The threads cover every target cell, to write it, and every window, to check its index.
            depth, *windows = (max(axis.out, -(-axis.size // axis.stride)) for axis in axes)
            jobs = tile_grid(tile, target.spec.shape[:2], (depth * axes[0].stride, *windows))
            self.shortcuts.append(
                tile_call(
                    "route",
                    macros,
                    tile,
                    axes,
                    jobs,
                    self._alignments,
                    fine=target,
                    coarse=[values, indices],
                    others=[FLAG],
                )
            )

    def _pool_backward(self) -> None:
        gradient, indices, result = map(self._operand, ("grad_output", "indices", "grad_input"))
        axes, shape, channels_last = self._problem.axes, result.spec.shape, _channels_last(result)
        self._route_shortcut(axes, gradient, result, add=True)
        sums = self._scratch(shape, sum_dtype(result.spec.dtype), channels_last, zeroed=True)
        jobs = Grid((*shape[:2], *(-(-axis.size // axis.extent) for axis in axes)), channels_last)
        macros, operands = type_macros(result.spec.dtype, indices.spec.dtype), [sums, gradient, indices, FLAG]
        self.steps.append(KernelCall("pool_backward", macros, operands, jobs, cells=(1, 1, *shape[2:]), axes=axes))
        self._fold(sums, result)

    def _unpool(self) -> None:
        input, indices, output = map(self._operand, ("input", "indices", "output"))
        for axes in _guess_windows(output.spec.shape[2:], input.spec.shape[2:]):
            self._route_shortcut(axes, input, output, add=False)
        claim_dtype = np.dtype("uint32" if math.prod(input.spec.shape[2:]) < 2**32 else "uint64")
        claims = self._scratch(output.spec.shape, claim_dtype, _channels_last(output), zeroed=True)
        macros, cells = type_macros(claim_dtype, indices.spec.dtype), (1, 1, *output.spec.shape[2:])
        self.steps.append(KernelCall("claim", macros, [indices, claims, FLAG], _each_cell(indices), cells=cells))
        self._gather(input, claims, output, claimed=True)

    def _unpool_backward(self) -> None:
        gradient, indices, result = map(self._operand, ("grad_output", "indices", "grad_input"))
        self._gather(gradient, indices, result, claimed=False)

    def _gather(self, source: Operand, indices: Operand, target: Operand, *, claimed: bool) -> None:
        macros = {**type_macros(_unsigned(source.spec.dtype), indices.spec.dtype), "CLAIMED": int(claimed)}
        operands, cells = [source, indices, target, FLAG], (1, 1, *source.spec.shape[2:])
        self.steps.append(KernelCall("gather", macros, operands, _each_cell(target), cells=cells))

    def _weight_for(self, tile: Tile | None) -> Operand:
        """Tiles read a dense weight, with neighbouring threads' values side by side in channels-last."""
        weight = self._operand("weight")
        dense = volume(TensorSpec(weight.spec.shape, weight.spec.dtype), 3)
        if tile is None or (not tile.channels_last and weight.spec == dense):
            return weight
        copy = self._scratch(weight.spec.shape, weight.spec.dtype, tile.channels_last)
        self._fold(weight, copy)
        return copy

    def _convolve(
        self,
        file: str,
        tile: Tile | None,
        jobs: Grid,
        tile_jobs: Grid | None,
        operands: Sequence[Operand],
        *,
        cells: Sequence[int] = UNIT,
        tile_cells: Sequence[int] = UNIT,
    ) -> None:
        """A step whose operands start with the convolution's input and output, or their gradients."""
        fine, coarse, *others = operands
        axes, macros = self._problem.axes, type_macros(fine.spec.dtype)
        multiplier = coarse.spec.shape[1] // fine.spec.shape[1]
        step = KernelCall(file, macros, operands, jobs, cells=cells, axes=axes, multiplier=multiplier)
        if tile and tile_jobs:
            call = tile_call(
                file,
                macros,
                tile,
                axes,
                tile_jobs,
                self._alignments,
                fine=fine,
                coarse=[coarse],
                others=others,
                cells=tile_cells,
                multiplier=multiplier,
            )
            step = call
        self.steps.append(step)

    def _conv(self) -> None:
        input, output, bias = map(self._operand, ("input", "output", "bias"))
        shape = output.spec.shape
        tile = self._tile("conv", self._problem.axes, input, shape[1] // input.spec.shape[1])
        tile_jobs = tile and tile_grid(tile, shape[:2], shape[2:])
        operands = [input, output, self._weight_for(tile), bias]
        self._convolve("conv", tile, Grid(shape, _channels_last(input)), tile_jobs, operands)

    def _conv_backward(self) -> None:
        gradient, result = map(self._operand, ("grad_output", "grad_input"))
        axes, shape = self._problem.axes, result.spec.shape
        multiplier = gradient.spec.shape[1] // shape[1]
        tile = self._tile("input_gradient", axes, result, multiplier)
        tile_jobs = tile and tile_grid(tile, shape[:2], (shape[2], *(-(-a.size // a.stride) for a in axes[1:])))
        self._convolve(
            "input_gradient", tile, _each_cell(result), tile_jobs, [result, gradient, self._weight_for(tile)]
        )
        self._weight_gradient(gradient, multiplier)

    def _weight_gradient(self, gradient: Operand, multiplier: int) -> None:
        input, *results = map(self._operand, ("input", "grad_weight", "grad_bias"))
        (batch, channels, *outs), kernel = gradient.spec.shape, results[0].spec.shape[2:]
        cells = tile_cells = (batch, 1, *outs)
        threads_per_part = results[0].spec.size
        if tile := self._tile("weight_gradient", self._problem.axes, input, multiplier):
            tile_cells = tuple(tile_grid(tile, (batch, tile.lanes), outs).shape)
            bands = (channels // tile.lanes, kernel[0], kernel[1] // tile.band)
            threads_per_part = math.prod(bands)
        parts = min(math.prod(tile_cells), -(-REDUCTION_THREADS // threads_per_part))
        dtype = sum_dtype(input.spec.dtype)
        sums = [self._scratch((parts, *result.spec.shape[1:]), dtype, True) for result in results]
        jobs = Grid(sums[0].spec.shape, _channels_last(input))
        tile_jobs = tile and Grid((1, *bands, parts), tile.channels_last)
        operands = [input, gradient, *sums]
        self._convolve("weight_gradient", tile, jobs, tile_jobs, operands, cells=cells, tile_cells=tile_cells)
        for partial, result in zip(sums, results, strict=True):
            while (count := partial.spec.shape[0]) > FAN_IN:
                fewer = self._scratch((-(-count // FAN_IN), *partial.spec.shape[1:]), dtype, True)
                self._fold(partial, fewer)
                partial = fewer
            self._fold(partial, result)
