"""This module lays a weight and a bias out as the window kernel reads them: (block, copy, tap, lane)."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from opserve_core.arrays.dtypes import Dtype, sum_dtype
from opserve_core.arrays.specs import TensorSpec
from opserve_kernels.runtime.buffers import CACHE_LINE, Bytes

from ...jit.code import BIT, Code, Value, Variable
from ...jit.compiler import BoundKernel
from ...jit.elements import Element
from ...jit.packing import Packed, address_of, aligned_address_of, unpack
from ...windows import address_at
from ..schedule import Blueprint
from .window_pass import WindowPass

_zero = np.zeros(1)
NO_BIAS = address_of(_zero)  # With a stride of 0, this is a bias of any type that adds nothing.


@dataclass(frozen=True)
class FilterSizes:
    channels: Any = 0
    multiplier: Any = 0
    lanes: Any = 0
    # This goes from one block's first channel to the next's. Lanes past the last channel start again.
    block_step: Any = 0
    kernel: tuple[Any, ...] = (0,) * 3
    weight: tuple[Any, ...] = (0,) * 4  # These are strides in bytes: of the filters, and then of their axes.
    bias_stride: Any = 0


def write_filter_kernel(dtype: Dtype, code: Code, numbers: Value, *arguments: Value) -> Value:
    """Emit the kernel that packs filters, and returns whether any weight is not finite.

    Its tensors are the weight, the bias and the filters, and its units are the blocks.
    """
    weight, bias, filters, _, start, stop = arguments
    sizes = unpack(code, numbers, FilterSizes())
    element, entry_bytes = Element(code, dtype), sum_dtype(dtype).itemsize
    written, all_finite = Variable(filters), Variable(code.constant(BIT, 1))

    def write_lanes(first_channel: Value, first_filter: Value, filter_stride: Value) -> None:
        channel = Variable(first_channel)
        with code.loop(0, sizes.lanes):
            address = first_filter + channel.value * sizes.multiplier * filter_stride
            value = element.widen(code.load(address, element.stored))
            code.store(written.value, value)
            all_finite.value &= (value - value).equals(0)
            written.value += entry_bytes
            channel.value = (channel.value + 1).equals(sizes.channels).select(code.integer(0), channel.value + 1)

    with code.loop(start, stop) as block, code.loop(0, sizes.multiplier) as copy:
        first_channel = block * sizes.block_step
        with code.loop(0, sizes.kernel[0]) as z, code.loop(0, sizes.kernel[1]) as y:
            code.return_if_stopped()
            with code.loop(0, sizes.kernel[2]) as x:
                write_lanes(first_channel, address_at(weight, sizes.weight, [copy, z, y, x]), sizes.weight[0])
        write_lanes(first_channel, bias + copy * sizes.bias_stride, sizes.bias_stride)
    return ~all_finite.value


def packing_blueprint(dtype: Dtype) -> Blueprint:
    return Blueprint(write_filter_kernel, dtype, is_general=True)


class FilterPacking:
    """This packs the filters at every call, since a caller may change a weight in place."""

    def __init__(self, conv: WindowPass, weight: TensorSpec, bias_stride: int = 0) -> None:
        """Plan the packing of a `weight` that is over `(M, 1, D, H, W)`."""
        self.nbytes = conv.filter_bytes + CACHE_LINE
        self._blocks, multiplier, _, lanes = conv.filter_shape
        filter_stride, _, *strides = weight.byte_strides
        sizes = FilterSizes(
            channels=weight.shape[0] // multiplier,
            multiplier=multiplier,
            lanes=lanes,
            block_step=1 if conv.variant.interleaved > 1 else lanes,
            kernel=tuple(weight.shape[2 + at] for at in conv.order),
            weight=(filter_stride, *(strides[at] for at in conv.order)),
            bias_stride=bias_stride,
        )
        self._sizes = Packed(sizes)

    def run(self, kernel: BoundKernel, weight: int, bias: int) -> tuple[Bytes, int, bool]:
        """Pack the filters. Return the memory to hold, the address of the filters in it, and whether all are finite."""
        memory = np.empty(self.nbytes, np.uint8)
        filters = aligned_address_of(memory)
        return memory, filters, not kernel(self._sizes.address, weight, bias, filters, 0, 0, self._blocks)
