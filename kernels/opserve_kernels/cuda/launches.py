"""This module describes a kernel launch, with everything worked out but the addresses.

Its layouts mirror those in common.cuh.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from opserve_core.arrays.dtypes import BOOL, FLOAT_DTYPES, Dtype, limits, sum_dtype
from opserve_core.arrays.specs import TensorSpec, is_channels_last
from opserve_core.geometry.windows import Axis
from opserve_core.operators.missing import Missing
from opserve_core.statistics.mean import Divisor

from .variants import CudaVariant

BLOCK_THREADS = 128
MOST_BLOCKS = 2**31 - 1  # One axis of a CUDA grid has at most this many.
UNIT = (1, 1, 1, 1, 1)


class Operand(NamedTuple):
    """An operand is an input, output or scratch tensor as `(N, C, D, H, W)`."""

    name: str
    spec: TensorSpec

    @property
    def is_channels_last(self) -> bool:
        return is_channels_last(self.spec)


ABSENT = Operand("", TensorSpec(UNIT, "int64"))  # It reaches the kernel as a null pointer.


class Grid(NamedTuple):
    """A grid numbers the points of an `(N, C, D, H, W)` box. Neighbours differ in W, or in C if `channels_last`."""

    shape: Sequence[int]
    channels_last: bool = False


def each_cell(operand: Operand) -> Grid:
    return Grid(operand.spec.shape, operand.is_channels_last)


def _divider(value: int, bits: int) -> list[int]:
    """Return Granlund and Montgomery's multiplier and shift, which stand in for a division."""
    shift = (value - 1).bit_length()
    return [value, (((1 << shift) - value) << bits) // value + 1, shift]


def _grid_words(grid: Grid, bits: int) -> list[int]:
    _, channels, depth, height, width = grid.shape
    radices = (channels, width, height, depth) if grid.channels_last else (width, height, depth, channels)
    return [math.prod(grid.shape), grid.channels_last, *(word for radix in radices for word in _divider(radix, bits))]


def _bits(number: float, dtype: Dtype) -> int:
    return int(np.array(number, dtype).view(f"u{dtype.itemsize}"))


def _missing_words(missing: Missing | None, operands: Sequence[Operand]) -> list[int]:
    """Return the words that describe the holes of a launch whose first operands are its input and its output."""
    if missing is None:
        return [0, 0, 0, 0]
    dtype, result = (operand.spec.dtype for operand in operands[:2])
    hole, neighbour = missing.in_result.nodata, missing.in_result.neighbour(result)
    return [_bits(missing.nodata, dtype), _bits(hole, result), _bits(neighbour, result), missing.min_count]


def type_macros(dtype: Dtype, index: Dtype = ABSENT.spec.dtype, result: Dtype | None = None) -> dict[str, int | str]:
    if dtype in FLOAT_DTYPES:
        wide, lowest, highest = sum_dtype(dtype).name, "__int_as_float(0xff800000)", "__int_as_float(0x7f800000)"
    else:
        wide = dtype.name if dtype.itemsize >= 4 else "int32"
        least, most = limits(dtype)
        lowest, highest = f"({least + 1} - 1)", f"{most}ULL"  # C++ has no literal for the lowest int64
    types = {"ELEMENT": dtype, "RESULT": dtype if result is None else result, "INDEX": index}
    names = {macro: "boolean" if each == BOOL else each.name for macro, each in types.items()}
    return {**names, "WIDE": wide, "LOWEST": lowest, "HIGHEST": highest, "IS_INTEGER": int(dtype not in FLOAT_DTYPES)}


@dataclass(frozen=True)
class Launch:
    """One thread runs each point of `threads`. What `cells` numbers is up to the kernel."""

    file: str
    macros: Mapping[str, int | str]
    operands: Sequence[Operand]
    threads: Grid
    axes: Sequence[Axis] = (Axis(),) * 3
    cells: Sequence[int] = UNIT
    multiplier: int = 1
    statistic: str | None = None
    divisor: Divisor = Divisor()  # noqa: RUF009 (it is immutable)
    missing: Missing | None = None
    own_fields: Sequence[int] = ()  # This is a named tuple of what follows the tensors in this kernel's `Arguments`.
    bits: int = 64

    @cached_property
    def variant(self) -> CudaVariant:
        return CudaVariant(self.file, (*self.macros.items(), ("BITS", self.bits)), self.statistic)

    @cached_property
    def blocks(self) -> tuple[int, int]:
        blocks = -(-math.prod(self.threads.shape) // BLOCK_THREADS)
        layers = -(-blocks // MOST_BLOCKS)
        return -(-blocks // layers), layers

    @cached_property
    def _words_and_address_slots(self) -> tuple[NDArray[np.uint64], dict[int, str]]:
        bits, slots = self.bits, {}
        words = _grid_words(self.threads, bits) + _grid_words(Grid(self.cells), bits) + _divider(self.multiplier, bits)
        for axis in self.axes:
            words += [axis.size, axis.kernel, axis.dilation, axis.before, axis.after]
            words += _divider(axis.stride, bits) + _divider(axis.parts, bits)
        words += [
            self.divisor.fixed,
            self.divisor.counts_padding,
            *_missing_words(self.missing, self.operands),
        ]
        for name, spec in self.operands:
            if name:
                slots[len(words)] = name
            words += [0, *spec.shape, *spec.strides]
        return np.array([word % 2**64 for word in (*words, *self.own_fields)], np.uint64), slots

    def argument(self, addresses: Mapping[str, int]) -> NDArray[np.void]:
        """Return the kernel's `Arguments`, as an array of one element, which CuPy passes by value."""
        template, slots = self._words_and_address_slots
        words = template.copy()
        for slot, name in slots.items():
            words[slot] = addresses[name]
        return words.view((np.void, words.nbytes))
