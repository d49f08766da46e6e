"""One kernel launch with everything worked out but the addresses. The layouts here mirror those in common.cuh."""

import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from opserve_core.dtypes import BOOL, FLOAT_DTYPES, limits, sum_dtype
from opserve_core.tensors import TensorSpec, is_channels_last
from opserve_core.windows import Axis

from .source import Variant

BLOCK_THREADS = 128
MOST_BLOCKS = 2**31 - 1  # along one axis of a CUDA grid
UNIT = (1, 1, 1, 1, 1)


class Operand(NamedTuple):
    """An input, output or scratch tensor as `(N, C, D, H, W)`."""

    name: str
    spec: TensorSpec

    @property
    def is_channels_last(self) -> bool:
        return is_channels_last(self.spec)


ABSENT = Operand("", TensorSpec(UNIT, "int64"))  # reaches the kernel as a null pointer


class Grid(NamedTuple):
    """Numbered points of an `(N, C, D, H, W)` box. Neighbours differ in W, or in C if `channels_last`."""

    shape: Sequence[int]
    channels_last: bool = False


def each_cell(operand: Operand) -> Grid:
    return Grid(operand.spec.shape, operand.is_channels_last)


def _divisor(value: int, bits: int) -> list[int]:
    """Granlund and Montgomery's multiplier and shift, which stand in for a division."""
    shift = (value - 1).bit_length()
    return [value, (((1 << shift) - value) << bits) // value + 1, shift]


def _grid_words(grid: Grid, bits: int) -> list[int]:
    _, channels, depth, height, width = grid.shape
    radices = (channels, width, height, depth) if grid.channels_last else (width, height, depth, channels)
    return [math.prod(grid.shape), grid.channels_last, *(word for radix in radices for word in _divisor(radix, bits))]


def type_macros(dtype: np.dtype[Any], index_dtype: np.dtype[Any] = ABSENT.spec.dtype) -> dict[str, int | str]:
    if dtype in FLOAT_DTYPES:
        wide, lowest, highest = sum_dtype(dtype).name, "__int_as_float(0xff800000)", "__int_as_float(0x7f800000)"
    else:
        wide = dtype.name if dtype.itemsize >= 4 else "int32"
        least, most = limits(dtype)
        lowest, highest = f"({least + 1} - 1)", f"{most}ULL"  # C++ has no literal for the lowest int64
    element = "boolean" if dtype == BOOL else dtype.name
    return {"ELEMENT": element, "WIDE": wide, "LOWEST": lowest, "HIGHEST": highest, "INDEX": index_dtype.name}


class Launch:
    """One thread runs each point of `threads`. What `cells` numbers is up to the kernel."""

    def __init__(
        self,
        files: Sequence[str],
        macros: Mapping[str, int | str],
        operands: Sequence[Operand],
        threads: Grid,
        *,
        cells: Sequence[int] = UNIT,
        axes: Sequence[Axis] = (Axis(),) * 3,
        multiplier: int = 1,
        attributes: tuple[int, ...] = (),
        bits: int = 64,
    ) -> None:
        self.variant = Variant(tuple(files), (*macros.items(), ("BITS", bits)))
        blocks = -(-math.prod(threads.shape) // BLOCK_THREADS)
        layers = -(-blocks // MOST_BLOCKS)
        self.blocks = (-(-blocks // layers), layers)
        words = [*_grid_words(threads, bits), *_grid_words(Grid(cells), bits), *_divisor(multiplier, bits)]
        for axis in axes:
            words += [axis.size, axis.kernel, axis.dilation, axis.before, axis.after]
            words += [*_divisor(axis.stride, bits), *_divisor(axis.parts, bits)]
        words += (*attributes, 0, 0, 0, 0)[:4]
        self._slots = []
        for name, spec in operands:
            if name:
                self._slots.append((len(words), name))
            words += [0, *spec.shape, *spec.strides]
        self._words = np.array([word % 2**64 for word in words], np.uint64)
        self._struct = np.dtype((np.void, self._words.nbytes))

    def argument(self, addresses: Mapping[str, int]) -> NDArray[np.void]:
        """The kernel's `Arguments`, as an array of one element, which CuPy passes by value."""
        words = self._words.copy()
        for slot, name in self._slots:
            words[slot] = addresses[name]
        return words.view(self._struct)
