"""Packing a weight and a bias for one pass of the window kernel."""

import numpy as np

from opserve_core.tensors import TensorSpec
from opserve_kernels.runtime.buffers import CACHE_LINE, Bytes

from ..emit.filters import FilterSizes, FilterVariant
from ..jit.compiler import BoundKernel
from ..jit.packing import Packed, address_of, aligned_address_of
from .window_pass import WindowPass

_zero = np.zeros(1)
NO_BIAS = address_of(_zero)  # with a stride of 0, it is the bias of any type that adds nothing


class FilterPacking:
    """It is done at every call, since a caller may change a weight in place."""

    def __init__(self, conv: WindowPass, weight: TensorSpec, bias_stride: int = 0) -> None:
        """`weight` is over `(M, 1, D, H, W)`."""
        self.variant = FilterVariant(weight.dtype)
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
        """The memory to hold, the address of the filters in it, and whether all are finite."""
        memory = np.empty(self.nbytes, np.uint8)
        filters = aligned_address_of(memory)
        return memory, filters, not kernel(self._sizes.address, weight, bias, filters, 0, 0, self._blocks)
