"""Average pooling."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Annotated, Any, NamedTuple, SupportsIndex, TypeAlias

import numpy as np

from ..arguments import flag, integer
from ..dtypes import FLOAT_DTYPES, INTEGER_DTYPES, Dtype
from ..errors import ArgumentError
from ..windows import Axis, output_sizes, pooling_axes, taps_per_window
from . import fields
from .call import Call, Work
from .checks import check_tensor
from .examples import counting
from .fields import BOOLEAN, About

# Integers are summed exactly, in 64 bits.
AVERAGED_DTYPES = (*FLOAT_DTYPES, *(dtype for dtype in INTEGER_DTYPES if dtype.itemsize <= 4))
MOST_DIVISOR = 2**53

CountIncludePad: TypeAlias = Annotated[bool, About("Count padding among a window's cells.", [BOOLEAN])]
DivisorOverride: TypeAlias = Annotated[
    SupportsIndex | None, About("Divide by this, and not by the number of cells. 1 gives sums.", [{"type": "integer"}])
]


class Divisor(NamedTuple):
    """The problem's attributes. A window's sum is divided by `fixed` or, if that is 0, by the number of its cells."""

    fixed: Any
    counts_padding: Any  # 0 or 1. What ceil_mode adds past the padding never counts


def _divisor(count_include_pad: object, divisor_override: object) -> Divisor:
    counts_padding = count_include_pad is None or flag(count_include_pad, "count_include_pad")
    if divisor_override is None:
        return Divisor(0, int(counts_padding))
    if not (fixed := integer(divisor_override, "divisor_override", -MOST_DIVISOR, MOST_DIVISOR)):
        raise ArgumentError("divisor_override is 0; use 1 for sums, or leave it out", "divisor_override")
    return Divisor(fixed, int(counts_padding))


def check_sums_fit(axes: Sequence[Axis], dtype: Dtype, field: str) -> None:
    most = 2**63 // (1 if dtype in FLOAT_DTYPES else np.iinfo(dtype).max + 1) - 1
    if (cells := taps_per_window(axes)) > most:
        raise ArgumentError(f"{field} gives a window of {cells} cells; an average of {dtype} takes {most}", field)


@dataclass
class AvgPool(Call):
    """The mean of each window. Integers are rounded to the nearest, and ties to even."""

    route, function_name = "avgpool{}d", "avg_pool{}d"
    summary = "{}d average pooling"
    is_exact = False

    input: fields.Input
    kernel_size: fields.KernelSize
    stride: fields.PoolStride = None
    padding: fields.Padding = 0
    ceil_mode: fields.CeilMode = False
    count_include_pad: CountIncludePad = True
    divisor_override: DivisorOverride = None

    def rule(self, rank: int) -> Work:
        check_tensor(self.input, "input", rank, AVERAGED_DTYPES)
        planes, sizes = self.input.shape[:-rank], self.input.shape[-rank:]
        axes = pooling_axes(sizes, self.kernel_size, self.stride, self.padding, 1, self.ceil_mode)
        check_sums_fit(axes, self.input.dtype, "kernel_size")
        output = self.result_like(self.input, planes + output_sizes(axes), rank)
        divisor = _divisor(self.count_include_pad, self.divisor_override)
        return Work({"output": output}, output.size * taps_per_window(axes), axes, divisor)

    @staticmethod
    def example(rank: int) -> dict[str, Any]:
        return {"input": counting(rank, 4), "kernel_size": 2}
