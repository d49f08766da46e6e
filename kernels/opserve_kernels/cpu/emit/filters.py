"""The kernel that lays a weight and a bias out as the window kernel reads them: (block, copy, tap, lane)."""

from dataclasses import dataclass
from typing import Any, NamedTuple

from opserve_core.dtypes import Dtype, sum_dtype

from ..jit.code import BIT, I64, Code, Value, Variable
from ..jit.elements import Element
from ..jit.packing import unpack
from .strips import address_at


class FilterVariant(NamedTuple):
    dtype: Dtype  # of the weight
    is_general: bool = True


@dataclass(frozen=True)
class FilterSizes:
    channels: Any = 0
    multiplier: Any = 0
    lanes: Any = 0
    block_step: Any = 0  # from one block's first channel to the next's. Lanes past the last channel start again
    kernel: tuple[Any, ...] = (0,) * 3
    weight: tuple[Any, ...] = (0,) * 4  # strides in bytes: of the filters, then of their axes
    bias_stride: Any = 0


def write_filter_kernel(variant: FilterVariant, code: Code, numbers: Value, *arguments: Value) -> Value:
    """Its tensors are the weight, the bias and the filters, and its units the blocks. It says if one is not finite."""
    weight, bias, filters, _, start, stop = arguments
    sizes = unpack(code, numbers, FilterSizes())
    element, entry_bytes = Element(code, variant.dtype), sum_dtype(variant.dtype).itemsize
    written, all_finite = Variable(filters), Variable(code.constant(BIT, 1))

    def write_lanes(first_channel: Value, first_filter: Value, filter_stride: Value) -> None:
        channel = Variable(first_channel)
        with code.loop(0, sizes.lanes):
            address = first_filter + channel.value * sizes.multiplier * filter_stride
            value = element.widen(code.load(address, element.stored))
            code.store(written.value, value)
            all_finite.value &= (value - value).equals(0)
            written.value += entry_bytes
            channel.value = (channel.value + 1).equals(sizes.channels).select(code.constant(I64, 0), channel.value + 1)

    with code.loop(start, stop) as block, code.loop(0, sizes.multiplier) as copy:
        first_channel = block * sizes.block_step
        with code.loop(0, sizes.kernel[0]) as z, code.loop(0, sizes.kernel[1]) as y:
            code.return_if_stopped()
            with code.loop(0, sizes.kernel[2]) as x:
                write_lanes(first_channel, address_at(weight, sizes.weight, [copy, z, y, x]), sizes.weight[0])
        write_lanes(first_channel, bias + copy * sizes.bias_stride, sizes.bias_stride)
    return ~all_finite.value
